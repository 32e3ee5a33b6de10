"""LoRA adapters, through peft. They go into the model's own modules, so its units keep their names."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.config import LoraConfig
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.ops.layers import is_linear

_ADAPTER_NAME = "default"
_ADAPTER_FILE_PREFIX = "base_model.model."


def add_adapters(model: Any, settings: LoraConfig, modules_to_save: list[str]) -> None:
    """Add adapters on the meta device, and freeze everything else but `modules_to_save`, which get no adapters."""
    import peft  # slow to import, and most runs do without it

    excluded_pattern = None
    if modules_to_save:
        alternatives = "|".join(map(re.escape, modules_to_save))
        excluded_pattern = rf"({alternatives})(\..*)?"
    peft_config = peft.LoraConfig(
        r=settings.r,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=settings.targets,
        exclude_modules=excluded_pattern,
    )

    linear_names = {name.rpartition(".")[2] for name, module in model.named_modules() if is_linear(module)}
    possible_targets = ", ".join(sorted(linear_names))
    if settings.targets != "all-linear":
        for target in settings.targets:
            if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
                raise ConfigError(
                    f"lora.targets: the model has no layer {target}. Its linear layers are: {possible_targets}."
                )
    try:
        peft.inject_adapter_in_model(peft_config, model, _ADAPTER_NAME, low_cpu_mem_usage=True)
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"lora can't be added to this model: {first_line(error):.200}. "
            f"Set lora.targets to some of: {possible_targets}."
        ) from None

    for name, parameter in model.named_parameters():
        if is_adapter(name):
            parameter.data = parameter.data.float()
    for name in modules_to_save:
        model.get_submodule(name).requires_grad_(True)


def initialize_adapter(layer: Any) -> None:
    """Draw the adapter of one layer as peft does by default."""
    layer.reset_lora_parameters(_ADAPTER_NAME, True)


def is_adapter(name: str) -> bool:
    """Return whether the parameter with this name belongs to an adapter."""
    return ".lora_" in name


def base_name(name: str) -> str:
    """Return the name that a weight had before the adapters were added."""
    return re.sub(r"\.base_layer(?=\.)", "", name)


def adapter_file_key(name: str) -> str:
    """Return the key under which peft's adapter file holds a trained weight."""
    return _ADAPTER_FILE_PREFIX + re.sub(rf"(\.lora_\w+)\.{_ADAPTER_NAME}", r"\1", name)


@torch.no_grad()
def merge_adapters(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a stage's `tensors` on the CPU, under their original names, with each adapter added to its weight."""
    merged = {}
    for name, tensor in tensors.items():
        if not is_adapter(name):
            merged[base_name(name)] = tensor.detach().cpu()

    layer: Any
    for layer_name, layer in model.named_modules():
        if hasattr(layer, "lora_A") and any(name.startswith(f"{layer_name}.lora_") for name in tensors):
            attribute = getattr(layer, "parameter_name", "weight")
            weight_name = base_name(f"{layer_name}.{attribute}")
            merged[weight_name] = merged[weight_name].float() + layer.get_delta_weight(_ADAPTER_NAME).cpu()
    return merged


def write_adapter_config(
    model: Any, folder: Path, base_model: str, task_type: str | None, modules_to_save: list[str]
) -> None:
    """Write the adapter_config.json with which peft loads the adapters of `model` onto `base_model`."""
    import peft

    fields = model.peft_config[_ADAPTER_NAME].to_dict()
    fields.update(
        base_model_name_or_path=base_model,
        task_type=task_type,
        modules_to_save=modules_to_save or None,
        inference_mode=True,
    )
    peft.LoraConfig(**fields).save_pretrained(str(folder))
