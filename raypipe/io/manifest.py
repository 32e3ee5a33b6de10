from raypipe.io.cache import FileManifest  # noqa: F401  SHIM
