from raypipe.optim.delay_compensation import GROUP_BYTES  # noqa: F401  SHIM
