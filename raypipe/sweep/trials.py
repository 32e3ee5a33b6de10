"""The trials of a search space, each with a name, and with a config or the reason why it has none."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raypipe.config import Config, Trait, json_settings, keys_with, load_config
from raypipe.config.keys import default_settings
from raypipe.config.loading import merge_settings
from raypipe.config.schema import OPTION_CLASSES
from raypipe.errors import ConfigError
from raypipe.io.digests import fingerprint
from raypipe.io.ray_job_paths import strip_ray_job_folder
from raypipe.sweep.space import SearchSpace
from raypipe.trainer.validation import validate_config, validate_settings

_MAX_NAME_CHARACTERS = 60
_FORMAT_1_OPTIONS = {
    "lora": ("r", "alpha", "dropout", "targets", "train", "merge"),
    "generate": (
        "max_new_tokens",
        "min_new_tokens",
        "max_length",
        "min_length",
        "num_beams",
        "length_penalty",
        "early_stopping",
        "no_repeat_ngram_size",
        "repetition_penalty",
        "forced_bos_token_id",
        "do_sample",
    ),
}
"""The names of stored trials hash these options even at their defaults, so this table never changes."""


@dataclass
class Trial:
    """One combination of the swept values."""

    name: str
    """The name of its run folder: its swept values in words, a dash, and its `settings_hash`."""
    settings: dict[str, Any]
    config: Config | None
    """None if its settings are not valid."""
    skip_reason: str | None = None
    """Why it can't run, if it can't."""

    @property
    def settings_hash(self) -> str:
        """A hash that is the same whenever the settings that define the run are."""
        return hash_in_name(self.name)


def hash_in_name(trial_name: str) -> str:
    """Return the `settings_hash` of the trial with this name."""
    return trial_name.rpartition("-")[2]


def list_trials(space: SearchSpace, implied: Mapping[str, Any] | None = None) -> list[Trial]:
    """Return every trial of `space`. Combinations that come to the same settings give one trial.

    `implied` takes the place of some defaults, as `SweepFolder.implied_settings` describes.
    """
    implied = implied or {}
    trials: dict[str, Trial] = {}
    located_inputs: dict[str, Config] = {}
    for combination in space.combinations():
        settings = merge_settings(space.base, combination)
        for key, value in implied.items():
            if settings.get(key) in (None, "auto"):
                settings[key] = value
        config = None
        skip_reason = None
        try:
            config = _validate(load_config(settings), located_inputs)
            settings = json_settings(config)
            if space.search.scheduler and not config.data.has_evaluation:
                raise ConfigError("search.scheduler=asha stops trials by their evaluations. Set data.eval.")
        except ConfigError as error:
            skip_reason = str(error)
        settings_hash = _hash_settings(settings, space, {**default_settings(), **implied})
        if settings_hash not in trials:
            trials[settings_hash] = Trial(f"{_describe(combination)}-{settings_hash}", settings, config, skip_reason)
    return list(trials.values())


def shared_settings(trials: list[Trial], space: SearchSpace) -> dict[str, Any]:
    """Return the settings that all valid trials have in common, which a sweep in the same folder must have too."""
    may_differ = set(keys_with(Trait.OPERATIONAL))
    for key in space.swept_keys:
        may_differ.add(key)
        may_differ.add(key.rpartition(".")[0])  # sweeping lora.r changes lora

    first, *others = [trial.settings for trial in trials if trial.config is not None]
    shared = {}
    for key, value in first.items():
        if key not in may_differ and all(other[key] == value for other in others):
            shared[key] = _to_stored_form(key, value)
    return shared


def check_any_can_run(trials: list[Trial]) -> None:
    """Raise `ConfigError` if every trial is to be skipped."""
    reasons = list(dict.fromkeys(trial.skip_reason for trial in trials))
    if None in reasons:
        return
    if len(reasons) == 1:
        raise ConfigError(reasons[0])
    raise ConfigError(f"None of the trials is possible. The first: {reasons[0]}")


def _hash_settings(settings: dict[str, Any], space: SearchSpace, defaults: Mapping[str, Any]) -> str:
    """Hash the settings that define a run. Defaults are left out, so a setting added later renames no trial."""
    defining = {}
    for key, value in settings.items():
        is_operational = key in keys_with(Trait.OPERATIONAL) and key not in space.swept_keys
        if not is_operational and value != defaults.get(key):
            defining[key] = _to_stored_form(key, value)
    return fingerprint(defining)[:8]


def _to_stored_form(key: str, value: Any) -> Any:
    """Return a value as it is hashed and compared: without the options that came later and have their defaults."""
    for options in OPTION_CLASSES:
        if options.key == key and isinstance(value, dict):
            defaults = options().model_dump(mode="json")
            value = dict(value)
            for name in defaults.keys() - _FORMAT_1_OPTIONS.get(key, ()):
                if name in value and value[name] == defaults[name]:
                    del value[name]
    return strip_ray_job_folder(value)


def _validate(config: Config, located_inputs: dict[str, Config]) -> Config:
    """Validate a trial's config. Trials with the same inputs share the search for them, which may be slow."""
    key = json.dumps(config.model_dump(mode="json", include={"model", "task", "data"}))
    if key not in located_inputs:
        located_inputs[key] = validate_config(config)
    located = located_inputs[key]
    return validate_settings(config).with_changes(model=located.model, data=located.data)


def _describe(combination: dict[str, Any]) -> str:
    """Return the swept values as the start of a folder's name, such as "gpipe-lr0.001-seed2"."""
    words = []
    for key, value in combination.items():
        word = re.sub(r"[^A-Za-z0-9.-]+", "_", _describe_value(key, value)).strip("_.-")
        if word:
            words.append(word)
    return "-".join(words)[:_MAX_NAME_CHARACTERS] or "trial"


def _describe_value(key: str, value: Any) -> str:
    if isinstance(value, str) and not re.fullmatch(r"[-+.\de]+", value):
        return value.rstrip("/").rpartition("/")[2]  # a name speaks for itself
    short_key = key.rpartition(".")[2]
    if isinstance(value, float):
        return f"{short_key}{value:.3g}"
    return f"{short_key}{value}"
