"""The settings of a run: their schema, and reading them from YAML, overrides and dicts."""

from raypipe.config.loading import flatten, load_config
from raypipe.config.schema import UNNAMED_SET, Config, DataConfig, HardwareConfig, LoraConfig, OptimizerConfig

__all__ = [
    "UNNAMED_SET",
    "Config",
    "DataConfig",
    "HardwareConfig",
    "LoraConfig",
    "OptimizerConfig",
    "flatten",
    "load_config",
]
