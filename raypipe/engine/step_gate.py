from raypipe.engine.batches import StepGate  # noqa: F401  SHIM
