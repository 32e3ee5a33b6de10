"""The settings of a run: their schema, and reading them from YAML, overrides and dicts."""

from raypipe.config.reading import flatten, load_config
from raypipe.config.schema import Config, DataConfig, HardwareConfig, LoraConfig, OptimizerConfig

__all__ = ["Config", "DataConfig", "HardwareConfig", "LoraConfig", "OptimizerConfig", "flatten", "load_config"]
