"""Weights & Biases and MLflow, each through its own client.

A client may hang, retry for minutes, or take seconds to import, so it runs in a process of its own, and training only
ever puts a line on a queue. `sender` is the driver's side, `process` the other, and `clients` has what differs.
"""
