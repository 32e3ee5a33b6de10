"""The settings as flat, dotted keys: the names used in overrides, messages, sweeps and tables."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo

from raypipe.config.fields import Section, Trait
from raypipe.config.schema import OPTION_CLASSES, Config
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean, format_json_value, format_setting

OPTION_KEYS = tuple(options.key for options in OPTION_CLASSES)
"""The settings that are either a switch or a mapping of options, such as `lora`."""
_MAPPING_KEYS = ("data.columns", "data.eval", "data.processor", *OPTION_KEYS)
"""The settings whose value is a mapping, which a dotted key may reach into."""
_NAMES_IN_OTHER_TRAINERS = {
    "early_stopping_patience": "patience",
    "gradient_checkpointing": "recompute",
    "load_best_model_at_end": "best=METRIC",
    "load_in_4bit": "frozen_precision=nf4",
    "load_in_8bit": "frozen_precision=int8",
    "loss_type": "preference.loss",
    "metric_for_best_model": "best",
}


class KeyHelp(NamedTuple):
    """One line of `--help`, and of the table in docs/settings.md."""

    key: str
    default: str
    """Empty if the key has no fixed default."""
    meaning: str


def _collect_fields(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            fields |= _collect_fields(field.annotation, f"{prefix}{name}.")
        else:
            fields[prefix + name] = field
    return fields


KEYS = _collect_fields(Config)
"""The field of every setting, by its dotted key."""
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


@cache
def keys_with(*traits: Trait) -> tuple[str, ...]:
    """Return the keys that have any of `traits`, on their own field or on that of their section."""
    keys = []
    for key, field in KEYS.items():
        section = Config.model_fields[key.partition(".")[0]]
        if any(trait in field.metadata or trait in section.metadata for trait in traits):
            keys.append(key)
    return tuple(keys)


@cache
def default_settings() -> Mapping[str, Any]:
    """Return the default of every key, as JSON has it. That of `model` and `task` is None."""
    defaults = json_settings(Config(model="-", task="-"))
    return defaults | {"model": None, "task": None}


def json_settings(config: Config) -> dict[str, Any]:
    """Return every setting of `config` by its dotted key, as JSON has it."""
    return flatten(config.model_dump(mode="json"))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `settings` with its sections written as dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key not in _SECTIONS:
            flat[key] = value
        elif isinstance(value, Mapping):
            flat |= flatten(value, f"{key}.")
        elif value is not None:
            example = next(known for known in KEYS if known.startswith(f"{key}."))
            raise ConfigError(
                f"{key} is a section, not a value. Set one of its keys, as in {example}={format_setting(value)}."
            )
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return dotted settings as nested dicts. Raise `ConfigError` for a key that does not exist."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        check_key(key)
        *parents, name = key.split(".")
        section = nested
        for parent in parents:
            existing = section.get(parent)
            section[parent] = dict(existing) if isinstance(existing, Mapping) else {}
            section = section[parent]
        section[name] = value
    return nested


def is_within(key: str, parent: str) -> bool:
    """Return whether `key` is `parent` or lies inside it, as data.eval.test lies inside data.eval."""
    return key == parent or key.startswith(f"{parent}.")


def check_key(key: str) -> None:
    """Raise `ConfigError` unless `key` is a setting of a run."""
    if key.partition(".")[0] in ("sweep", "search"):
        raise ConfigError(f"{key} belongs to a sweep. Run it with `raypipe sweep`, or leave it out.")
    if key not in KEYS and key.rpartition(".")[0] not in _MAPPING_KEYS:
        raise ConfigError(f"{key} is not a setting.{_suggest_key(key)} `raypipe train --help` lists them all.")


def _suggest_key(key: str) -> str:
    if key.startswith("data.train."):
        return " Give the sources and their weights together, as in 'data.train={a.jsonl: 2, b.csv: 0.5}'."
    if key in ("data.test", "data.dev", "data.val", "data.valid", "data.validation"):
        return " Did you mean data.eval?"
    name = key.rpartition(".")[2].strip().lower().replace("-", "_")
    if name == "ref_model":
        return " The reference is always the model as the run starts."
    if name in _NAMES_IN_OTHER_TRAINERS:
        return f" Did you mean {_NAMES_IN_OTHER_TRAINERS[name]}?"
    in_another_section = [known for known in KEYS if known.rpartition(".")[2] == name]
    if in_another_section:
        return f" Did you mean {' or '.join(in_another_section)}?"
    return did_you_mean(key, [*KEYS, *sorted(_SECTIONS), "sweep"])


def describe_key(key: str) -> KeyHelp:
    """Return the default and the help text of a setting."""
    field = KEYS[key]
    default = ""
    if not field.is_required() and field.default is not None:
        default = format_json_value(field.default)
    meaning = " ".join((field.description or "").split())
    return KeyHelp(key, default, meaning)
