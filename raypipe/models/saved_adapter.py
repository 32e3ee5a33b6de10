"""A peft LoRA adapter that `model` names, and that a run trains on.

Its file holds up to three kinds of tensors: the LoRA matrices, whole weights such as a classifier's head, and the
trained rows of some tokens.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.errors import ConfigError
from raypipe.imports import import_peft
from raypipe.io.cache import FileManifest
from raypipe.messages import first_line
from raypipe.models import lora
from raypipe.models.checkpoint_files import find_file, find_weight_files, read_tensors
from raypipe.models.towers import is_in_tower
from raypipe.models.vocabulary import VocabularyGrowth
from raypipe.ops.packed_weights import PackedWeight

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
LABELS_FILE = "labels.json"
_OLD_WEIGHTS_FILE = "adapter_model.bin"

_MERGE_FIRST = "Merge it into its base with peft's merge_and_unload, and name the merged model"
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of peft's `init_lora_weights` that leave the base model's weights as they are."""
_VARIANT_KEYS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)


@dataclass(frozen=True)
class SavedAdapter:
    """An adapter's settings and files. It holds no weights, so the driver can send it to every stage."""

    name: str
    """The hub id, or the absolute path of the folder."""
    settings: Mapping[str, Any]
    """What adapter_config.json holds."""
    manifest: FileManifest
    """The file of its weights."""
    shapes: Mapping[str, tuple[int, ...]]
    """The shape of each tensor in that file."""

    @property
    def base_model(self) -> str:
        """The hub id, the folder or the URI of the model that it adapts."""
        return str(self.settings["base_model_name_or_path"])

    @property
    def whole_weights(self) -> dict[str, str]:
        """The key of each weight that the file holds in full, by the weight's name in the base model."""
        keys = {}
        for key in self.shapes:
            if not lora.is_adapter(key) and not key.endswith(lora.TOKEN_ROWS_SUFFIX):
                keys[lora.name_in_base_model(key)] = key
        return keys

    @property
    def trained_tokens(self) -> dict[str, list[int]]:
        """The tokens whose rows the file holds, in its order, by the name of their layer."""
        indices = self.settings.get("trainable_token_indices") or {}
        ids_by_layer = {}
        for key in self.shapes:
            if not key.endswith(lora.TOKEN_ROWS_SUFFIX):
                continue
            layer = lora.name_in_base_model(key.removesuffix(lora.TOKEN_ROWS_SUFFIX))
            if isinstance(indices, list):
                ids_by_layer[layer] = indices
                continue
            for suffix, ids in indices.items():
                if layer.endswith(suffix):
                    ids_by_layer[layer] = ids
        return ids_by_layer

    @property
    def trained_modules(self) -> list[str]:
        """Its `modules_to_save`, without those that the model lacks: peft lists several names for a classifier."""
        modules = []
        for module in self.settings.get("modules_to_save") or ():
            if any(f".{module}." in f".{name}" for name in self.whole_weights):
                modules.append(module)
        return modules

    def read_json(self, file_name: str) -> Any | None:
        """Return what a JSON file beside the adapter holds, or None if there is no such file."""
        return _read_json(self.name, file_name)

    def check_towers(self, towers: tuple[str, ...]) -> None:
        """Refuse an adapter that changes one of `towers`. One whose second matrix is still zero changes nothing."""
        for key, tensor in self._read_tensors().items():
            is_change = not lora.is_adapter(key) or (".lora_B" in key and bool(tensor.any()))
            if is_change and is_in_tower(lora.name_in_base_model(key), towers):
                raise ConfigError(
                    f"model={self.name} also adapts {lora.name_in_base_model(key).partition('.lora_')[0]}, which text "
                    f"does not reach, so raypipe does not load it. {_MERGE_FIRST}."
                )

    @torch.no_grad()
    def load_base_weights(self, model: nn.Module, growth: VocabularyGrowth | None) -> None:
        """Put the whole weights and the tokens' rows into a model that has no adapters yet, where it holds data."""
        tensors = self._read_tensors()
        targets = model.state_dict(keep_vars=True)
        for name, key in self.whole_weights.items():
            if name not in targets:
                raise self._misfit_error(f"the model has no {name}")
            target = targets[name]
            saved = tensors[key]
            if growth is not None and name in growth.token_axes:
                axis = growth.token_axes[name]
                saved = growth.grow(saved, axis, target.shape[axis])
            if saved.shape != target.shape:
                raise self._misfit_error(f"its {name} has the shape {list(saved.shape)}, not {list(target.shape)}")
            if isinstance(target, PackedWeight):
                model.get_submodule(name.removesuffix(".weight")).weight = nn.Parameter(saved.float())
            elif not target.is_meta:
                target.data = saved.to(torch.promote_types(target.dtype, saved.dtype))

        for layer, ids in self.trained_tokens.items():
            rows = tensors[lora.token_rows_file_key(layer)].float()
            weight = targets.get(f"{layer}.weight")
            if weight is None or rows.shape != (len(ids), weight.shape[1]):
                raise self._misfit_error(f"the model has no {layer} for its tokens")
            if not weight.is_meta:
                weight.data = weight.data.to(torch.float32, copy=True).index_copy_(0, torch.tensor(ids), rows)

    def load_lora_weights(self, model: nn.Module, towers: tuple[str, ...]) -> None:
        """Copy the LoRA matrices into those of `model`. A ghost takes nothing, so a skeleton only checks the fit."""
        tensors = {}
        for key, tensor in self._read_tensors().items():
            if lora.is_adapter(key) and not is_in_tower(lora.name_in_base_model(key), towers):
                tensors[key] = tensor
        try:
            result = import_peft().set_peft_model_state_dict(model, tensors)
        except RuntimeError as error:
            raise self._misfit_error(str(error).strip().splitlines()[-1].strip().rstrip(".")) from None
        missing = [name for name in result.missing_keys if lora.is_adapter(name)]
        if result.unexpected_keys:
            raise self._misfit_error(f"the model has no place for its {result.unexpected_keys[0]}")
        if missing:
            raise self._misfit_error(f"its file lacks {missing[0]}")

    def _read_tensors(self) -> dict[str, Tensor]:
        ((file_name, _),) = self.manifest.digests
        return read_tensors(self.manifest.local_folder / file_name)

    def _misfit_error(self, reason: str) -> ConfigError:
        return ConfigError(
            f"model={self.name} is an adapter that does not fit its base {self.base_model}: {reason}. Check that the "
            f"task and the classes are those that it was trained for, and base_model_name_or_path in its {CONFIG_FILE}."
        )


def find_adapter(name: str) -> SavedAdapter | None:
    """Return the adapter in a folder or under a hub id, or None if that is no adapter. Refuse one that is not LoRA."""
    if os.path.isdir(name) and Path(name, "config.json").is_file() and _has_model_weights(Path(name)):
        return None
    settings = _read_json(name, CONFIG_FILE)
    if settings is None:
        return None
    _check_is_plain_lora(name, settings)
    if not settings.get("base_model_name_or_path"):
        raise ConfigError(
            f"model={name} is an adapter that names no base. Set base_model_name_or_path in {CONFIG_FILE}."
        )

    path = find_file(name, WEIGHTS_FILE) or find_file(name, _OLD_WEIGHTS_FILE)
    if path is None:
        raise ConfigError(f"model={name} is an adapter without its weights. Put {WEIGHTS_FILE} beside {CONFIG_FILE}.")
    try:
        shapes = {key: tuple(tensor.shape) for key, tensor in read_tensors(path).items()}
    except Exception as error:
        raise ConfigError(f"{path} can't be read: {first_line(error)}. Check that it is complete.") from None
    return SavedAdapter(name, settings, FileManifest.from_files(path.parent, [path.name]), shapes)


def _has_model_weights(folder: Path) -> bool:
    return any(path.name != WEIGHTS_FILE for path in find_weight_files(folder))


def _read_json(name: str, file_name: str) -> Any | None:
    path = find_file(name, file_name)
    if path is None:
        return None
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is damaged: {first_line(error)}. Restore it.") from None


def _check_is_plain_lora(name: str, settings: Any) -> None:
    kind = settings.get("peft_type") if isinstance(settings, dict) else None
    if kind != "LORA":
        raise ConfigError(
            f"model={name} is a peft adapter of the type {kind}, and raypipe trains only LoRA adapters. Name its base "
            "model, or merge the two with peft if that type can be merged."
        )
    initialization = settings.get("init_lora_weights", True)
    if initialization not in _PLAIN_INITIALIZATIONS:
        raise ConfigError(
            f"model={name} is an adapter with init_lora_weights={initialization}, which changes the weights of its "
            f"base. {_MERGE_FIRST}."
        )
    for key in _VARIANT_KEYS:
        if settings.get(key):
            raise ConfigError(
                f"model={name} is an adapter with {key}, a variant of LoRA that raypipe does not train. Name a plain "
                "LoRA, rsLoRA or DoRA adapter, or its base model."
            )
