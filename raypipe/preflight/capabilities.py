from raypipe.preflight.caching import supports_segment_caches  # noqa: F401  SHIM
from raypipe.preflight.packing import why_not_packable  # noqa: F401  SHIM
