"""The tasks as `raypipe predict` runs them: on rows without labels, each of which gets one line of output.

Each class joins `base.RowPredictor` to the task that trains the same model. `registry` lists them by task.
"""
