"""What runs and sweeps leave behind: their folders, tables, traces, predictions and TensorBoard events.

Read `run_folder.py` first, for who may write to a folder, and then `tables.py`, for what a run records there.
"""
