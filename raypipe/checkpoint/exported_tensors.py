"""The tensors that go into an exported model or adapter, under the keys that transformers and peft expect."""

from collections.abc import Iterator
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
from raypipe.ops.packed_weights import PackedWeight, as_plain

_MERGED_AT_ONCE = 1 << 20  # the elements of a matrix that are in float32 together


class ExportedStage:
    """One stage's weights as `save_pretrained` would write them, with adapters and trained rows merged in.

    Each is computed when it is asked for, and most matrices a few rows at a time. With no `dtype`, each keeps the type
    in which it is held, unless something is merged into it.
    """

    def __init__(self, weights: StageWeights, source: ModelSource, dtype: torch.dtype | None) -> None:
        self._model = weights.model
        self._source = source
        self._dtype = dtype
        self._buffer_names = weights.buffers().keys()
        self._adapted_layers = lora.find_adapted_layers(weights.model)
        self._held: dict[str, Tensor] = {}
        self._trained_rows: dict[str, tuple[Tensor, Tensor]] = {}
        for name, tensor in weights.state_dict().items():
            if token_rows.is_token_rows(name):
                layer = token_rows.layer_of(name)
                ids = token_rows.token_ids_of(weights.model.get_submodule(layer))
                self._trained_rows[f"{layer}.weight"] = (ids.cpu(), tensor.detach().cpu())
            elif not lora.is_adapter(name):
                self._held[lora.base_name(name)] = tensor

        self.layout: dict[str, Tensor] = {}
        """A tensor on the meta device for each key of the exported file."""
        self._names_by_key: dict[str, list[str]] = {}
        self._computed: dict[str, Tensor] = {}
        for names in self._group_names():
            layout = self._find_layout(names)
            self.layout |= layout
            self._names_by_key |= dict.fromkeys(layout, names)

    def compute_parts(self, key: str) -> Iterator[Tensor]:
        """Yield the tensor for a key of `layout`, in consecutive parts."""
        names = self._names_by_key[key]
        if len(names) == 1 and self._is_only_renamed(names[0], key):
            yield from self._merge_in_parts(names[0])
            return
        if key not in self._computed:
            self._computed = {}
            self._computed = self._source.to_export_format(self._model, {name: self._merge(name) for name in names})
        yield self._computed.pop(key)

    def _is_only_renamed(self, name: str, key: str) -> bool:
        tensor = torch.empty(self._held[name].shape, device="meta")
        return self._source.to_export_format(self._model, {name: tensor})[key] is tensor

    def _group_names(self) -> list[list[str]]:
        """Return each tensor's name alone, and last together all those that the checkpoint's layout joins to others."""
        shapes = {key: tensor.shape for key, tensor in self._find_layout(list(self._held)).items()}
        groups = []
        joined = []
        for name in self._held:
            try:
                is_alone = all(shapes.get(key) == tensor.shape for key, tensor in self._find_layout([name]).items())
            except Exception:  # each of transformers' conversions fails in its own way without its other tensors
                is_alone = False
            if is_alone:
                groups.append([name])
            else:
                joined.append(name)
        return [*groups, joined]

    def _find_layout(self, names: list[str]) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            tensors[name] = torch.empty(self._held[name].shape, dtype=self._get_exported_dtype(name), device="meta")
        return self._source.to_export_format(self._model, tensors) if tensors else {}

    def _get_exported_dtype(self, name: str) -> torch.dtype:
        held = self._held[name].dtype
        if name in self._buffer_names:
            return held
        if name in self._adapted_layers or name in self._trained_rows:
            held = torch.float32
        return _choose_dtype(self._model, name, held, self._dtype)

    def _merge_in_parts(self, name: str) -> Iterator[Tensor]:
        held = self._held[name]
        layers = self._adapted_layers.get(name, [])
        is_transposed = isinstance(held, PackedWeight) and held.is_transposed
        needs_whole = name in self._trained_rows or (layers and not lora.has_plain_adapter(held, layers))
        if held.ndim != 2 or is_transposed or needs_whole:
            yield self._merge(name)
            return
        step = max(1, _MERGED_AT_ONCE // held.shape[1])
        for start in range(0, len(held), step):
            end = min(start + step, len(held))
            rows = held.unpack_part(start, end, held.dtype) if isinstance(held, PackedWeight) else held[start:end]
            if layers:
                rows = lora.merge_rows(rows, layers[0], start)
            yield _cast(name, rows.detach().cpu(), self._get_exported_dtype(name))

    def _merge(self, name: str) -> Tensor:
        dtype = self._get_exported_dtype(name)
        tensor = lora.merge_adapters(name, self._held[name], self._adapted_layers.get(name, []))
        if name not in self._trained_rows:
            return _cast(name, tensor, dtype)
        ids, rows = self._trained_rows[name]
        return _cast(name, tensor, dtype).clone().index_copy_(0, ids, _cast(name, rows, dtype))


def tower_tensors(source: HubSource, skeleton: Any, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Return the tensors of the pretrained checkpoint that no stage holds, under their keys there.

    They are the towers', and any that transformers itself leaves out, such as layers for speculative decoding.
    """
    if source.quantization is not None:
        return _dequantize_towers(source, dtype) if source.towers else {}
    names = dict.fromkeys(map(lora.base_name, skeleton.state_dict(keep_vars=True)), True)

    def is_left_out(key: str) -> bool:
        name = name_in_model(skeleton, key, names)
        return name not in names or is_in_tower(name, source.towers)

    tensors = {}
    for path in find_weight_files(Path(source.location)):
        for key, tensor in read_tensors(path, is_left_out).items():
            name = name_in_model(skeleton, key, names)
            if name in names:  # the skeleton's state has no buffer of a tower
                tensor = _cast(name, tensor, _choose_dtype(skeleton, name, tensor.dtype, dtype))
            tensors[key] = tensor
    return tensors


def _dequantize_towers(source: HubSource, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Return the towers of a quantized checkpoint as ordinary tensors."""
    names = [name for name in source.build_on_meta().state_dict() if is_in_tower(name, source.towers)]
    model, _ = source.load(names, seed=0)
    loaded = model.state_dict(keep_vars=True)
    tensors = {}
    for name in names:
        tensor = loaded[name]
        if isinstance(tensor, nn.Parameter):
            tensor_dtype = _choose_dtype(model, name, tensor.dtype, dtype)
            tensor = _cast(name, as_plain(tensor.detach(), tensor.dtype), tensor_dtype)
        tensors[name] = tensor
    return source.to_export_format(model, tensors)


def _choose_dtype(model: nn.Module, name: str, held: torch.dtype, dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype in which to export a parameter that has the dtype `held`, in a model of `dtype`."""
    if dtype is None or not held.is_floating_point:
        return held
    return torch.float32 if must_stay_fp32(model, name, dtype) else dtype


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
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
            tensors[lora.adapter_file_key(name)] = as_plain(tensor.detach(), tensor.dtype).cpu()
    return tensors
