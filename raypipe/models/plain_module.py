"""A user's own `torch.nn.Module` as a `ModelSource`."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from safetensors import safe_open
from torch import Tensor, nn

from raypipe.errors import ConfigError
from raypipe.io.cache import FileManifest
from raypipe.io.digests import fingerprint
from raypipe.io.storage import Location
from raypipe.io.tensor_files import TensorFile, write_tensors
from raypipe.messages import first_line
from raypipe.ops.weight_formats import WeightFormat

_WEIGHTS_FILE = "weights.safetensors"


@dataclass(frozen=True)
class ModuleSource:
    """A module whose structure travels as a pickle, while each stage reads its own weights from a file."""

    name: str
    """The name of the module's class."""
    identity: Any
    """A fingerprint of the module's `repr` and its parameters' shapes. It is part of what run.json stores."""
    structure: bytes
    """The pickled module, with its parameters on the meta device."""
    manifest: FileManifest
    """The file that holds the weights."""
    towers: tuple[str, ...] = ()
    image_towers: tuple[str, ...] = ()
    trained_tokens: Mapping[str, Sequence[int]] = field(default_factory=dict)
    adapter: None = None
    saved_dtype: None = None

    @staticmethod
    def from_module(module: nn.Module, folder: Path) -> "ModuleSource":
        """Write the weights of `module` to `folder`, and return a source that loads them from there."""
        class_name = type(module).__name__
        parameters = dict(module.named_parameters())
        for name, parameter in parameters.items():
            _check_parameter(f"{class_name}.{name}", parameter)
        structure = _pickle_without_weights(module)
        write_tensors(parameters, folder / _WEIGHTS_FILE)
        shapes = [(name, parameter.shape) for name, parameter in parameters.items()]
        return ModuleSource(
            name=class_name,
            identity=fingerprint(repr(module), shapes),
            structure=structure,
            manifest=FileManifest.from_files(folder, [_WEIGHTS_FILE]),
        )

    def load(self, wanted: Collection[str] | None, seed: int) -> tuple[nn.Module, list[str]]:
        """Return the module with the `wanted` parameters, and an empty list, since no weight can be missing."""
        model = cloudpickle.loads(self.structure)
        loaded = {}
        with safe_open(self.manifest.local_folder / _WEIGHTS_FILE, framework="pt") as file:
            for name, placeholder in model.named_parameters():
                if wanted is not None and name in wanted:
                    loaded[placeholder] = nn.Parameter(file.get_tensor(name), placeholder.requires_grad)
        for module in model.modules():
            for name, placeholder in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, loaded.get(placeholder, placeholder))
        return model, []

    def find_saved_formats(self, model: nn.Module) -> dict[str, WeightFormat]:
        """Return no formats, since a user's module has ordinary weights."""
        return {}

    def find_head_modules(self, model: nn.Module) -> list[str]:
        """Return no modules, since raypipe adds none to a user's module."""
        return []

    def to_export_format(self, model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `tensors` unchanged: the exported files hold the module's `state_dict`."""
        return tensors

    def write_configs(self, skeleton: nn.Module, folder: Path, dtype: torch.dtype) -> None:
        """Write nothing, since the weights are all that is exported."""


def _check_parameter(name: str, parameter: nn.Parameter) -> None:
    if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
        raise ConfigError(f"{name} has no values yet. Load or initialize the model before training it.")
    if parameter.is_floating_point() and parameter.dtype not in (torch.float32, torch.float64):
        raise ConfigError(f"{name} is {parameter.dtype}. Pass model.float(), and set precision instead.")


def _pickle_without_weights(module: nn.Module) -> bytes:
    """Return a pickled copy of `module`, with its parameters on the meta device and its buffers on the CPU."""
    # deepcopy takes whatever its memo holds in the place of an object.
    memo: dict[int, Any] = {}
    for parameter in module.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
    try:
        for buffer in module.buffers():
            memo[id(buffer)] = buffer.cpu()
        return cloudpickle.dumps(copy.deepcopy(module, memo))
    except Exception as error:
        raise ConfigError(
            f"{type(module).__name__} can't be sent to the stages: {first_line(error)}. "
            "Remove what can't be pickled from it."
        ) from None


def load_exported(module: nn.Module, folder: Location) -> None:
    """Copy the weights in an exported folder into `module`, one tensor at a time."""
    state_dict = module.state_dict()
    for path in folder.iterdir():
        if not path.name.endswith(".safetensors"):
            continue
        with path.open("rb") as file:
            tensor_file = TensorFile(file)
            for name in tensor_file.names:
                state_dict[name].copy_(tensor_file.read(name))
