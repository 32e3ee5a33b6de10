"""Which of a model's weights are trained."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.models import lora
from raypipe.models.towers import is_in_tower
from raypipe.partition.graph import WeightSpec

_MAX_MODULES_LISTED = 10


def select_trainable(
    model: nn.Module,
    config: Config,
    heads: list[str],
    towers: Sequence[str],
    adapter_settings: Mapping[str, Any] | None,
) -> None:
    """Apply the `lora` and `freeze` settings to `model`.

    `heads` names the task's own modules. They may be newly drawn, so they are trained in full even with LoRA.
    `adapter_settings` are those of a saved adapter that is trained on.
    """
    if config.lora is not None:
        lora.add_adapters(model, config.lora, modules_to_save(model, config, heads, towers), towers, adapter_settings)

    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in config.freeze:
        names = [name for name in parameters if _is_within(lora.base_name(name), pattern)]
        if not names:
            raise _unknown_module_error("freeze", pattern, _find_modules_with_parameters(model))
        for name in names:
            parameters[name].requires_grad_(False)


def modules_to_save(model: nn.Module, config: Config, heads: list[str], towers: Sequence[str]) -> list[str]:
    """Return the names of the modules that are trained in full beside the adapters: `heads` and `lora.train`."""
    assert config.lora is not None
    candidates = [name for name in _find_modules_with_parameters(model) if not is_in_tower(name, towers)]
    selected = set(heads)
    for pattern in config.lora.train:
        matches = [name for name in candidates if fnmatchcase(name, pattern) or name.endswith(f".{pattern}")]
        if not matches:
            raise _unknown_module_error("lora.train", pattern, candidates)
        selected.update(matches)

    # An adapter file must hold every use of a tied weight, since peft loads these modules as separate copies.
    trained_ids: set[int] = set()
    for name in selected:
        trained_ids.update(map(id, model.get_submodule(name).parameters()))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) in trained_ids:
            selected.add(name.rpartition(".")[0])

    prefixes = tuple(f"{name}." for name in selected)
    outermost = [name for name in selected if not name.startswith(prefixes)]
    return sorted(outermost)


def check_trainable(weights: dict[str, WeightSpec], config: Config) -> None:
    """Refuse a run with nothing to train, a `frozen_precision` with nothing frozen, or a merge into a tied weight."""
    if not any(weight.trained for weight in weights.values()):
        raise ConfigError("Every weight is frozen, so there is nothing to train. Take some modules out of freeze.")
    # This waits until the model is open, because an adapter as `model` implies `lora`.
    if config.frozen_precision != "fp32" and config.lora is None and not config.freeze:
        raise ConfigError(
            "frozen_precision is set, but no weight is frozen. Add lora=true to train adapters, or name layers in "
            "freeze. To train all weights in less memory, set weight_precision=bf16 instead."
        )
    if config.lora is None or not config.lora.merge:
        return
    for weight in weights.values():
        is_tied = len(weight.names) > 1
        for name in weight.names:
            if is_tied and "base_layer" in name:
                raise ConfigError(
                    f"lora.targets includes {name.partition('.base_layer')[0]}, whose weight is tied to another, so "
                    "merging its adapter would change both. Set lora.merge=false, or leave that layer out."
                )


def _is_within(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches the parameter `name`, or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _find_modules_with_parameters(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if next(module.parameters(), None) is not None]


def _unknown_module_error(setting: str, pattern: str, modules: list[str]) -> ConfigError:
    names = [name for name in modules if name]
    outer_names = [name for name in names if name.count(".") < 2]
    return ConfigError(
        f"{setting}: the model has no module {pattern}.{did_you_mean(pattern, names)} "
        f"Its outer modules are: {', '.join(outer_names[:_MAX_MODULES_LISTED])}."
    )
