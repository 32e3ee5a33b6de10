"""Which of a model's weights are trained, and in what precision each is held."""

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.models import lora
from raypipe.ops.layers import is_linear
from raypipe.partition.graph import WeightSpec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def select_trainable(model: nn.Module, config: Config, heads: list[str]) -> None:
    """Apply `lora` and `freeze`. `heads` are the modules that no adapter can stand in for, as they may be new."""
    if config.lora is not None:
        lora.add_adapters(model, config.lora, modules_to_save(model, config, heads))
    names = dict(model.named_parameters(remove_duplicate=False))
    for pattern in config.freeze:
        matches = [each for name, each in names.items() if _within(lora.base_name(name), pattern)]
        if not matches:
            raise _unknown("freeze", pattern, model)
        for parameter in matches:
            parameter.requires_grad_(False)


def modules_to_save(model: nn.Module, config: Config, heads: list[str]) -> list[str]:
    """The modules that are trained in full beside the adapters."""
    assert config.lora is not None
    modules = [name for name, module in model.named_modules() if next(module.parameters(), None) is not None]
    found = set(heads)
    for pattern in config.lora.train:
        matches = {name for name in modules if fnmatchcase(name, pattern) or name.endswith(f".{pattern}")}
        if not matches:
            raise _unknown("lora.train", pattern, model)
        found |= matches
    # An adapter file must hold each use of a tied weight, since peft loads these modules as separate copies.
    moved = {id(each) for name in found for each in model.get_submodule(name).parameters()}
    aliases = (name for name, each in model.named_parameters(remove_duplicate=False) if id(each) in moved)
    found |= {name.rpartition(".")[0] for name in aliases}
    return sorted(name for name in found if not any(name.startswith(f"{other}.") for other in found))


def weight_specs(model: nn.Module, config: Config) -> dict[str, WeightSpec]:
    """By first name. Tied parameters appear once."""
    groups: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append(name)
    weights = {}
    for names in groups.values():
        parameter = model.get_parameter(names[0])
        narrow = not parameter.requires_grad and all(_casts_at_use(model, name) for name in names)
        dtype = DTYPES[config.frozen_precision] if narrow and parameter.dtype is torch.float32 else parameter.dtype
        weights[names[0]] = WeightSpec(tuple(names), tuple(parameter.shape), dtype, parameter.requires_grad)
    return weights


def check_trainable(weights: dict[str, WeightSpec], config: Config) -> None:
    if not any(weight.trained for weight in weights.values()):
        raise ConfigError("Every weight is frozen, so there is nothing to train. Take some modules out of freeze.")
    for weight in weights.values() if config.lora is not None and config.lora.merge else ():
        if len(weight.names) > 1 and (name := next((each for each in weight.names if "base_layer" in each), None)):
            raise ConfigError(
                f"lora.targets includes {name.partition('.base_layer')[0]}, whose weight is tied to another, so "
                "merging its adapter would change both. Set lora.merge=false, or leave that layer out."
            )


def _casts_at_use(model: nn.Module, name: str) -> bool:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    direct = isinstance(model.get_submodule(path.rpartition(".")[0]), nn.MultiheadAttention)
    return leaf == "weight" and not direct and (is_linear(module) or isinstance(module, nn.Embedding))


def _within(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _unknown(key: str, pattern: str, model: Any) -> ConfigError:
    modules = [name for name, module in model.named_modules() if name and next(module.parameters(), None) is not None]
    outer = ", ".join([name for name in modules if name.count(".") < 2][:10])
    return ConfigError(
        f"{key}: the model has no module {pattern}.{did_you_mean(pattern, modules)} Its outer modules are: {outer}."
    )
