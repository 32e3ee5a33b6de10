"""Loading a model with only some of its weights. Every other parameter is a ghost."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from raypipe.config import Config
from raypipe.io.cache import FileManifest
from raypipe.models import lora, token_rows
from raypipe.models.saved_adapter import SavedAdapter
from raypipe.models.towers import set_towers_aside
from raypipe.models.trainable import select_trainable, weight_specs
from raypipe.ops.randomness import derive_seed, isolated_rng
from raypipe.partition.ghost import Ghost
from raypipe.partition.graph import WeightSpec

CPU = torch.device("cpu")


class ModelSource(Protocol):
    """Where a model comes from: `HubSource` for a Hugging Face model, or `ModuleSource` for any `nn.Module`.

    A source holds no weights, so the driver can send it to every stage.
    """

    @property
    def name(self) -> str:
        """The name of the model, for messages."""

    @property
    def identity(self) -> Any:
        """Plain data that changes whenever the model's structure does, for use in fingerprints."""

    @property
    def manifest(self) -> FileManifest | None:
        """The files that the stages read, if those are known."""

    @property
    def towers(self) -> tuple[str, ...]:
        """The parts of the model that the task never runs. They have no `WeightSpec`, and no stage loads them."""

    @property
    def trained_tokens(self) -> Mapping[str, Sequence[int]]:
        """The tokens whose rows are trained even in a frozen layer, by the name of that layer."""

    @property
    def adapter(self) -> SavedAdapter | None:
        """The adapter that training starts from, if any."""

    def load(self, wanted: Collection[str] | None, seed: int) -> tuple[nn.Module, list[str]]:
        """Return the model, and the names of the weights that the checkpoint lacks, which are drawn from `seed`.

        The model has its buffers and at least the `wanted` parameters. The others may be on the meta device. With
        `wanted=None`, it only needs to be tied as it will be in training.
        """

    def find_head_modules(self, model: nn.Module) -> list[str]:
        """Return the names of the modules that belong to the task and not to the pretrained model."""

    def to_export_format(self, model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `tensors` as they go into the exported files. Tied weights are given under all their names."""

    def write_configs(self, skeleton: nn.Module, folder: Path, dtype: torch.dtype) -> None:
        """Write everything but the weights, which are of `dtype`, to the exported `folder`."""


def load_skeleton(
    source: ModelSource, config: Config, device: torch.device = CPU
) -> tuple[nn.Module, dict[str, WeightSpec]]:
    """Return the model with only ghosts for parameters, tied as its checkpoint ties it, and the specs of those."""
    model, _ = _load_and_select_trainable(source, config, wanted=None)
    weights = weight_specs(model, config, source.towers)
    set_towers_aside(model, source.towers, device)
    set_weights(model, weights, lambda name, _: make_ghost_parameter(model.get_parameter(name), device))
    if source.adapter is not None:
        source.adapter.load_lora_weights(model, source.towers)
    model.train()
    _copy_buffers_to(model, device)
    return model, weights


def load_stage_weights(
    source: ModelSource, config: Config, weights: Mapping[str, WeightSpec], names: Collection[str], device: torch.device
) -> tuple[nn.Module, list[str]]:
    """Return the model with the parameters `names` on `device`, and those of them that the checkpoint lacks.

    `weights` describes all the model's parameters. Those that are not in `names` become ghosts.
    """
    pretrained_names = set()
    for name in names:
        for alias in weights[name].names:
            if not lora.is_adapter(alias) and not token_rows.is_token_rows(alias):
                pretrained_names.add(lora.base_name(alias))
    model, missing = _load_and_select_trainable(source, config, wanted=pretrained_names)

    def make_parameter(name: str, weight: WeightSpec) -> Tensor:
        if name not in names:
            return make_ghost_parameter(weight, device)
        if lora.is_adapter(name):
            return nn.Parameter(torch.zeros(weight.shape), requires_grad=weight.trained)
        # This copies even on the CPU, where the loaded tensor is a memory map of the checkpoint's file.
        values = model.get_parameter(name).detach().to(device, weight.dtype, copy=True)
        return nn.Parameter(values, requires_grad=weight.trained)

    set_towers_aside(model, source.towers, device)
    set_weights(model, weights, make_parameter)
    _initialize_adapters(model, names, config.seed, device)
    if source.adapter is not None:
        source.adapter.load_lora_weights(model, source.towers)
    model.train()
    _copy_buffers_to(model, device)
    base_names = {lora.base_name(name) for name in names}
    return model, sorted(base_names.intersection(missing))


def set_weights(model: nn.Module, weights: Mapping[str, WeightSpec], make: Callable[[str, WeightSpec], Tensor]) -> None:
    """Put the parameter `make(name, weight)` in the place of each of `weights`. Tied weights stay tied."""
    for name, weight in weights.items():
        parameter = make(name, weight)
        for alias in weight.names:
            module_name, _, attribute = alias.rpartition(".")
            setattr(model.get_submodule(module_name), attribute, parameter)


def make_ghost_parameter(like: Tensor | WeightSpec, device: torch.device) -> Tensor:
    """Return a frozen parameter with the shape and dtype of `like`, and no data."""
    return nn.Parameter(Ghost(like.shape, like.dtype, device), requires_grad=False)


def _load_and_select_trainable(
    source: ModelSource, config: Config, wanted: Collection[str] | None
) -> tuple[nn.Module, list[str]]:
    with isolated_rng():
        model, missing = source.load(wanted, config.seed)
        adapter_settings = None if source.adapter is None else source.adapter.settings
        select_trainable(model, config, source.find_head_modules(model), source.towers, adapter_settings)
        token_rows.add_token_rows(model, source.trained_tokens)
    return model, missing


def _initialize_adapters(model: nn.Module, names: Collection[str], seed: int, device: torch.device) -> None:
    """Draw the adapters among `names`, and move them to `device`.

    Each layer is drawn on the CPU and from its own seed, so that neither the device nor the cuts change the values.
    """
    adapter_names = [name for name in names if lora.is_adapter(name)]
    layer_names = {name.partition(".lora_")[0] for name in adapter_names}
    for layer_name in sorted(layer_names):
        with isolated_rng(derive_seed(seed, "adapter", layer_name)):
            lora.initialize_adapter(model.get_submodule(layer_name))
    for name in adapter_names:
        parameter = model.get_parameter(name)
        parameter.data = parameter.data.to(device)


def _copy_buffers_to(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device, copy=True))
