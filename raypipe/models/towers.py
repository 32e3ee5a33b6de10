"""Checkpoints that wrap a language model together with towers: encoders of images or sound, and their projectors.

Text never reaches a tower, and images never reach one for sound. No stage loads a tower that the task does not reach,
and the export copies its tensors from the pretrained checkpoint.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from raypipe.partition.ghost import Ghost


def find_wrapper_class(config: Any) -> Any | None:
    """Return the class of the whole model, if `config` is that of a decoder with towers around it."""
    classes = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    if type(config) not in classes or config.is_encoder_decoder or config.get_text_config() is config:
        return None
    model_class = classes[type(config)]
    return model_class if model_class.can_generate() else None


def find_towers(model: Any, spared: Iterable[Tensor] = ()) -> tuple[str, ...]:
    """Return the names of the largest modules, and of the loose parameters, that lie outside the language model.

    The parameters in `spared` count as a part of the language model.
    """
    language_weights = set(map(id, spared))
    for module in (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()):
        if module is not None:
            language_weights.update(map(id, module.parameters()))
    return tuple(_find_parts_without(model, "", language_weights))


def _find_parts_without(parent: nn.Module, prefix: str, weight_ids: set[int]) -> Iterator[str]:
    for name, parameter in parent.named_parameters(recurse=False):
        if id(parameter) not in weight_ids:
            yield prefix + name
    for name, child in parent.named_children():
        child_ids = set(map(id, child.parameters()))
        if child_ids & weight_ids:
            yield from _find_parts_without(child, f"{prefix}{name}.", weight_ids)
        elif child_ids:
            yield prefix + name


def is_for_sound(tower: str) -> bool:
    """Return whether a tower's name says that it takes sound."""
    return "audio" in tower


def is_in_tower(name: str, towers: Iterable[str]) -> bool:
    """Return whether the module or the tensor with this name is one of `towers`, or lies in one."""
    return any(f"{name}.".startswith(f"{tower}.") for tower in towers)


def set_towers_aside(model: nn.Module, towers: tuple[str, ...], device: torch.device) -> None:
    """Turn the towers' parameters and buffers into ghosts, and take their buffers out of the `state_dict`."""
    if not towers:
        return
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]:
        if not is_in_tower(name, towers):
            continue
        module_name, _, attribute = name.rpartition(".")
        module = model.get_submodule(module_name)
        ghost = Ghost(tensor.shape, tensor.dtype, device)
        if isinstance(tensor, nn.Parameter):
            setattr(module, attribute, nn.Parameter(ghost, requires_grad=False))
        else:
            module.register_buffer(attribute, ghost, persistent=False)
