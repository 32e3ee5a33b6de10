"""Checking a config against the disk and against what raypipe offers, in an instant."""

import os

from raypipe.config import Config, flatten
from raypipe.data.files import find_files
from raypipe.errors import ConfigError, unknown_name
from raypipe.optim.rates import RATE_SCHEDULES
from raypipe.schedules import SCHEDULES

_ONLY_SUPPORTED = {"replicas": 1, "precision": "fp32", "lora": None, "data.pack": False}


def checked(config: Config) -> Config:
    """`config` with absolute paths, so that it means the same in every process and folder."""
    settings = flatten(config.model_dump())
    for key, value in _ONLY_SUPPORTED.items():
        if settings[key] != value:
            raise ConfigError(f"{key}={settings[key]} is not supported by this version of raypipe. Leave {key} out.")
    for key, table in {
        "alg": ["sync", *SCHEDULES],
        "schedule": SCHEDULES,
        "optimizer.schedule": RATE_SCHEDULES,
    }.items():
        if settings[key] is not None and settings[key] not in table:
            raise unknown_name(key, settings[key], table)
    if config.placement is not None and config.cuts is None:
        raise ConfigError("placement is set, but cuts is not. Give the cuts that it places, or set placement=auto.")
    if config.out and "://" in config.out:
        raise ConfigError(f"out={config.out} is a URI, and this version of raypipe writes to folders. Name a folder.")
    paths = {name: _data_path(name, path) for name in ("train", "eval") if (path := getattr(config.data, name))}
    return config.updated(
        model=_model_path(config.model),
        data=config.data.model_copy(update=paths),
        epochs=config.epochs if config.steps is None else None,
        out=config.out and _absolute(config.out),
    )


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
