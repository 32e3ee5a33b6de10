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

_ADAPTER = "default"
_SAVED_PREFIX = "base_model.model."


def add_adapters(model: Any, settings: LoraConfig, whole: list[str]) -> None:
    """Add adapters on the meta device, and freeze all else but the modules `whole`."""
    import peft  # slow, and most runs do without

    names = sorted({name.rpartition(".")[2] for name, module in model.named_modules() if is_linear(module)})
    config = peft.LoraConfig(
        r=settings.r,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=settings.targets,
        exclude_modules=rf"({'|'.join(map(re.escape, whole))})(\..*)?" if whole else None,
    )
    modules = [f".{name}" for name, _ in model.named_modules()]
    for target in () if settings.targets == "all-linear" else settings.targets:
        if not any(name.endswith(f".{target}") for name in modules):
            raise ConfigError(
                f"lora.targets: the model has no layer {target}. Its linear layers are: {', '.join(names)}."
            )
    try:
        peft.inject_adapter_in_model(config, model, _ADAPTER, low_cpu_mem_usage=True)
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"lora can't be added to this model: {first_line(error):.200}. "
            f"Set lora.targets to some of: {', '.join(names)}."
        ) from None
    for name, parameter in model.named_parameters():
        if is_adapter(name):
            parameter.data = parameter.data.float()
    for name in whole:
        model.get_submodule(name).requires_grad_(True)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def base_name(name: str) -> str:
    """The name that a weight had before the adapters were added."""
    return re.sub(r"\.base_layer(?=\.)", "", name)


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def initialize(layer: Any) -> None:
    layer.reset_lora_parameters(_ADAPTER, True)


@torch.no_grad()
def merge_adapters(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A stage's `tensors` on the CPU as those of the original model, with each adapter added to its weight."""
    result = {base_name(name): each.detach().cpu() for name, each in tensors.items() if not is_adapter(name)}
    for name, layer in adapted_layers(model).items():
        if any(key.startswith(f"{name}.lora_") for key in tensors):
            key = base_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}")
            result[key] = result[key].float() + layer.get_delta_weight(_ADAPTER).cpu()
    return result


def saved_name(name: str) -> str:
    """A trained weight's key in an adapter file."""
    return _SAVED_PREFIX + re.sub(rf"(\.lora_\w+)\.{_ADAPTER}", r"\1", name)


def write_config(model: Any, folder: Path, base: str, task_type: str | None, whole: list[str]) -> None:
    import peft

    added = model.peft_config[_ADAPTER].to_dict()
    facts = {"base_model_name_or_path": base, "task_type": task_type, "modules_to_save": whole or None}
    peft.LoraConfig(**added | facts | {"inference_mode": True}).save_pretrained(str(folder))
