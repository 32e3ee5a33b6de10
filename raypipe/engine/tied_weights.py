from raypipe.engine.synchronous import TiedWeights  # noqa: F401  SHIM
