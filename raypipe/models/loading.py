"""Loading a model with only some of its weights. Every other parameter is a ghost."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from raypipe.config import Config
from raypipe.models import lora
from raypipe.models.source import ModelSource
from raypipe.models.trainable import select_trainable, weight_specs
from raypipe.ops.randomness import derive_seed, isolated_rng
from raypipe.partition.ghost import Ghost
from raypipe.partition.graph import WeightSpec

CPU = torch.device("cpu")


def load_skeleton(
    source: ModelSource, config: Config, device: torch.device = CPU
) -> tuple[nn.Module, dict[str, WeightSpec]]:
    """The model with no weights at all, tied as its checkpoint ties it, and the description of its weights."""
    with isolated_rng():
        model, _ = source.load(None, config.seed)
        select_trainable(model, config, source.heads(model))
    weights = weight_specs(model, config)
    set_weights(model, weights, lambda name, _: as_ghost(model.get_parameter(name), device))
    return _with_buffers_on(model.train(), device), weights


def load_stage_weights(
    source: ModelSource, config: Config, weights: Mapping[str, WeightSpec], own: Collection[str], device: torch.device
) -> tuple[nn.Module, list[str]]:
    """The model with the parameters `own` on `device`. Also returns those of them that the checkpoint lacks."""
    stored = {lora.base_name(alias) for name in own for alias in weights[name].names if not lora.is_adapter(alias)}
    with isolated_rng():
        model, missing = source.load(stored, config.seed)
        select_trainable(model, config, source.heads(model))

    def make(name: str, weight: WeightSpec) -> Tensor:
        if name not in own:
            return as_ghost(weight, device)
        if lora.is_adapter(name):
            return nn.Parameter(torch.zeros(weight.shape), weight.trained)
        # A copy even on the CPU, where the loaded tensor is a mapping of the checkpoint file.
        return nn.Parameter(model.get_parameter(name).detach().to(device, weight.dtype, copy=True), weight.trained)

    set_weights(model, weights, make)
    _initialize_adapters(model, own, config.seed, device)
    return _with_buffers_on(model.train(), device), sorted({*missing} & {*map(lora.base_name, own)})


def set_weights(model: nn.Module, weights: Mapping[str, WeightSpec], make: Callable[[str, WeightSpec], Tensor]) -> None:
    """Put `make(name, weight)` in the place of each of `weights`, keeping ties."""
    for name, weight in weights.items():
        parameter = make(name, weight)
        for alias in weight.names:
            module, _, leaf = alias.rpartition(".")
            setattr(model.get_submodule(module), leaf, parameter)


def as_ghost(like: Tensor | WeightSpec, device: torch.device) -> Tensor:
    return nn.Parameter(Ghost(like.shape, like.dtype, device), requires_grad=False)


def _initialize_adapters(model: nn.Module, own: Collection[str], seed: int, device: torch.device) -> None:
    """On the CPU and from a seed for each layer, so that neither the device nor the cuts matter."""
    adapters = [name for name in own if lora.is_adapter(name)]
    for path in sorted({name.partition(".lora_")[0] for name in adapters}):
        with isolated_rng(derive_seed(seed, "adapter", path)):
            lora.initialize(model.get_submodule(path))
    for parameter in map(model.get_parameter, adapters):
        parameter.data = parameter.data.to(device)


def _with_buffers_on(model: nn.Module, device: torch.device) -> nn.Module:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device, copy=True))
    return model
