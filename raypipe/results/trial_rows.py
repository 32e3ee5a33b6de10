from raypipe.results.sweep_tables import STATUSES, Status, differing, trial_rows  # noqa: F401  SHIM
