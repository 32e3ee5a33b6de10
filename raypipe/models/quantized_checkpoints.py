"""Checkpoints that are quantized already.

The weights that bitsandbytes quantized are read as they are, into `PackedWeight`s. transformers dequantizes those in
FP8 and MXFP4 as it reads them. All other formats are refused.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.models.checkpoint_files import find_weight_files, read_tensors
from raypipe.models.transformers_internals import name_in_model
from raypipe.ops.packed_weights import PackedWeight
from raypipe.ops.weight_formats import (
    QUANTIZED_FORMATS,
    EightBit,
    EightBitValues,
    FourBit,
    PackedValues,
    WeightFormat,
    read_four_bit,
)

_DEQUANTIZED_METHODS = ("fp8", "mxfp8", "mxfp4")
_USE_INSTEAD = "Name the model that it was made from, with lora=true frozen_precision=nf4"
# One of these tensors is saved beside each weight that bitsandbytes has quantized.
_MARKER = re.compile(r"\.(weight\.quant_state\.bitsandbytes__\w+|SCB)$")


@dataclass(frozen=True)
class SavedQuantization:
    """How a checkpoint is quantized."""

    settings: Mapping[str, Any]
    """The `quantization_config` in its config.json."""
    form: WeightFormat | None
    """The format of bitsandbytes, or None if transformers dequantizes the weights."""

    def check_settings(self, config: Config, trains: bool) -> None:
        """Refuse to train the weights that bitsandbytes has quantized, or to quantize them again in another way."""
        if self.form is None:
            return
        saved = self.form.code_name if isinstance(self.form, FourBit) else "int8"
        if trains and config.lora is None and not config.freeze:
            raise ConfigError(
                f"model={config.model} is quantized to {saved}, so its weights can't be trained. Set lora=true, or "
                "name the unquantized model."
            )
        if config.frozen_precision in QUANTIZED_FORMATS and config.frozen_precision != saved:
            raise ConfigError(
                f"model={config.model} is quantized to {saved} already, and frozen_precision={config.frozen_precision} "
                "would round it twice. Leave frozen_precision out, or name the unquantized model."
            )


def take_saved_quantization(name: str, config: Any) -> SavedQuantization | None:
    """Take `quantization_config` out of the config of the model `name`, and return what it says."""
    settings = None
    for section in (config.get_text_config(), config):
        settings = vars(section).pop("quantization_config", None) or settings
    if not settings:
        return None

    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method in _DEQUANTIZED_METHODS:
        return SavedQuantization(settings, None)
    if isinstance(settings, dict) and method in ("bitsandbytes", None):
        if settings.get("load_in_8bit"):
            return SavedQuantization(settings, EightBit())
        if settings.get("load_in_4bit"):
            code_name = settings.get("bnb_4bit_quant_type", "fp4")
            return SavedQuantization(settings, FourBit(code_name, bool(settings.get("bnb_4bit_use_double_quant"))))
    raise ConfigError(
        f"model={name} is quantized with {method or 'an unknown method'}, and raypipe reads only bitsandbytes, FP8 and "
        f"MXFP4. {_USE_INSTEAD}, or a copy of it that bitsandbytes has quantized."
    )


def find_quantized_keys(model: nn.Module, folder: Path, model_name: str) -> dict[str, str]:
    """Return the key of each weight that bitsandbytes has quantized in `folder`, by its name in a loaded `model`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    keys = {}
    for path in find_weight_files(folder):
        for marker in read_tensors(path, lambda key: bool(_MARKER.search(key))):
            key = f"{_MARKER.sub('', marker)}.weight"
            name = name_in_model(model, key, parameters)
            if name not in parameters:  # such as the head for another task
                continue
            if not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Linear | Conv1D):
                raise ConfigError(
                    f"model={model_name} holds {key} quantized, but transformers now joins that with other tensors, "
                    f"into {name}. {_USE_INSTEAD}."
                )
            keys[name] = key
    return keys


def put_quantized_weights(model: nn.Module, folder: Path, keys: Mapping[str, str]) -> None:
    """Read the weights that `keys` has, by their names in `model`, and put them there without unpacking them."""
    tensors_by_layer = _read_layers(folder, {key.removesuffix(".weight") for key in keys.values()})
    for name, key in keys.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        shape = model.get_parameter(name).shape
        is_transposed = isinstance(layer, Conv1D)  # bitsandbytes holds it as it does a linear layer
        rows, columns = reversed(shape) if is_transposed else shape
        packed = _read_values(key, tensors_by_layer[key.removesuffix(".weight")], rows, columns)
        layer.weight = nn.Parameter(PackedWeight(packed, shape, torch.float32, torch.device("cpu"), is_transposed))


def _read_layers(folder: Path, layers: Collection[str]) -> dict[str, dict[str, Tensor]]:
    """Return the tensors of each of `layers`, by the rest of their keys."""

    def split_key(key: str) -> tuple[str, str]:
        match = re.fullmatch(r"(.*)\.(weight(\.[\w.]+|_format)?|SCB)", key)
        return (match[1], match[2]) if match else ("", key)

    tensors_by_layer: dict[str, dict[str, Tensor]] = {layer: {} for layer in layers}
    for path in find_weight_files(folder):
        for key, tensor in read_tensors(path, lambda key: split_key(key)[0] in layers).items():
            layer, rest = split_key(key)
            tensors_by_layer[layer][rest] = tensor
    return tensors_by_layer


def _read_values(key: str, tensors: dict[str, Tensor], rows: int, columns: int) -> PackedValues:
    codes = tensors.pop("weight")
    if "SCB" not in tensors:
        if not 0 <= codes.nbytes - rows * columns // 2 <= codes.itemsize:
            raise ValueError(f"{key} does not hold {rows} x {columns} weights")
        return read_four_bit(codes, tensors)
    if codes.shape != (rows, columns) or int(tensors.get("weight_format", 0)) != 0:
        raise ValueError(f"{key} does not hold {rows} x {columns} weights, row by row")
    return EightBitValues(codes, tensors["SCB"].float())
