"""What a caller may pass as Python objects. In the config, a placeholder such as `<data>` stands for each."""

import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from raypipe.config.keys import is_within
from raypipe.config.loading import ConfigSource, read_settings
from raypipe.errors import ConfigError
from raypipe.tasks.user_task import Task

CUSTOM_TASK = "custom"
"""The value of the `task` setting when the task or the model is a Python object."""
MODULE_DATA = "<data>"
"""The value of `data.train` when the model is a plain module."""


class ModuleObjects(NamedTuple):
    """A plain `torch.nn.Module`, with its loss function and its rows."""

    model: Any
    loss: Any
    data: Any
    eval_data: Any

    def placeholders(self) -> dict[str, Any]:
        """Return the settings that stand for these objects. Raise `ConfigError` if one of them is missing."""
        missing = [name for name in ("model", "loss", "data") if getattr(self, name) is None]
        if missing:
            raise ConfigError(f"The arguments model, loss and data go together. Also pass {' and '.join(missing)}.")
        if not callable(self.loss):
            raise ConfigError("loss should be a function from the model's output and the targets to their mean loss.")
        return {
            "model": f"<{type(self.model).__name__}>",
            "task": CUSTOM_TASK,
            "data.train": MODULE_DATA,
            "data.eval": None if self.eval_data is None else "<eval_data>",
        }


class HubObjects(NamedTuple):
    """The objects that may go with a Hugging Face model: data sets, and a task of the user's own."""

    datasets: Mapping[str, Any] = MappingProxyType({})
    """Each data set, by its placeholder."""
    task: Task | None = None


NO_OBJECTS = HubObjects()


def extract_objects(
    config: ConfigSource, arguments: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], HubObjects]:
    """Return the settings with a placeholder for each object, and the objects.

    They may be values in `config`, or in `arguments`, which maps settings to the keyword arguments that replace them.
    """
    settings = read_settings(config)
    for key, value in (arguments or {}).items():
        if value is None:
            continue
        if settings.get(key) is not None:
            raise ConfigError(f"{key} is set in the config, but it is also given as an argument. Leave {key} out.")
        settings[key] = value

    tables: dict[str, Any] = {}

    def replace_data_set(key: str, value: Any) -> Any:
        if not _is_data_set(value):
            return value
        tables[f"<{key}>"] = value
        return f"<{key}>"

    for key, value in list(settings.items()):
        if key == "data.eval" and type(value) is dict:
            settings[key] = {name: replace_data_set(f"{key}.{name}", rows) for name, rows in value.items()}
        elif key == "data.train" and _is_list_of_sources(value):
            settings[key] = [replace_data_set(f"{key}[{index}]", source) for index, source in enumerate(value)]
        elif key == "data.train" and _is_mapping_of_weights(value):
            continue
        elif key in ("data.train", "data.predict") or is_within(key, "data.eval"):
            settings[key] = replace_data_set(key, value)

    task = settings.get("task")
    if isinstance(task, type) and issubclass(task, Task):
        raise ConfigError(f"task is a class. Pass an instance of it, as in task={task.__name__}().")
    if not isinstance(task, Task):
        return settings, HubObjects(tables)
    if not hasattr(task, "model_class"):
        raise ConfigError(f"{type(task).__name__} has no model_class. Set it to an Auto class of transformers.")
    settings["task"] = CUSTOM_TASK
    return settings, HubObjects(tables, task)


def _is_list_of_sources(value: Any) -> bool:
    """Tell a list of names and data sets from a list of rows, by its first item."""
    if not isinstance(value, list | tuple) or not value:
        return False
    first = value[0]
    is_list_of_rows = isinstance(first, list) and bool(first) and isinstance(first[0], Mapping)
    is_table = hasattr(first, "column_names") or hasattr(first, "columns")
    return isinstance(first, str | os.PathLike) or is_list_of_rows or is_table


def _is_mapping_of_weights(value: Any) -> bool:
    """Tell weights by source, even mistaken ones, from a table by columns or from data sets by split."""
    return isinstance(value, Mapping) and all(isinstance(item, int | float | str | None) for item in value.values())


def _is_data_set(value: Any) -> bool:
    """Return whether `value` holds rows, as opposed to naming them or being a mistake for the schema to report."""
    if value is None or isinstance(value, str | os.PathLike | int | float):
        return False
    is_list_of_paths = isinstance(value, list) and bool(value) and isinstance(value[0], str)
    return not is_list_of_paths
