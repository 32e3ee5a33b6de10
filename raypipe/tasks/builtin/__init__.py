"""The built-in tasks. Each file is named after its value of the `task` setting; `regression.py` is a short one."""
