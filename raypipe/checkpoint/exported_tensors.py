"""The tensors that go into an exported model or adapter, under the keys that transformers and peft expect."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.engine.stage_weights import StageWeights
from raypipe.errors import ConfigError
from raypipe.models import lora, token_rows
from raypipe.models.checkpoint_files import find_weight_files, read_tensors
from raypipe.models.hub import HubSource
from raypipe.models.loading import ModelSource
from raypipe.models.towers import is_in_tower
from raypipe.models.transformers_internals import must_stay_fp32, name_in_model


def model_tensors(weights: StageWeights, source: ModelSource, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Return one stage's weights as `save_pretrained` would write them, with adapters and trained rows merged in.

    With no `dtype`, each keeps the type in which it is held.
    """
    held = weights.state_dict()
    rows_by_weight = {}
    for name in filter(token_rows.is_token_rows, list(held)):
        layer = token_rows.layer_of(name)
        ids = token_rows.token_ids_of(weights.model.get_submodule(layer))
        rows_by_weight[f"{layer}.weight"] = (ids.cpu(), held.pop(name).detach().cpu())

    buffer_names = weights.buffers().keys()
    tensors = {}
    for name, tensor in lora.merge_adapters(weights.model, held):
        if name in rows_by_weight:
            tensor = tensor.to(torch.float32, copy=True).index_copy_(0, *rows_by_weight[name])
        tensors[name] = tensor if name in buffer_names else _cast(weights.model, name, tensor, dtype)
    if not tensors:
        return {}
    return source.to_export_format(weights.model, tensors)


def tower_tensors(source: HubSource, skeleton: Any, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Return the tensors of the pretrained checkpoint that no stage holds, under their keys there.

    They are the towers', and any that transformers itself leaves out, such as layers for speculative decoding.
    """
    names = dict.fromkeys(map(lora.base_name, skeleton.state_dict(keep_vars=True)), True)

    def is_left_out(key: str) -> bool:
        name = name_in_model(skeleton, key, names)
        return name not in names or is_in_tower(name, source.towers)

    tensors = {}
    for path in find_weight_files(Path(source.location)):
        for key, tensor in read_tensors(path, is_left_out).items():
            name = name_in_model(skeleton, key, names)
            is_parameter = name in names  # the skeleton's state has no buffer of a tower
            tensors[key] = _cast(skeleton, name, tensor, dtype) if is_parameter else tensor
    return tensors


def _cast(model: nn.Module, name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    if must_stay_fp32(model, name, dtype):
        return tensor.float()
    cast = tensor.to(dtype)
    if dtype is torch.float16 and (cast.isinf() & tensor.isfinite()).any():
        raise ConfigError(f"{name} has values that are too large for export_precision=fp16. Use bf16 or fp32.")
    return cast


def find_trained_tokens(skeleton: nn.Module) -> dict[str, list[int]]:
    """Return the tokens whose rows are trained, by layer. peft wants only the first of several tied layers."""
    ids_by_layer = {}
    for name, _ in skeleton.named_parameters():
        if token_rows.is_token_rows(name):
            layer = token_rows.layer_of(name)
            ids_by_layer[layer] = token_rows.token_ids_of(skeleton.get_submodule(layer)).tolist()
    return ids_by_layer


def adapter_tensors(
    weights: StageWeights, source: ModelSource, full_modules: list[str], token_layers: set[str]
) -> dict[str, Tensor]:
    """Return one stage's part of the adapter file.

    That is its adapters, the rows of `token_layers`, the modules that are trained in full, and any other weight that
    came with the adapter from which the run started.
    """
    prefixes = tuple(f"{module}." for module in full_modules)
    inherited = {} if source.adapter is None else source.adapter.whole_weights
    tensors = {}
    for name, tensor in weights.state_dict().items():
        layer, _, attribute = name.rpartition(".")
        if token_rows.is_token_rows(name):
            if layer in token_layers:
                tensors[lora.token_rows_file_key(layer)] = tensor.detach().cpu()
        elif lora.is_adapter(name) or name.startswith(prefixes) or lora.base_name(name) in inherited:
            if hasattr(weights.model.get_submodule(layer), token_rows.ROWS):
                name = f"{layer}.token_adapter.base_layer.{attribute}"
            tensors[lora.adapter_file_key(name)] = tensor.detach().cpu()
    return tensors
