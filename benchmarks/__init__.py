"""raypipe beside the other ways to train a model on the same two devices. Run `python -m benchmarks`."""
