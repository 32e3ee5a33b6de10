"""Reading a config from a YAML file or a dict, and from `key=value` overrides."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from raypipe.config.fields import Trait, WrittenInt
from raypipe.config.keys import KEYS, OPTION_KEYS, describe_key, flatten, is_within, keys_with, nest
from raypipe.config.schema import Config
from raypipe.errors import ConfigError
from raypipe.io.text import open_text
from raypipe.messages import format_setting

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | None
"""A dict of settings, or the path of a YAML file."""

_MAX_FILE_CHARACTERS = 1 << 20
_MAX_DEPTH = 32
_MAX_VALUES = 200_000  # with each alias counted in full
_EXAMPLE_VALUES = {
    "model": "distilbert/distilgpt2",
    "task": "causal_lm",
    "data.train": "book.txt",
    "data.eval": "dev.csv",
    "data.predict": "questions.jsonl",
}


def load_config(
    source: ConfigSource = None,
    overrides: Iterable[str] = (),
    *,
    placeholders: Mapping[str, Any] | None = None,
    required_data: str | None = "data.train",
) -> Config:
    """Read `source`, apply the overrides in order, and validate the result. Keys may be nested or dotted.

    `placeholders` holds the settings that stand for Python objects, which the user must leave out. `required_data`
    names the data setting that the command can't do without.
    """
    settings = merge_settings(read_settings(source), read_overrides(overrides))
    for key, value in (placeholders or {}).items():
        if settings.setdefault(key, value) != value:
            raise ConfigError(f"{key} is set in the config, but it is also given as an argument. Leave {key} out.")
    if settings.get("task") is None and settings.get("data.preset"):
        settings["task"] = "auto"
    nested = nest(settings)

    _require(settings, "model")
    _require(settings, "task")
    if required_data == "data.eval" and settings.get("data.eval_split") is not None:
        required_data = "data.train"
    if required_data is not None:
        _require(settings, required_data)
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise _explain(error, settings) from None


def merge_settings(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `changes` to flat settings. A change of `epochs` drops `steps`, which would silently win over it."""
    merged = dict(settings)
    if changes.get("epochs") is not None:
        merged.pop("steps", None)
    merged.update(changes)
    return merged


def read_settings(source: ConfigSource) -> dict[str, Any]:
    """Return the settings of a dict or a YAML file by dotted key, not yet validated."""
    if isinstance(source, Mapping):
        return flatten(source)
    if source is not None and not isinstance(source, str | os.PathLike):
        raise ConfigError(f"A config is a dict or the path of a YAML file, not a {type(source).__name__}.")
    if not source:
        return {}
    return flatten(_read_file(Path(source)))


def read_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Return the settings of `key=value` strings by dotted key, not yet validated."""
    if isinstance(overrides, str | Mapping):
        raise ConfigError('Give the overrides as a list of strings, such as ["batch=8"].')
    settings: dict[str, Any] = {}
    for override in overrides:
        settings |= flatten(_read_override(override))
    return settings


def _require(settings: Mapping[str, Any], required: str) -> None:
    for key, value in settings.items():
        if is_within(key, required) and value is not None:
            return
    raise ConfigError(f"{required} is not set. Add it, for example {required}={_EXAMPLE_VALUES[required]}.")


def _explain(error: ValidationError, settings: Mapping[str, Any]) -> ConfigError:
    """Turn pydantic's first complaint into a message with the key, its value, and what the key is for."""
    problem = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        return cause

    path = [str(part) for part in problem["loc"]]
    key = path[0] if path[0] in KEYS else ".".join(path[:2])
    full_key = key
    if key in OPTION_KEYS:
        # pydantic's path also holds the names of types, which begin with a capital.
        fields = [part for part in path[1:] if part.isidentifier() and not part[0].isupper()]
        full_key = ".".join([key, *fields[:1]])

    reason = str(cause or problem["msg"]).replace("Input should", "it should").partition(", unable")[0]
    if problem["type"] == "string_type" and isinstance(problem["input"], int | float):
        reason = "it should be text, so put it in quotes"
    value = format_setting(settings.get(full_key, problem["input"]))
    meaning = describe_key(key).meaning.replace("`", "")
    return ConfigError(f"{full_key}={value} is not valid: {reason}. {key}: {meaning}")


def _read_file(path: Path) -> Mapping[str, Any]:
    if not os.path.isfile(path):
        raise ConfigError(f"There is no config file {path}. Give the path of a YAML file, or settings as key=value.")
    if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet"):
        raise ConfigError(f"{path} is data, and not a config. Write data.train={path} or data.eval={path}.")
    with open_text(path) as file:
        text = file.read(_MAX_FILE_CHARACTERS + 1)
    if len(text) > _MAX_FILE_CHARACTERS:
        raise ConfigError(f"{path} is over 1 MiB, too large for a config. If it is data, write data.train={path}.")
    content = _parse_yaml(text, str(path))
    if content is not None and not isinstance(content, Mapping):
        raise ConfigError(f"{path} is not a config: it should hold `key: value` lines, such as `batch: 8`.")
    return content or {}


def _read_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals and os.path.isfile(override):
        raise ConfigError(
            f"{override} is a file, not a setting. A YAML file goes first, and data needs its key: data.train, "
            "data.eval or data.predict, as in data.train=FILE."
        )
    if not equals or not key:
        raise ConfigError(f"{override} is not a setting. Write settings as key=value with no spaces, as in batch=8.")
    if text.startswith("{") and text.count("{") > text.count("}") and key != "data.prefix":
        raise ConfigError(f"{override} is cut short. Put quotes around a setting with spaces: '{key}={{a: b}}'.")
    if key == "data.train" and text.startswith("[") and text.endswith(","):
        raise ConfigError(f"{override} is cut short. Write the list with no spaces, or put quotes around the setting.")

    takes_text = key in keys_with(Trait.VERBATIM) or key.startswith(("data.eval.", "data.columns."))
    names_several_sets = key == "data.eval" and text.startswith("{")
    names_several_sources = key == "data.train" and _is_list_or_mapping(text)
    if not takes_text or text == "null" or names_several_sets or names_several_sources:
        return {key: _parse_yaml(text, override)}
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return {key: text[1:-1]}
    return {key: text}


def _is_list_or_mapping(text: str) -> bool:
    """Tell `[a.csv,b.csv]` from a file, a folder or a glob that has brackets at both ends too."""
    if text[:1] + text[-1:] not in ("[]", "{}") or os.path.exists(text):
        return False
    return "," in text or not any(map(os.path.isfile, glob.iglob(text, recursive=True)))


def _parse_yaml(text: str, origin: str) -> Any:
    """Parse `text`. `origin` is the file or the override that it came from, for messages."""
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        if error.problem_mark and "\n" in text:
            origin += f", line {error.problem_mark.line + 1}"
        fix = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Correct the YAML."
        raise ConfigError(f"{origin}: {error.problem}. {fix}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}. Correct it.") from None


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses a key given twice, limits the size of a document, and reads 010 as ten."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._value_count = 0
        self._values_in_node: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Limit the depth and the number of values. Aliases let a few lines stand for billions of values."""
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        count_before = self._value_count

        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"this is nested over {_MAX_DEPTH} levels deep", problem_mark=mark)
        node = super().compose_node(parent, index)
        self._depth -= 1

        if is_alias:
            self._value_count += self._values_in_node.get(id(node), _MAX_VALUES)  # unknown if it contains itself
        else:
            self._value_count += 1
        self._values_in_node[id(node)] = self._value_count - count_before
        if self._value_count > _MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"this makes over {_MAX_VALUES:,} values", problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a repeated key, of which PyYAML would silently keep the last."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Read plain digits as a decimal number, even with a leading zero."""
        if node.value.isdecimal():
            return WrittenInt(node.value)
        return self.construct_yaml_int(node)

    def construct_boolean(self, node: yaml.ScalarNode) -> bool | str:
        """Keep `yes` and `off` as words, since they may name a label. A switch accepts them all the same."""
        if node.value.lower() in ("true", "false"):
            return self.construct_yaml_bool(node)
        return str(node.value)


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_integer)
_StrictLoader.add_constructor("tag:yaml.org,2002:bool", _StrictLoader.construct_boolean)
