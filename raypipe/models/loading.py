"""Loading a model with only some of its weights. Every other parameter is a ghost."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from raypipe.errors import ConfigError, first_line
from raypipe.models import internals
from raypipe.models.ghost import Ghost
from raypipe.models.source import ModelSource
from raypipe.seeds import derive_seed

# Kernels from the hub would be code fetched at run time, with numbers of its own.
_OPTIONS = {"dtype": torch.float32, "use_kernels": False}

Aliases = dict[str, list[str]]
"""Each parameter's first name, with all its names."""


def load_skeleton(source: ModelSource, device: torch.device) -> nn.Module:
    """The model with no weights at all, tied as its checkpoint ties it."""
    model, _ = _load(source, None)
    replace_parameters(model, aliases(model), lambda parameter: as_ghost(parameter, device))
    return _with_buffers_on(model, device)


def load_share(source: ModelSource, names: Aliases, device: torch.device, seed: int) -> tuple[nn.Module, list[str]]:
    """The model with the parameters `names` on `device`. Also returns those of them that the checkpoint lacks."""
    model, missing = _load(source, {alias for group in names.values() for alias in group})
    internals.initialize(model, missing, lambda module: derive_seed(seed, "initialize", module))
    by_name = dict(model.named_parameters(remove_duplicate=False))
    # A copy even on the CPU, where the loaded tensor is a mapping of the checkpoint file.
    loaded = {
        name: nn.Parameter(by_name[name].detach().to(device, copy=True), by_name[name].requires_grad) for name in names
    }
    first_name = {alias: name for name, group in names.items() for alias in group}
    for alias, parameter in by_name.items():
        _assign(model, alias, loaded[first_name[alias]] if alias in first_name else as_ghost(parameter, device))
    return _with_buffers_on(model, device), [key for key in missing if key in names]


def aliases(model: nn.Module) -> Aliases:
    groups: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append(name)
    return {group[0]: group for group in groups.values()}


def replace_parameters(model: nn.Module, names: Aliases, change: Callable[[Tensor], Tensor]) -> None:
    """Put `change(parameter)` in the place of each of the parameters `names`, keeping ties."""
    for name, group in names.items():
        replacement = change(model.get_parameter(name))
        for alias in group:
            _assign(model, alias, replacement)


def as_ghost(parameter: Tensor, device: torch.device) -> Tensor:
    return nn.Parameter(Ghost(parameter.shape, parameter.dtype, device), requires_grad=False)


def _load(source: ModelSource, wanted: Collection[str] | None) -> tuple[nn.Module, list[str]]:
    try:
        with torch.random.fork_rng(devices=[]):
            model, missing = internals.load_only(source.model_class, source.location, wanted, **_OPTIONS)
    except MemoryError:
        raise
    except Exception as error:
        raise ConfigError(
            f"The weights of model={source.name} can't be loaded: {first_line(error)}. "
            "Check that they are complete and match config.json."
        ) from error
    return model.train(), missing


def _assign(model: nn.Module, name: str, parameter: Tensor) -> None:
    module, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(module), leaf, parameter)


def _with_buffers_on(model: nn.Module, device: torch.device) -> nn.Module:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device, copy=True))
    return model
