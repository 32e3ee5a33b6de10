from raypipe.planner.describe import describe_shortage, format_bytes  # noqa: F401  SHIM
