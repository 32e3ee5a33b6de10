"""A user's own `torch.nn.Module`. Its structure travels as a pickle, and each stage reads its weights from a file."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from safetensors import safe_open
from torch import Tensor, nn

from raypipe.errors import ConfigError
from raypipe.io.digests import fingerprint
from raypipe.io.manifest import FileManifest
from raypipe.io.storage import Location, open_input
from raypipe.io.tensor_files import TensorFile, write_tensors
from raypipe.messages import first_line

_WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class ModuleSource:
    name: str
    identity: Any
    structure: bytes
    manifest: FileManifest

    @staticmethod
    def of(module: nn.Module, folder: Path) -> "ModuleSource":
        name, parameters = type(module).__name__, dict(module.named_parameters())
        for key, parameter in parameters.items():
            if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
                raise ConfigError(f"{name}.{key} has no values yet. Load or initialize the model before training it.")
            if parameter.is_floating_point() and parameter.dtype not in (torch.float32, torch.float64):
                raise ConfigError(f"{name}.{key} is {parameter.dtype}. Pass model.float(), and set precision instead.")
        # deepcopy takes whatever its memo holds in the place of an object.
        memo = {id(each): nn.Parameter(each.detach().to("meta"), each.requires_grad) for each in parameters.values()}
        try:
            structure = cloudpickle.dumps(copy.deepcopy(module, memo | {id(b): b.cpu() for b in module.buffers()}))
        except Exception as error:
            raise ConfigError(
                f"{name} can't be sent to the stages: {first_line(error)}. Remove what can't be pickled from it."
            ) from None
        write_tensors(parameters, folder / _WEIGHTS)
        identity = fingerprint(repr(module), [(key, each.shape) for key, each in parameters.items()])
        return ModuleSource(name, identity, structure, FileManifest.of(folder, [_WEIGHTS]))

    def load(self, wanted: Collection[str] | None, seed: int) -> tuple[nn.Module, list[str]]:
        model = cloudpickle.loads(self.structure)
        with safe_open(self.manifest.local_folder / _WEIGHTS, framework="pt") as file:
            loaded = {
                parameter: nn.Parameter(file.get_tensor(name), parameter.requires_grad)
                for name, parameter in model.named_parameters()
                if name in (wanted or ())
            }
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, loaded.get(parameter, parameter))
        return model, []

    def heads(self, model: nn.Module) -> list[str]:
        return []

    def as_saved(self, model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors

    def write_configs(self, skeleton: nn.Module, folder: Path) -> None:
        """The weights are all there is."""


def load_exported(module: nn.Module, folder: Location) -> None:
    """Give `module` the weights in an exported folder, one at a time."""
    tensors = module.state_dict()
    for path in (each for each in folder.iterdir() if each.name.endswith(".safetensors")):
        with open_input(path) as opened:
            for name in (file := TensorFile(opened)).names:
                tensors[name].copy_(file.read(name))
