"""Checking a config against the disk and against what raypipe offers, in an instant."""

import os
from typing import Any

from raypipe.config import Config, flatten
from raypipe.data.files import find_files
from raypipe.data.presets import PRESETS, tasks_of
from raypipe.data.sources import hub_id, is_saved_dataset
from raypipe.errors import ConfigError, unknown_name_error
from raypipe.io.storage import is_uri, locate
from raypipe.optim.lr_schedules import LR_SCHEDULES
from raypipe.schedules import SCHEDULES
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS, ASYNC_SCHEDULE
from raypipe.trainer.python_objects import NO_OBJECTS, HubObjects

PACKING_TASKS = ("causal_lm", "masked_lm", "span_corruption", "denoising", "seq2seq")
TASK_NAMES = (*PACKING_TASKS, "classification", "regression", "question_answering", "image_classification")


def validate_config(config: Config, has_paths: bool = True, handed: HubObjects = NO_OBJECTS) -> Config:
    """`config` with absolute paths, so that it means the same in every process and folder."""
    config = _with_preset(config)
    settings = flatten(config.model_dump())
    if has_paths and not handed.task and config.task not in TASK_NAMES:
        if config.task in ("chat", "sft", "instruct"):
            raise ConfigError(f"task={config.task} is not available. Use task=causal_lm, which also reads chats.")
        raise unknown_name_error("task", config.task, TASK_NAMES)
    if config.data.pack and config.task not in PACKING_TASKS:
        raise ConfigError(
            f"task={config.task} has one output for each row, so its examples can't share one. Leave data.pack out."
        )
    if config.replicas > config.batch:
        raise ConfigError(
            f"replicas={config.replicas} is more than batch={config.batch}, so some would have no rows. Raise batch."
        )
    for key, table in {
        "alg": ["sync", *SCHEDULES, "ddp", *ASYNC_ALGORITHMS],
        "schedule": [*SCHEDULES, ASYNC_SCHEDULE],
        "optimizer.schedule": LR_SCHEDULES,
    }.items():
        if settings[key] is not None and settings[key] not in table:
            raise unknown_name_error(key, settings[key], table)
    if config.is_asynchronous and config.precision == "fp16":
        raise ConfigError(
            f"alg={config.alg} can't use precision=fp16: an overflow must skip the step on every stage, and they would "
            "have to wait for each other to learn of it. Use precision=bf16 or fp32, or a synchronous alg."
        )
    if config.placement is not None and config.cuts is None:
        raise ConfigError("placement is set, but cuts is not. Give the cuts that it places, or set placement=auto.")
    if config.frozen_precision != "fp32" and config.lora is None and not config.freeze:
        raise ConfigError("frozen_precision is set, but no weight is frozen. Set lora or freeze, or use precision.")
    config = config.with_changes(epochs=config.epochs if config.steps is None else None)
    if not has_paths:
        return config
    paths = {name: _located(f"data.{name}", getattr(config.data, name), handed) for name in ("train", "eval")}
    return config.with_changes(model=_model_path(config.model), data=config.data.model_copy(update=paths))


def _with_preset(config: Config) -> Config:
    name, data = config.data.preset, config.data
    if name is None:
        return config
    if (preset := PRESETS.get(name)) is None:
        raise unknown_name_error("data.preset", name, PRESETS)
    task = preset.task if config.task == "auto" else config.task
    if task not in tasks_of(preset):
        raise ConfigError(f"data.preset={name} is not for task={task}. Use task={' or '.join(tasks_of(preset))}.")
    defaults = {"subset": preset.subset} | preset.settings
    unset = {
        key: value for key, value in defaults.items() if key not in data.model_fields_set or getattr(data, key) is None
    }
    return config.with_changes(task=task, data=data.model_copy(update=unset))


def _located(key: str, location: Any, handed: HubObjects) -> Any:
    if isinstance(location, dict):
        return {name: _located(f"{key}.{name}", each, handed) for name, each in location.items()}
    if location is None or location in handed.tables or hub_id(location):
        return location
    if is_uri(location):
        return _present(key, location)
    if location == f"<{key}>":
        raise ConfigError(f"{key} was an object in Python, which a config does not hold. Name a file.")
    if location.startswith("[") and "," in location and not os.path.exists(location):
        raise ConfigError(f"{key} takes no list. Name a folder, or a glob such as 'part-*.csv'.")
    if not is_saved_dataset(os.path.expanduser(location)):
        find_files(key, os.path.expanduser(location))
    return str(locate(location))


def _present(key: str, uri: str) -> str:
    if not (place := locate(uri)).exists():
        raise ConfigError(f"{key}: there is nothing at {uri}. Name a file or a folder; a URI takes no glob.")
    return str(place)


def _model_path(model: str) -> str:
    if is_uri(model):
        return _present("model", model)
    path = str(locate(model))
    if os.path.isfile(os.path.join(path, "run.json")):
        raise ConfigError(f"model={model} is a run folder. Its model is {os.path.join(model, 'model')}.")
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise ConfigError(f"model={model} is a file. Name the folder that holds config.json and the weights.")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ConfigError(
            f"model={model}: there is no such folder. Name a folder written by save_pretrained, or a hub id."
        )
    return model
