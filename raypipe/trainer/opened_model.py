"""From the `model` setting to the model's source and its tokenizer or image processor."""

from dataclasses import replace
from typing import Any, NamedTuple

from raypipe.config import Config
from raypipe.io.cache import fetch_local_copy
from raypipe.models import transformers_internals
from raypipe.models.hub import HubSource, find_model
from raypipe.tasks.hub_task import HubTask
from raypipe.tasks.registry import TASKS
from raypipe.trainer.python_objects import HubObjects


class OpenedModel(NamedTuple):
    """The model as the settings name it, before a task has changed its head."""

    config: Config
    """The run's settings, with those that the model implies."""
    source: HubSource
    processor: Any | None
    """The tokenizer or the image processor, if the model has one."""


def open_model(config: Config, task_class: type[HubTask], objects: HubObjects, needs_weights: bool) -> OpenedModel:
    """Find the model for the task. Unless it `needs_weights`, none are downloaded."""
    classes_by_task = {name: task.model_classes for name, task in TASKS.items()}
    if objects.task is None:
        classes = classes_by_task[config.task]
    else:
        classes = transformers_internals.model_classes_by_config(objects.task.model_class)
    source = find_model(fetch_local_copy(config.model), classes, config.task, classes_by_task)
    source = replace(source, weightless=not needs_weights and not source.has_local_weights)
    return OpenedModel(config, source, task_class.load_processor(source, config))
