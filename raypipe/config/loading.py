"""From a YAML file or a dict, plus `key=value` overrides, to a validated config."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from raypipe.config.schema import Config, Digits, Section
from raypipe.errors import ConfigError
from raypipe.io.text import open_text
from raypipe.messages import did_you_mean

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | None

_MAX_CHARACTERS = 1 << 20
_MAX_DEPTH = 32
_MAX_VALUES = 200_000  # with each alias counted in full
_EXAMPLES = {"model": "distilbert/distilgpt2", "task": "causal_lm", "data.train": "book.txt"}
_EXAMPLES |= {"data.eval": "dev.csv"}
# These name things, so `out=007` is the folder 007 and not the number 7.
_TEXT_KEYS = {"model", "out", "data.train", "data.eval", "data.subset", "data.prefix"}


def _fields(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    found: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            found |= _fields(field.annotation, f"{prefix}{name}.")
        else:
            found[prefix + name] = field
    return found


KEYS = _fields(Config)
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}
_MAPPING_KEYS = ("data.columns", "data.eval", "lora", "generate")


def described_keys() -> Iterator[tuple[str, str, str]]:
    """Each key, with its default if that is fixed, and its meaning."""
    for key, field in KEYS.items():
        hidden = field.is_required() or field.default is None or isinstance(field.default, BaseModel)
        yield key, "" if hidden else json.dumps(field.default).strip('"'), _meaning(key)


def _meaning(key: str) -> str:
    return " ".join((KEYS[key].description or "").split())


def load_config(
    source: ConfigSource = None,
    overrides: Iterable[str] = (),
    *,
    given: Mapping[str, Any] | None = None,
    needs: str | None = "data.train",
) -> Config:
    """Read `source`, apply the overrides in order, and validate. Keys may be nested or dotted.

    `given` holds the settings that stand for Python objects, which the user must leave out. `needs` is the data that
    the command can't do without.
    """
    settings = merge_settings(read_settings(source), read_overrides(overrides))
    for key, value in (given or {}).items():
        if settings.setdefault(key, value) != value:
            raise ConfigError(f"{key} is set in the config, but it is also given as an argument. Leave {key} out.")
    if settings.get("task") is None and settings.get("data.preset"):
        settings["task"] = "auto"
    nested = _nest(settings)
    for key in filter(None, ("model", "task", needs)):
        if not any(value is not None and f"{each}.".startswith(f"{key}.") for each, value in settings.items()):
            raise ConfigError(f"{key} is not set. Add it, for example {key}={_EXAMPLES[key]}.")
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise _explain(error, settings) from None


@cache
def default_settings() -> Mapping[str, Any]:
    """By dotted key, as JSON has them. `model` and `task` have no default."""
    return flatten(Config(model="-", task="-").model_dump(mode="json")) | {"model": None, "task": None}


def merge_settings(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change of `epochs` drops `steps`, which would silently win over it."""
    return {key: each for key, each in settings.items() if key != "steps" or changes.get("epochs") is None} | {
        **changes
    }


def check_key(key: str) -> None:
    if key.partition(".")[0] in ("sweep", "search"):
        raise ConfigError(f"{key} belongs to a sweep. Run it with `raypipe sweep`, or leave it out.")
    if key not in KEYS and key.rpartition(".")[0] not in _MAPPING_KEYS:
        raise ConfigError(f"{key} is not a setting.{_nearest(key)} `raypipe train --help` lists them all.")


def read_settings(source: ConfigSource) -> dict[str, Any]:
    """By dotted key, and not yet validated."""
    if source is not None and not isinstance(source, Mapping | str | os.PathLike):
        raise ConfigError(f"A config is a dict or the path of a YAML file, not a {type(source).__name__}.")
    return flatten(source if isinstance(source, Mapping) else _read_file(Path(source)) if source else {})


def read_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    if isinstance(overrides, str | Mapping):
        raise ConfigError('Give the overrides as a list of strings, such as ["batch=8"].')
    return {key: value for override in overrides for key, value in flatten(_read_override(override)).items()}


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Sections as dotted keys: the names used in overrides and messages."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key not in _SECTIONS:
            flat[key] = value
        elif isinstance(value, Mapping):
            flat |= flatten(value, f"{key}.")
        elif value is not None:
            inner = next(known for known in KEYS if known.startswith(f"{key}."))
            raise ConfigError(f"{key} is a section, not a value. Set one of its keys, as in {inner}={_show(value)}.")
    return flat


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        check_key(key)
        *path, name = key.split(".")
        section = nested
        for part in path:
            section[part] = dict(section[part]) if isinstance(section.get(part), Mapping) else {}
            section = section[part]
        section[name] = value
    return nested


def _nearest(key: str) -> str:
    if key in ("data.test", "data.dev", "data.val", "data.valid", "data.validation"):
        return " Did you mean data.eval?"
    name = key.rpartition(".")[2].strip().lower().replace("-", "_")
    in_another_section = [known for known in KEYS if known.rpartition(".")[2] == name]
    if in_another_section:
        return f" Did you mean {' or '.join(in_another_section)}?"
    return did_you_mean(key, [*KEYS, *sorted(_SECTIONS), "sweep"])


def _explain(error: ValidationError, settings: dict[str, Any]) -> ConfigError:
    problem = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        return cause
    path = [str(part) for part in problem["loc"]]
    key = path[0] if path[0] in KEYS else ".".join(path[:2])
    inner = [part for part in path[1:] if part.isidentifier() and not part[0].isupper()]  # not a type's name
    named = ".".join([key, *inner[:1]]) if key in ("lora", "generate") else key
    reason = str(cause or problem["msg"]).replace("Input should", "it should").partition(", unable")[0]
    if problem["type"] == "string_type" and isinstance(problem["input"], int | float):
        reason = "it should be text, so put it in quotes"
    meaning = _meaning(key).replace("`", "")
    return ConfigError(
        f"{named}={_show(settings.get(named, problem['input']))} is not valid: {reason}. {key}: {meaning}"
    )


def _show(value: Any) -> str:
    text = "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return text if len(text) < 80 else f"{text[:77]}..."


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, of which PyYAML silently keeps the last, and reads 010 as ten."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Aliases let a few lines stand for billions of values."""
        mark, before, is_alias = self.peek_event().start_mark, self._values, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"this is nested over {_MAX_DEPTH} levels deep", problem_mark=mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._values += self._sizes.get(id(node), _MAX_VALUES) if is_alias else 1
        self._sizes[id(node)] = self._values - before
        if self._values > _MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"this makes over {_MAX_VALUES:,} values", problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return Digits(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)

    def construct_boolean(self, node: yaml.ScalarNode) -> bool | str:
        """`yes` and `off` stay words, as they may name a label. A switch accepts them all the same."""
        return self.construct_yaml_bool(node) if node.value.lower() in ("true", "false") else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_boolean)


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        fix = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Correct the YAML."
        raise ConfigError(f"{origin}{line}: {error.problem}. {fix}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}. Correct it.") from None


def _read_file(path: Path) -> Mapping[str, Any]:
    if not os.path.isfile(path):
        raise ConfigError(f"There is no config file {path}. Give the path of a YAML file, or settings as key=value.")
    if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet"):
        raise ConfigError(f"{path} is data, and not a config. Write data.train={path} or data.eval={path}.")
    with open_text(path) as file:
        text = file.read(_MAX_CHARACTERS + 1)
    if len(text) > _MAX_CHARACTERS:
        raise ConfigError(f"{path} is over 1 MiB, too large for a config. If it is data, write data.train={path}.")
    content = _parse(text, str(path))
    if content is not None and not isinstance(content, Mapping):
        raise ConfigError(f"{path} is not a config: it should hold `key: value` lines, such as `batch: 8`.")
    return content or {}


def _read_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise ConfigError(f"{override} is not a setting. Write settings as key=value with no spaces, as in batch=8.")
    if text.count("{") > text.count("}") and text.startswith("{") and key != "data.prefix":
        raise ConfigError(f"{override} is cut short. Put quotes around a setting with spaces: '{key}={{a: b}}'.")
    is_text = key in _TEXT_KEYS or key.startswith(("data.eval.", "data.columns."))
    if is_text and text != "null" and not (key == "data.eval" and text.startswith("{")):
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return {key: text[1:-1] if quoted else text}
    return {key: _parse(text, override)}
