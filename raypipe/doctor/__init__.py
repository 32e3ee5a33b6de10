"""`raypipe doctor`: checking that the devices of a machine or a cluster can train.

`command.py` reads the settings. Read `checkup.py` next: it starts the stages, and runs the checks of `devices.py`,
`transfers.py` and `training.py`. Each adds to the `Findings` (`findings.py`), which `bug_report.py` can write to
a file.
"""
