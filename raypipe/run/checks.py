"""Checking a config against the disk and against what raypipe offers, in an instant."""

import os

from raypipe.algorithms import ALGORITHMS, ASYNC
from raypipe.config import Config, flatten
from raypipe.data.files import find_files
from raypipe.errors import ConfigError, unknown_name
from raypipe.optim.rates import RATE_SCHEDULES
from raypipe.schedules import SCHEDULES


def checked(config: Config, has_paths: bool = True) -> Config:
    """`config` with absolute paths, so that it means the same in every process and folder."""
    settings = flatten(config.model_dump())
    if config.data.pack:
        raise ConfigError("data.pack=true is not supported by this version of raypipe. Leave data.pack out.")
    if config.replicas > config.batch:
        raise ConfigError(
            f"replicas={config.replicas} is more than batch={config.batch}, so some would have no rows. Raise batch."
        )
    for key, table in {
        "alg": ["sync", *SCHEDULES, "ddp", *ALGORITHMS],
        "schedule": [*SCHEDULES, ASYNC],
        "optimizer.schedule": RATE_SCHEDULES,
    }.items():
        if settings[key] is not None and settings[key] not in table:
            raise unknown_name(key, settings[key], table)
    if config.is_asynchronous and config.precision == "fp16":
        raise ConfigError(
            f"alg={config.alg} can't use precision=fp16: an overflow must skip the step on every stage, and they would "
            "have to wait for each other to learn of it. Use precision=bf16 or fp32, or a synchronous alg."
        )
    if config.placement is not None and config.cuts is None:
        raise ConfigError("placement is set, but cuts is not. Give the cuts that it places, or set placement=auto.")
    if config.out and "://" in config.out:
        raise ConfigError(f"out={config.out} is a URI, and this version of raypipe writes to folders. Name a folder.")
    if config.frozen_precision != "fp32" and config.lora is None and not config.freeze:
        raise ConfigError("frozen_precision is set, but no weight is frozen. Set lora or freeze, or use precision.")
    config = config.updated(
        epochs=config.epochs if config.steps is None else None, out=config.out and _absolute(config.out)
    )
    if not has_paths:
        return config
    paths = {name: _data_path(name, path) for name in ("train", "eval") if (path := getattr(config.data, name))}
    return config.updated(model=_model_path(config.model), data=config.data.model_copy(update=paths))


def _data_path(name: str, path: str) -> str:
    find_files(f"data.{name}", os.path.expanduser(path))
    return _absolute(path)


def _model_path(model: str) -> str:
    path = _absolute(model)
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise ConfigError(f"model={model} is a file. Name the folder that holds config.json and the weights.")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ConfigError(
            f"model={model}: there is no such folder. Name a folder written by save_pretrained, or a hub id."
        )
    return model


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
