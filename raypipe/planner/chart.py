from raypipe.planner.describe import LEGEND  # noqa: F401  SHIM
