"""How a stage holds each weight: in what dtype, and whether it is packed.

Only matrices are held in fewer than 32 bits: those of linear layers, embeddings and fused experts. Norms, biases and
convolutions stay in float32, since the model's own code computes with them as they are.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from raypipe.config import Config
from raypipe.models import lora
from raypipe.models.towers import is_in_tower
from raypipe.models.transformers_internals import find_unquantized_modules
from raypipe.ops.layers import is_linear
from raypipe.ops.weight_formats import QUANTIZED_FORMATS, Plain, WeightFormat
from raypipe.partition.graph import ModelGraph, WeightSpec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
"""The dtype for each value of the `precision` setting."""
HALF_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Quantization:
    """What is quantized in a model, if it is frozen."""

    formats: Mapping[str, WeightFormat]
    """The format of each such weight, by its name before any adapter is added."""
    other_dtype: torch.dtype
    """The dtype of the other frozen matrices, unless the arithmetic has 16 bits: that of the checkpoint."""


def choose_quantization(
    model: Any, config: Config, saved_formats: Mapping[str, WeightFormat], saved_dtype: torch.dtype | None
) -> Quantization:
    """Return what `frozen_precision` quantizes in a model that has no adapters yet.

    `saved_formats` are those of a checkpoint that is quantized already. Its other linear layers stay as they are.
    """
    formats = dict(saved_formats)
    form = QUANTIZED_FORMATS.get(config.frozen_precision)
    if form is not None:
        if not saved_formats:
            formats = dict.fromkeys(find_quantizable_layers(model), form)
        for name, _ in model.named_parameters():
            if _is_fused_experts(model, name):
                formats[name] = form
    return Quantization(
        formats, saved_dtype if saved_dtype is not None and saved_dtype in HALF_DTYPES else torch.float32
    )


def find_quantizable_layers(model: nn.Module, skipped: Sequence[str] | None = None) -> list[str]:
    """Return the weights of the linear layers that transformers would quantize, given a list of modules to skip."""
    unquantized = find_unquantized_modules(model, skipped)
    names = []
    for name, module in model.named_modules():
        is_router = type(module).__name__.endswith("Router")
        if isinstance(module, nn.Linear | Conv1D) and not is_router and name not in unquantized:
            names.append(f"{name}.weight")
    return names


def weight_specs(
    model: nn.Module, config: Config, towers: Sequence[str], quantization: Quantization
) -> dict[str, WeightSpec]:
    """Return the spec of each parameter outside the `towers`. A tied parameter appears once, under its first name."""
    names_by_id: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_id.setdefault(id(parameter), []).append(name)

    weights = {}
    for names in names_by_id.values():
        if all(is_in_tower(name, towers) for name in names):
            continue
        parameter = model.get_parameter(names[0])
        weight = WeightSpec(tuple(names), tuple(parameter.shape), parameter.dtype, trained=parameter.requires_grad)
        if weight.dtype is torch.float32 and weight.trained:
            weight = _narrow_trained(model, weight, config)
        elif weight.dtype is torch.float32:
            weight = _narrow_frozen(model, weight, config, quantization)
        weights[names[0]] = weight._replace(may_stay_on_host=_is_token_embedding(model, names))
    return for_precision(weights, config.precision)


def _narrow_trained(model: nn.Module, weight: WeightSpec, config: Config) -> WeightSpec:
    if all(_is_cast_before_use(model, name) or has_grouped_product(model, name) for name in weight.names):
        return weight._replace(dtype=DTYPES[config.weight_precision])
    return weight


def _narrow_frozen(model: nn.Module, weight: WeightSpec, config: Config, quantization: Quantization) -> WeightSpec:
    form = quantization.formats.get(lora.base_name(weight.names[0]))
    if form is not None and len(weight.names) == 1:
        return weight._replace(packing=form)

    dtype = DTYPES.get(config.frozen_precision, torch.float32)
    follows_precision = dtype is torch.float32 and bool(quantization.formats)
    if follows_precision:
        dtype = quantization.other_dtype
    if all(_is_cast_before_use(model, name) for name in weight.names):
        return weight._replace(dtype=dtype, follows_precision=follows_precision)
    if dtype in HALF_DTYPES and _is_fused_experts(model, weight.names[0]):
        return weight._replace(packing=Plain(dtype))  # the experts' own code, and peft's, take it for float32
    return weight


def widen_unusual_weights(graph: ModelGraph) -> ModelGraph:
    """Return `graph` with those weights in float32 that the model's own code could not use as they were to be held."""
    weights = dict(graph.weights)
    for name in graph.written_weights | graph.borrowed_weights:
        weight = weights[name]
        if weight.dtype in HALF_DTYPES:
            weights[name] = weight._replace(dtype=torch.float32, follows_precision=False)
        elif name in graph.written_weights:
            weights[name] = weight._replace(packing=None)
    return replace(graph, weights=weights)


def for_precision(weights: Mapping[str, WeightSpec], precision: str | None) -> dict[str, WeightSpec]:
    """Return `weights` as they are held under arithmetic in `precision`."""
    specs = dict(weights)
    if precision is not None and DTYPES[precision] in HALF_DTYPES:
        for name, weight in weights.items():
            if weight.follows_precision:
                specs[name] = weight._replace(dtype=DTYPES[precision])
    return specs


def with_host_weights(weights: Mapping[str, WeightSpec], names: Collection[str]) -> dict[str, WeightSpec]:
    """Return `weights` with those in `names` kept in host memory."""
    specs = dict(weights)
    for name in names:
        specs[name] = weights[name]._replace(packing=Plain(weights[name].dtype, on_host=True))
    return specs


def has_narrow_weights(weights: Mapping[str, WeightSpec]) -> bool:
    """Return whether any weight is held in 16 bits or fewer."""
    return any(weight.packing is not None or weight.dtype in HALF_DTYPES for weight in weights.values())


def _is_cast_before_use(model: nn.Module, name: str) -> bool:
    """Return whether the parameter `name` is the weight of a layer that ops/layers.py will run."""
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    parent = model.get_submodule(module_name.rpartition(".")[0])
    # These read their layers' weights without calling the layers, the second of them only in an evaluation.
    if isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer):
        return False
    return attribute == "weight" and (is_linear(module) or isinstance(module, nn.Embedding))


def _is_token_embedding(model: Any, names: Sequence[str]) -> bool:
    """Return whether the parameter with these names is the embedding of the tokens, and is tied to no other layer."""
    if not all(isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding) for name in names):
        return False
    try:
        return model.get_input_embeddings().weight is model.get_parameter(names[0])
    except (AttributeError, NotImplementedError):  # a model of images, or one that is not of transformers
        return False


def _is_fused_experts(model: nn.Module, name: str) -> bool:
    """Return whether the parameter `name` holds a matrix for each expert of a mixture."""
    module = model.get_submodule(name.rpartition(".")[0])
    is_experts = "Expert" in type(module).__name__ or hasattr(module, "num_experts")
    return is_experts and model.get_parameter(name).ndim == 3


def has_grouped_product(model: nn.Module, name: str) -> bool:
    """Return whether the parameter `name` holds fused experts that ops/experts.py will run."""
    module: Any = model.get_submodule(name.rpartition(".")[0])
    is_standard = hasattr(module, "is_transposed") and hasattr(module, "config")
    is_grouped = is_standard and module.config._experts_implementation in ("grouped_mm", "auto")
    return is_grouped and _is_fused_experts(model, name)
