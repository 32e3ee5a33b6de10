from raypipe.partition.units import diverted  # noqa: F401  SHIM
