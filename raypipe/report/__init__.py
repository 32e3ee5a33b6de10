"""`raypipe report`: tables and plots that compare the trials of runs and sweeps.

Read `api.py` first. It loads a `TrialSet` (`trials.py`), builds tables from it (`summary.py`, `time_to_target.py`,
`key_scores.py`) and hands them to `writing.py`, which also draws the plots.
"""
