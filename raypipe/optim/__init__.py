"""Updating a stage's weights, without ever waiting for a value from its device.

Start with `optimizers`, which lists the optimizers and wraps them in clipping, step skipping and loss scaling.
`low_precision` runs them on bf16 weights and with 8-bit state, which `rounding` rounds stochastically.
`delay_compensation` holds what the asynchronous algorithms add: weight prediction and the gap penalty.
"""
