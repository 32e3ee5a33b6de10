"""Updating a stage's weights, without ever waiting for a value from its device.

Start with `optimizers`, which lists the optimizers and wraps them in clipping, step skipping and loss scaling.
`delay_compensation` holds what the asynchronous algorithms add: weight prediction and the gap penalty.
"""
