from raypipe.results.tables import Result  # noqa: F401  SHIM
