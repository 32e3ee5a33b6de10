"""The settings of a run.

schema.py declares every setting, and is where a new one goes. loading.py reads a `Config` from YAML and overrides,
and resolved.py holds the form that it takes once the devices are known.
"""

from raypipe.config.fields import Trait
from raypipe.config.keys import flatten, json_settings, keys_with
from raypipe.config.loading import load_config
from raypipe.config.resolved import Devices, ResolvedConfig
from raypipe.config.schema import (
    PREFERENCE_TASKS,
    UNNAMED_SET,
    Config,
    DataConfig,
    HardwareConfig,
    LoraConfig,
    OptimizerConfig,
)

__all__ = [
    "PREFERENCE_TASKS",
    "UNNAMED_SET",
    "Config",
    "DataConfig",
    "Devices",
    "HardwareConfig",
    "LoraConfig",
    "OptimizerConfig",
    "ResolvedConfig",
    "Trait",
    "flatten",
    "json_settings",
    "keys_with",
    "load_config",
]
