"""The driver's side of a run.

Start with `Trainer.run` in trainer.py, which shows a run from preparation to export. Its steps are in preparation.py
(the model and the data), planning.py (the stages and the plan) and loop.py (training, evaluating and saving).
"""
