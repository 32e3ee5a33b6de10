from raypipe.results.stage_reports import ChromeTrace  # noqa: F401  SHIM
