"""Loading a model with only some of its weights. Every other parameter is a ghost."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from raypipe.config import PREFERENCE_TASKS, Config
from raypipe.io.cache import FileManifest
from raypipe.models import lora, token_rows
from raypipe.models.saved_adapter import SavedAdapter
from raypipe.models.towers import set_towers_aside
from raypipe.models.trainable import select_trainable
from raypipe.models.weight_specs import choose_quantization, weight_specs
from raypipe.ops.packed_weights import PackedWeight
from raypipe.ops.randomness import derive_seed, isolated_rng
from raypipe.ops.weight_formats import WeightFormat
from raypipe.partition.ghost import Ghost
from raypipe.partition.graph import WeightSpec

CPU = torch.device("cpu")

# A stage reads its weights in parts, each with the larger of these two sizes. For each, the model is built once.
_MIN_PART_NUMEL = 1 << 27
_MAX_PARTS = 32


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
    def image_towers(self) -> tuple[str, ...]:
        """The parts for images that the task runs beside a language model. They are frozen by default."""

    @property
    def trained_tokens(self) -> Mapping[str, Sequence[int]]:
        """The tokens whose rows are trained even in a frozen layer, by the name of that layer."""

    @property
    def adapter(self) -> SavedAdapter | None:
        """The adapter that training starts from, if any."""

    @property
    def saved_dtype(self) -> torch.dtype | None:
        """The dtype in which the weights are saved, if that is known."""

    def load(self, wanted: Collection[str] | None, seed: int) -> tuple[nn.Module, list[str]]:
        """Return the model, and the names of the weights that the checkpoint lacks, which are drawn from `seed`.

        The model has its buffers and at least the `wanted` parameters. The others may be on the meta device. With
        `wanted=None`, it only needs to be tied as it will be in training.
        """

    def find_saved_formats(self, model: nn.Module) -> dict[str, WeightFormat]:
        """Return the format of each weight of a loaded model that stays quantized as it is in the checkpoint."""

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
    with isolated_rng():
        model, _ = source.load(None, config.seed)
    quantization = choose_quantization(model, config, source.find_saved_formats(model), source.saved_dtype)
    _select_trainable(model, source, config)
    weights = weight_specs(model, config, source.towers, quantization)
    set_towers_aside(model, source.towers, device)
    set_weights(model, weights, lambda name, _: make_ghost_parameter(model.get_parameter(name), device))
    if source.adapter is not None:
        source.adapter.load_lora_weights(model, source.towers)
    set_training_mode(model, config)
    _copy_buffers_to(model, device)
    return model, weights


def load_stage_weights(
    source: ModelSource,
    config: Config,
    weights: Mapping[str, WeightSpec],
    names: Collection[str],
    device: torch.device,
    loaded: Mapping[str, Tensor] = MappingProxyType({}),
) -> tuple[nn.Module, list[str]]:
    """Return the model with the parameters `names` on `device`, and those of them that the checkpoint lacks.

    `weights` describes all the model's parameters. Those that are not in `names` become ghosts. `loaded` has frozen
    parameters that are on the device already. The model gets those very tensors.
    """
    first_part, *other_parts = _split_into_parts(weights, names, source.trained_tokens, loaded)
    model, missing = _read_part(source, config, weights, first_part)
    _select_trainable(model, source, config)

    def make_parameter(name: str, weight: WeightSpec) -> Tensor:
        if name in loaded:
            return loaded[name]
        if name in names and lora.is_adapter(name):
            return nn.Parameter(torch.zeros(weight.shape), requires_grad=weight.trained)
        if name in first_part or (name in names and token_rows.is_token_rows(name)):
            return _take_weight(model, name, weight, device)
        return make_ghost_parameter(weight, device)

    set_towers_aside(model, source.towers, device)
    set_weights(model, weights, make_parameter)
    for part in other_parts:
        missing += _load_part_into(model, source, config, {name: weights[name] for name in part}, device)

    _initialize_adapters(model, {name: weights[name] for name in names if lora.is_adapter(name)}, config.seed, device)
    if source.adapter is not None:
        source.adapter.load_lora_weights(model, source.towers)
    set_training_mode(model, config)
    _copy_buffers_to(model, device)
    base_names = {lora.base_name(name) for name in names}
    return model, sorted(base_names.intersection(missing))


def set_training_mode(model: nn.Module, config: Config) -> None:
    """Make the model ready to train. A preference task has no dropout but that of the adapters.

    Its loss compares two answers, and the model with its reference, and dropout's noise would outweigh both.
    """
    model.train(config.task not in PREFERENCE_TASKS)
    for name, module in model.named_modules():
        if name.endswith(".lora_dropout"):
            module.train()


def _split_into_parts(
    weights: Mapping[str, WeightSpec], names: Collection[str], token_layers: Collection[str], loaded: Collection[str]
) -> list[list[str]]:
    """Divide the pretrained weights among `names` into parts, so that the host never holds more than one of them.

    A module's weights stay together. Those of `token_layers` are in the first part, from which their rows are taken.
    Any others that are `loaded` are in no part. The largest parts come after the first, since a part is in memory twice
    while it is copied.
    """
    first_part = []
    names_by_module: dict[str, list[str]] = {}
    for name, weight in weights.items():
        if name not in names or lora.is_adapter(name) or token_rows.is_token_rows(name):
            continue
        modules = [alias.rpartition(".")[0] for alias in weight.names]
        if any(module in token_layers for module in modules):
            first_part.append(name)
        elif name not in loaded:
            names_by_module.setdefault(modules[0], []).append(name)

    max_numel = max(_MIN_PART_NUMEL, sum(weights[name].numel for name in names) // _MAX_PARTS)
    parts = [first_part]
    numel = sum(weights[name].numel for name in first_part)
    for module_names in names_by_module.values():
        if numel >= max_numel:
            parts.append([])
            numel = 0
        parts[-1] += module_names
        numel += sum(weights[name].numel for name in module_names)
    return [first_part, *sorted(parts[1:], key=lambda part: -sum(weights[name].numel for name in part))]


def _read_part(
    source: ModelSource, config: Config, weights: Mapping[str, WeightSpec], part: Iterable[str]
) -> tuple[nn.Module, list[str]]:
    """Return the model without adapters and with the weights `part`, and those of them that the checkpoint lacks."""
    wanted: set[str] = set()
    for name in part:
        wanted.update(map(lora.base_name, weights[name].names))
    with isolated_rng():
        return source.load(wanted, config.seed)


def _load_part_into(
    model: nn.Module, source: ModelSource, config: Config, part: Mapping[str, WeightSpec], device: torch.device
) -> list[str]:
    """Put the weights `part` in the place of their ghosts, and return those of them that the checkpoint lacks."""
    pretrained, missing = _read_part(source, config, part, part)
    set_weights(model, part, lambda name, weight: _take_weight(pretrained, lora.base_name(name), weight, device))
    for module in pretrained.modules():  # a model has reference cycles, and would hold on to the files' pages
        module._parameters.clear()
    return missing


def _take_weight(model: nn.Module, name: str, weight: WeightSpec, device: torch.device) -> Tensor:
    """Return a copy on `device` of a loaded model's parameter, as `weight` says that it is held.

    This copies even on the CPU, where the loaded tensor is a memory map of the checkpoint's file.
    """
    values = model.get_parameter(name).detach()
    if isinstance(values, PackedWeight):  # the checkpoint is quantized
        if weight.is_quantized:
            return nn.Parameter(values.copy_to(device), requires_grad=False)
        values = values.unpack(weight.dtype).contiguous()
    if weight.packing is None:
        return nn.Parameter(values.to(device, weight.dtype, copy=True), requires_grad=weight.trained)
    is_transposed = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
    packed = PackedWeight.pack(values, weight.packing, device, is_transposed)
    return nn.Parameter(packed.to(weight.dtype), requires_grad=False)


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


def _select_trainable(model: nn.Module, source: ModelSource, config: Config) -> None:
    adapter_settings = None if source.adapter is None else source.adapter.settings
    with isolated_rng():
        select_trainable(model, config, source.find_head_modules(model), source, adapter_settings)
        token_rows.add_token_rows(model, source.trained_tokens)


def _initialize_adapters(model: nn.Module, adapters: Mapping[str, WeightSpec], seed: int, device: torch.device) -> None:
    """Draw the `adapters`, and move them to `device`.

    Each layer is drawn on the CPU and from its own seed, so that neither the device nor the cuts change the values.
    """
    layer_names = {name.partition(".lora_")[0] for name in adapters}
    for layer_name in sorted(layer_names):
        with isolated_rng(derive_seed(seed, "adapter", layer_name)):
            lora.initialize_adapter(model.get_submodule(layer_name))
    for name, weight in adapters.items():
        parameter = model.get_parameter(name)
        parameter.data = parameter.data.to(device, weight.dtype)


def _copy_buffers_to(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device, copy=True))
