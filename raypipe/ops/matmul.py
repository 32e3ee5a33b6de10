from raypipe.ops.cpu import fast_library  # noqa: F401  SHIM
