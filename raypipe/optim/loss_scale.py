from raypipe.optim.optimizers import LossScaler  # noqa: F401  SHIM
