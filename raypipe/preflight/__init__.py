"""Checks before training, on dummy weights: that the split is exact, and what the model supports."""
