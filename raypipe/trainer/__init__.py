"""The driver's side of a run. Start with `Trainer` in trainer.py."""
