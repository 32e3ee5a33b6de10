"""What the commands other than `train` and `sweep` do, one file each. api.py imports them when they are called."""
