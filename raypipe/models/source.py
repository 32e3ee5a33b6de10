from raypipe.models.loading import ModelSource  # noqa: F401  SHIM
