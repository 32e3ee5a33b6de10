"""Tasks: how files become rows, rows become micro-batches, and a model's output becomes a loss and metrics."""
