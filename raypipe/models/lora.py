"""LoRA adapters, through peft. They go into the model's own modules, so its units keep their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raypipe.config import LoraConfig
from raypipe.errors import ConfigError
from raypipe.imports import import_peft
from raypipe.messages import first_line
from raypipe.models.towers import is_in_tower
from raypipe.ops.layers import is_linear
from raypipe.ops.packed_weights import PackedWeight

TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
"""In an adapter's file, this follows the name of a layer whose tokens' rows are trained."""

_ADAPTER_NAME = "default"
_ADAPTER_FILE_PREFIX = "base_model.model."
_FUSED_EXPERTS = "gate_up_proj"
_FUSED_PAIRS = (("gate_proj", "up_proj"), ("w1", "w3"))
"""The checkpoints' names for the two projections that transformers holds as one `_FUSED_EXPERTS` tensor."""


def add_adapters(
    model: Any,
    settings: LoraConfig,
    modules_to_save: Sequence[str],
    towers: Sequence[str],
    saved_settings: Mapping[str, Any] | None = None,
) -> None:
    """Add adapters on the meta device, and freeze everything else but `modules_to_save`.

    Those modules and the `towers` get no adapters. `saved_settings` are those of an adapter that is trained on.
    """
    peft = import_peft()
    excluded = [*modules_to_save, *towers]
    if settings.targets == "all-linear":
        excluded += _find_linear_routers(model)
    peft_config = _build_peft_config(settings, excluded, saved_settings)
    linear_names = set()
    for name, module in model.named_modules():
        if is_linear(module) and not is_in_tower(name, towers):
            linear_names.add(name.rpartition(".")[2])
    possible_targets = ", ".join(sorted(linear_names))

    try:
        peft.inject_adapter_in_model(peft_config, model, _ADAPTER_NAME, low_cpu_mem_usage=True)
    except (ValueError, TypeError) as error:
        if saved_settings is None:
            _check_targets_exist(model, settings, towers, possible_targets)
        raise ConfigError(
            f"lora can't be added to this model: {first_line(error):.200}. "
            f"Set lora.targets to some of: {possible_targets}."
        ) from None
    if saved_settings is None:
        _check_targets_exist(model, settings, towers, possible_targets)

    for name, parameter in model.named_parameters():
        if is_adapter(name):
            parameter.data = parameter.data.float()
    for name in modules_to_save:
        model.get_submodule(name).requires_grad_(True)


def _find_linear_routers(model: nn.Module) -> list[str]:
    """Return the routers of experts that inherit from `nn.Linear`. They return a tuple, which peft can't add to."""
    routers = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not is_linear(module) and type(module).__name__.endswith("Router"):
            routers.append(name)
    return routers


def _build_peft_config(settings: LoraConfig, excluded: list[str], saved_settings: Mapping[str, Any] | None) -> Any:
    peft = import_peft()
    patterns = []
    if excluded:
        patterns.append(rf"({'|'.join(map(re.escape, excluded))})(\..*)?")
    if saved_settings is None:
        return peft.LoraConfig(
            r=settings.r,
            lora_alpha=settings.alpha,
            lora_dropout=settings.dropout,
            target_modules=settings.targets,
            exclude_modules="|".join(patterns) or None,
            use_rslora=settings.rslora,
            use_dora=settings.dora,
        )

    saved_excluded = saved_settings.get("exclude_modules") or []
    if isinstance(saved_excluded, str):
        patterns = [saved_excluded, *(pattern for pattern in patterns if pattern not in saved_excluded)]
    else:
        patterns += [rf"(.*\.)?{re.escape(name)}" for name in saved_excluded]
    changes = {
        "exclude_modules": "|".join(patterns) or None,
        "lora_dropout": settings.dropout,
        "inference_mode": False,
        "init_lora_weights": True,
        # raypipe trains these without the wrappers of peft.
        "modules_to_save": None,
        "trainable_token_indices": None,
        "ensure_weight_tying": False,
    }
    return peft.LoraConfig.from_peft_type(**(dict(saved_settings) | changes))


def _check_targets_exist(model: Any, settings: LoraConfig, towers: Sequence[str], possible_targets: str) -> None:
    """Refuse a target that names no layer. peft is content as long as any other does."""
    if settings.targets == "all-linear":
        return
    names = [name for name, _ in model.named_modules()]
    for name, layer in model.named_modules():
        attribute = getattr(layer, "parameter_name", None)  # peft adapts the experts' tensors under their old names
        if attribute == _FUSED_EXPERTS:
            names += [f"{name}.{half}" for pair in _FUSED_PAIRS for half in pair]
        elif attribute is not None:
            names += [f"{name}.{attribute}", f"{name}.w2"]
    for target in settings.targets:
        matches = [name for name in names if f".{name}".endswith(f".{target}")]
        if all(is_in_tower(name, towers) for name in matches):
            hint = " Its towers get adapters only with task=image_text_to_text and train_towers." if matches else ""
            raise ConfigError(
                f"lora.targets: the model has no layer {target}. Its linear layers are: {possible_targets}.{hint}"
            )


def find_fused_partners(targets: Sequence[str], build_model: Callable[[], nn.Module]) -> dict[str, str]:
    """Return, for each of `targets` that peft adapts only together with another that is no target, that other.

    This happens where a mixture of experts holds both in one tensor. `build_model` makes the model without weights.
    """
    peft = import_peft()
    partners = {}
    for pair in _FUSED_PAIRS:
        for half, other_half in (pair, pair[::-1]):
            if half not in targets or other_half in targets:
                continue
            try:
                peft_config = peft.LoraConfig(target_modules=[half])
                peft.inject_adapter_in_model(peft_config, build_model(), low_cpu_mem_usage=True)
            except ValueError as error:
                if _FUSED_EXPERTS in str(error):
                    partners[half] = other_half
    return partners


def initialize_adapter(layer: Any) -> None:
    """Draw the adapter of one layer as peft does by default. With DoRA, the magnitudes are those of its weight."""
    layer.reset_lora_parameters(_ADAPTER_NAME, True)
    magnitude = _find_magnitude(layer)
    if magnitude is not None:
        norms = _output_norms(layer, layer.get_base_layer().weight.detach().float())
        magnitude.detach().copy_(norms.view_as(magnitude))


def _find_magnitude(layer: Any) -> Tensor | None:
    """Return the DoRA parameter of an adapted layer, which has the length of each output's weights, or None."""
    if not layer.use_dora.get(_ADAPTER_NAME):
        return None
    magnitude: Tensor = layer.lora_magnitude_vector[_ADAPTER_NAME].weight
    return magnitude


def _output_norms(layer: Any, weight: Tensor) -> Tensor:
    """Return the length of each output's weights, in a shape that broadcasts over `weight`."""
    is_transposed = isinstance(layer.get_base_layer(), nn.Embedding) or getattr(layer, "fan_in_fan_out", False)
    input_dims = [0] if is_transposed else list(range(1, weight.ndim))
    norms: Tensor = torch.linalg.vector_norm(weight, dim=input_dims, keepdim=True)
    return norms


def skip_input_casts(model: nn.Module) -> None:
    """Keep peft from casting the input of a plain linear adapter to float32. Its layers cast for themselves."""
    layer: Any
    for layer in model.modules():
        if getattr(layer, "lora_A", None) and not layer.use_dora.get(_ADAPTER_NAME):
            layer.cast_input_dtype_enabled = not all(map(is_linear, layer.lora_A.values()))


class AdapterParts(NamedTuple):
    """The modules of an adapted layer, which computes `base(x) + scale * up(down(dropout(x)))`."""

    base: Any
    dropout: nn.Module
    down: Any
    up: Any
    scale: float


def find_plain_linear_adapters(model: nn.Module) -> list[Any]:
    """Return the adapted linear layers that `AdapterParts` describes in full: those without DoRA or a bias."""
    layers: list[Any] = [layer for layer in model.modules() if _ADAPTER_NAME in getattr(layer, "lora_A", ())]
    if not layers:
        return []
    linear_class = import_peft().tuners.lora.Linear
    layers = [layer for layer in layers if type(layer) is linear_class and not layer.lora_variant]
    return [layer for layer in layers if not layer.lora_bias[_ADAPTER_NAME]]


def get_parts(layer: Any) -> AdapterParts:
    """Return the modules of one of those layers."""
    dropout, down, up = (modules[_ADAPTER_NAME] for modules in (layer.lora_dropout, layer.lora_A, layer.lora_B))
    return AdapterParts(layer.base_layer, dropout, down, up, layer.scaling[_ADAPTER_NAME])


def get_expert_factors(layer: Any) -> tuple[Tensor, Tensor, float]:
    """Return the `(left, right, scale)` with which an adapter adds `scale * left @ right` to each expert's matrix."""
    factors: tuple[Tensor, Tensor, float] = layer.get_delta_factors(_ADAPTER_NAME)
    return factors


def is_adapter(name: str) -> bool:
    """Return whether the parameter with this name belongs to an adapter."""
    return ".lora_" in name


def base_name(name: str) -> str:
    """Return the name that a weight had before the adapters were added."""
    return re.sub(r"\.base_layer(?=\.)", "", name)


def adapter_file_key(name: str) -> str:
    """Return the key under which peft's adapter file holds a trained weight."""
    key = re.sub(rf"(\.lora_\w+)\.{_ADAPTER_NAME}", r"\1", name)
    return _ADAPTER_FILE_PREFIX + key.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def token_rows_file_key(layer: str) -> str:
    """Return the key under which peft's adapter file holds the trained rows of a layer."""
    return _ADAPTER_FILE_PREFIX + layer + TOKEN_ROWS_SUFFIX


def name_in_base_model(key: str) -> str:
    """Return a key of peft's adapter file without its prefix, and without the wrappers that peft adds."""
    return base_name(key.removeprefix(_ADAPTER_FILE_PREFIX).replace(".token_adapter.", "."))


def find_adapted_layers(model: nn.Module) -> dict[str, list[Any]]:
    """Return the layers whose adapters change each weight or bias, by the name that it had before they were added."""
    layers_by_weight = defaultdict(list)
    layer: Any
    for layer_name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            attribute = getattr(layer, "parameter_name", "weight")
            layers_by_weight[base_name(f"{layer_name}.{attribute}")].append(layer)
            if layer.lora_bias.get(_ADAPTER_NAME):
                layers_by_weight[base_name(f"{layer_name}.bias")].append(layer)
    return dict(layers_by_weight)


@torch.no_grad()
def merge_adapters(name: str, tensor: Tensor, layers: Sequence[Any]) -> Tensor:
    """Return a stage's tensor on the CPU and unpacked, with the adapters of `layers` merged into it."""
    merged = tensor.unpack(tensor.dtype, "cpu") if isinstance(tensor, PackedWeight) else tensor.detach().cpu()
    for layer in layers:
        merged = _merge_bias(layer, merged) if name.endswith(".bias") else _merge_weight(layer, merged)
    return merged


def has_plain_adapter(weight: Tensor, layers: Sequence[Any]) -> bool:
    """Return whether `layers` are just one adapter of an `nn.Linear` with this weight, and without DoRA."""
    if len(layers) != 1 or weight.ndim != 2 or hasattr(layers[0], "parameter_name"):
        return False
    return isinstance(layers[0].get_base_layer(), nn.Linear) and _find_magnitude(layers[0]) is None


@torch.no_grad()
def merge_rows(rows: Tensor, layer: Any, start: int) -> Tensor:
    """Return `rows` of a weight that `has_plain_adapter`, which begin at `start`, with that merged in, in float32."""
    left = layer.lora_B[_ADAPTER_NAME].weight[start : start + len(rows)].float()
    right = layer.lora_A[_ADAPTER_NAME].weight.float()
    merged: Tensor = (left @ right).mul_(layer.scaling[_ADAPTER_NAME]).add_(rows)
    return merged


def _merge_weight(layer: Any, weight: Tensor) -> Tensor:
    merged: Tensor = layer.get_delta_weight(_ADAPTER_NAME).cpu().float().add_(weight)
    magnitude = _find_magnitude(layer)
    if magnitude is None:
        return merged
    norms = _output_norms(layer, merged)
    return merged.mul_(magnitude.cpu().view_as(norms) / norms)


def _merge_bias(layer: Any, bias: Tensor) -> Tensor:
    return bias.add(layer.lora_B[_ADAPTER_NAME].bias.cpu(), alpha=layer.scaling[_ADAPTER_NAME])


def write_adapter_config(
    model: Any,
    folder: Path,
    base_model: str,
    task_type: str | None,
    modules_to_save: list[str],
    trained_tokens: dict[str, list[int]],
) -> None:
    """Write the adapter_config.json with which peft loads the adapters of `model` onto `base_model`."""
    peft = import_peft()
    fields = model.peft_config[_ADAPTER_NAME].to_dict()
    fields.update(
        base_model_name_or_path=base_model,
        task_type=task_type,
        modules_to_save=modules_to_save or None,
        trainable_token_indices=trained_tokens or None,
        inference_mode=True,
    )
    peft.LoraConfig(**fields).save_pretrained(str(folder))
