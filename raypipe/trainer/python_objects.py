"""What a caller may pass as Python objects, in the place of names in the config."""

import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from raypipe.config.loading import ConfigSource, read_settings
from raypipe.errors import ConfigError
from raypipe.tasks.user_task import Task

CUSTOM_TASK = "custom"


class ModuleObjects(NamedTuple):
    """A plain module, with its loss function and its rows."""

    model: Any
    loss: Any
    data: Any
    eval_data: Any

    def settings(self) -> dict[str, Any]:
        """What stands for them in the config."""
        if missing := [name for name in ("model", "loss", "data") if getattr(self, name) is None]:
            raise ConfigError(f"The arguments model, loss and data go together. Also pass {' and '.join(missing)}.")
        if not callable(self.loss):
            raise ConfigError("loss should be a function from the model's output and the targets to their mean loss.")
        evaluation = None if self.eval_data is None else "<eval_data>"
        return {
            "model": f"<{type(self.model).__name__}>",
            "task": CUSTOM_TASK,
            "data.train": "<data>",
            "data.eval": evaluation,
        }


class HubObjects(NamedTuple):
    """For a Hugging Face model: data sets, and a task of the user's own."""

    tables: Mapping[str, Any] = MappingProxyType({})
    """By the name that stands for each in the config."""
    task: Task | None = None

    @staticmethod
    def out_of(config: ConfigSource, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], "HubObjects"]:
        """The settings with names in the place of the objects, be they in `config` or among `arguments`."""
        settings, tables = read_settings(config), {}
        for key, value in arguments.items():
            if value is not None and settings.get(key) is not None:
                raise ConfigError(f"{key} is set in the config, but it is also given as an argument. Leave {key} out.")
            settings |= {} if value is None else {key: value}

        def named(name: str, value: Any) -> Any:
            is_paths = isinstance(value, list) and value and isinstance(value[0], str)
            if value is None or is_paths or isinstance(value, str | os.PathLike | int | float):
                return value
            tables[f"<{name}>"] = value
            return f"<{name}>"

        for key, value in list(settings.items()):
            if key == "data.eval" and type(value) is dict:
                settings[key] = {name: named(f"{key}.{name}", each) for name, each in value.items()}
            elif key in ("data.train", "data.eval") or key.startswith("data.eval."):
                settings[key] = named(key, value)
        task = settings.get("task")
        if isinstance(task, type) and issubclass(task, Task):
            raise ConfigError(f"task is a class. Pass an instance of it, as in task={task.__name__}().")
        if not isinstance(task, Task):
            return settings, HubObjects(tables)
        if not hasattr(task, "model_class"):
            raise ConfigError(f"{type(task).__name__} has no model_class. Set it to an Auto class of transformers.")
        return settings | {"task": CUSTOM_TASK}, HubObjects(tables, task)


NO_OBJECTS = HubObjects()
