"""From a space to its trials, each with a name and with a config or the reason why it has none. This needs no torch."""

import json
import re
from dataclasses import dataclass
from typing import Any

from raypipe.config import Config, Trait, flatten, keys_with, load_config
from raypipe.config.keys import default_settings
from raypipe.config.loading import merge_settings
from raypipe.errors import ConfigError
from raypipe.io.digests import fingerprint
from raypipe.io.job_paths import without_job_folder
from raypipe.sweep.space import Space
from raypipe.trainer.validation import validate_config, validate_settings

_SLUG = 60


@dataclass
class Trial:
    name: str
    """Its folder. What follows the last dash is the same whenever its settings are."""
    settings: dict[str, Any]
    config: Config | None
    problem: str | None = None

    @property
    def identity(self) -> str:
        return identity_of(self.name)


def identity_of(name: str) -> str:
    return name.rpartition("-")[2]


def list_trials(space: Space) -> list[Trial]:
    trials, located = dict[str, Trial](), dict[str, Config]()
    for combination in space.combinations():
        settings, config, problem = merge_settings(space.base, combination), None, None
        try:
            config = _checked(load_config(settings), located)
            settings = flatten(config.model_dump(mode="json"))
            if space.search.scheduler and config.data.eval is None:
                raise ConfigError("search.scheduler=asha stops trials by their evaluations. Set data.eval.")
        except ConfigError as error:
            problem = str(error)
        identity = fingerprint(_defining(settings, space))[:8]
        trials.setdefault(identity, Trial(f"{_slug(combination)}-{identity}", settings, config, problem))
    return list(trials.values())


def shared_settings(trials: list[Trial], space: Space) -> dict[str, Any]:
    """Those that all valid trials have in common, and that a sweep in the same folder must have too."""
    first, *others = [trial.settings for trial in trials if trial.config is not None]
    swept = {each for key in space.swept for each in (key, key.rpartition(".")[0])}
    return {
        key: without_job_folder(value)
        for key, value in first.items()
        if key not in keys_with(Trait.OPERATIONAL) and key not in swept and all(each[key] == value for each in others)
    }


def refuse_if_none_is_possible(trials: list[Trial]) -> None:
    problems = list(dict.fromkeys(trial.problem for trial in trials))
    if None not in problems:
        raise ConfigError(f"{'None of the trials is possible. The first: ' * (len(problems) > 1)}{problems[0]}")


def _defining(settings: dict[str, Any], space: Space) -> dict[str, Any]:
    """Defaults are left out, so that a setting that a later release adds renames no trial."""
    return {
        key: without_job_folder(value)
        for key, value in settings.items()
        if (key not in keys_with(Trait.OPERATIONAL) or key in space.swept) and value != default_settings().get(key)
    }


def _checked(config: Config, located: dict[str, Config]) -> Config:
    """Looking for the files may mean listing a large folder, so it is done once for all trials that share them."""
    key = json.dumps(config.model_dump(mode="json", include={"model", "task", "data"}))
    if key not in located:
        located[key] = validate_config(config)
    return validate_settings(config).with_changes(model=located[key].model, data=located[key].data)


def _slug(combination: dict[str, Any]) -> str:
    def word(key: str, value: Any) -> str:
        if isinstance(value, str) and not re.fullmatch(r"[-+.\de]+", value):
            return value.rstrip("/").rpartition("/")[2]
        return key.rpartition(".")[2] + (f"{value:.3g}" if isinstance(value, float) else str(value))

    words = (re.sub(r"[^A-Za-z0-9.-]+", "_", word(*each)).strip("_.-") for each in combination.items())
    return "-".join(filter(None, words))[:_SLUG] or "trial"
