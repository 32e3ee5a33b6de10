"""Which settings were swept, worked out from the settings that the trials recorded.

A trial records what raypipe chose beside what the user set, so more settings vary than were swept. A setting that
raypipe may have chosen is left out if the settings that it depends on account for all its variation.
"""

import json
from collections.abc import Collection, Sequence
from typing import Any, get_args

import pandas as pd

from raypipe.config import Trait, keys_with
from raypipe.config.keys import KEYS, OPTION_KEYS, default_settings
from raypipe.config.schema import OPTION_CLASSES
from raypipe.results.sweep_tables import MAIN_SETTINGS, get_setting_types

_PLANNED_KEYS = ("placement", "cuts", "offload_embedding", "schedule", "recompute")
"""The planner's choices. Of two that vary together, the later is taken to be the cause."""
_DEVICE_KEYS = ("transport", "cpus_per_stage")
"""The settings whose defaults come from the number and the type of the devices."""
_DEFAULT_CAUSES = {
    "epochs": ("steps",),
    "precision": ("device",),
    "data.max_length": ("model", "task", "data.preset", "data.train", "data.join"),
    "data.eval": ("data.preset", "data.train"),
}
"""The settings from which each of these may follow."""


def read_settings_columns(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the settings of `trials` in a form in which equal settings have equal cells.

    A setting that is newer than a stored sweep gets its default there. `lora` and `generate` become switches, since
    their options have columns of their own.
    """
    columns = {key: trials[key] for key in get_setting_types() if key in trials and key != "out"}
    for key, field in KEYS.items():
        if key in columns and type(None) not in get_args(field.annotation):
            columns[key] = _fill_default(columns[key], default_settings()[key], columns[key].isna())
    for options in OPTION_CLASSES:
        columns.setdefault(options.key, pd.Series(None, trials.index, dtype=object))
        is_on = columns[options.key].astype("string").str.startswith("{", na=False)
        columns[options.key] = columns[options.key].mask(is_on, "true")
        for name, field in options.model_fields.items():
            key = f"{options.key}.{name}"
            if key in columns:
                columns[key] = _fill_default(columns[key], field.default, is_on & columns[key].isna())
    return pd.DataFrame(columns)


def _fill_default(column: pd.Series, default: Any, is_missing: pd.Series) -> pd.Series:
    if default is None or not is_missing.any():
        return column
    if isinstance(default, list | dict):
        default = json.dumps(default)
    return column.astype(object).mask(is_missing, default).infer_objects()


def find_swept_keys(settings: pd.DataFrame, declared: Collection[str] = ()) -> list[str]:
    """Return the keys that were swept, other than `alg`, `batch`, `agg` and `seed`.

    `settings` comes from `read_settings_columns`. A `declared` key is known to have been set by the user.
    """
    keys = [key for key in settings if settings[key].nunique(dropna=False) > 1]
    keys = _choose_switches_or_options(settings, keys)

    operational = [*_PLANNED_KEYS, *_DEVICE_KEYS, *keys_with(Trait.POOLED_IN_REPORTS, Trait.OPERATIONAL)]
    for key in dict.fromkeys([*operational, *keys]):
        if key not in keys or key in MAIN_SETTINGS or key in declared:
            continue
        if key in _PLANNED_KEYS:
            causes = keys
        elif key in operational:
            causes = [cause for cause in keys if cause != "agg"]  # The default of `agg` follows from `stages`.
        elif key in _DEFAULT_CAUSES:
            causes = list(_DEFAULT_CAUSES[key])
        elif key == "task" or key.startswith("data."):
            causes = ["data.preset"]
        else:
            continue
        if _follows_from(settings, key, [cause for cause in causes if cause != key and cause in keys]):
            keys.remove(key)
    return [key for key in keys if key not in MAIN_SETTINGS]


def _choose_switches_or_options(settings: pd.DataFrame, keys: list[str]) -> list[str]:
    """Keep the options, such as `lora.r`, that vary while their switch is on. If none does, keep the switch."""
    left_out = []
    for switch in OPTION_KEYS:
        switched_on = settings[settings[switch] == "true"]
        options = [key for key in keys if key.startswith(f"{switch}.")]
        constant_options = [key for key in options if switched_on[key].nunique(dropna=False) <= 1]
        left_out += constant_options
        varied_options = [key for key in options if key not in constant_options]
        if _follows_from(settings, switch, varied_options):
            left_out.append(switch)
    return [key for key in keys if key not in left_out]


def _follows_from(settings: pd.DataFrame, key: str, causes: Sequence[str]) -> bool:
    """Return whether trials that agree in all of `causes` always agree in `key`. With no causes, it is false."""
    if not causes:
        return False
    return len(settings[[*causes, key]].drop_duplicates()) == len(settings[list(causes)].drop_duplicates())
