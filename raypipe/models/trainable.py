"""Which of a model's weights are trained."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Protocol

from torch import nn

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.models import lora
from raypipe.models.towers import find_towers, is_in_tower
from raypipe.partition.graph import WeightSpec

_MAX_MODULES_LISTED = 10


class HasTowers(Protocol):
    """The part of a `ModelSource` that names its towers."""

    @property
    def towers(self) -> tuple[str, ...]: ...

    @property
    def image_towers(self) -> tuple[str, ...]: ...


def select_trainable(
    model: nn.Module,
    config: Config,
    heads: list[str],
    source: HasTowers,
    adapter_settings: Mapping[str, Any] | None,
) -> None:
    """Apply the `lora`, `train_towers` and `freeze` settings to `model`.

    `heads` names the task's own modules. They may be newly drawn, so they are trained in full even with LoRA.
    `adapter_settings` are those of a saved adapter that is trained on.
    """
    frozen_towers = find_frozen_towers(model, config, source)
    if config.lora is None:
        for name, parameter in model.named_parameters():
            if is_in_tower(name, frozen_towers):
                parameter.requires_grad_(False)
    else:
        unadapted = source.towers
        if adapter_settings is None:  # a saved adapter says itself which layers it is in
            unadapted += frozen_towers
        full_modules = modules_to_save(model, config, heads, source)
        lora.add_adapters(model, config.lora, full_modules, unadapted, adapter_settings)

    for pattern in config.freeze:
        for parameter in _find_parameters(model, "freeze", pattern):
            parameter.requires_grad_(False)


def find_frozen_towers(model: nn.Module, config: Config, source: HasTowers) -> tuple[str, ...]:
    """Return the largest parts of the image towers that `train_towers` leaves frozen."""
    if not source.image_towers or config.train_towers is True:
        return ()
    trained = []
    for pattern in config.train_towers or ():
        trained += _find_parameters(model, "train_towers", pattern)
        names = (name for name, _ in model.named_parameters() if _is_within(lora.base_name(name), pattern))
        if not any(is_in_tower(name, source.image_towers) for name in names):
            raise ConfigError(
                f"train_towers: {pattern} is in no vision tower. Name modules in: {', '.join(source.image_towers)}."
            )
    return tuple(name for name in find_towers(model, trained) if is_in_tower(name, source.image_towers))


def _find_parameters(model: nn.Module, setting: str, pattern: str) -> list[nn.Parameter]:
    """Return the parameters that an entry of `setting` names. Refuse one that names none."""
    named = model.named_parameters(remove_duplicate=False)
    parameters = [parameter for name, parameter in named if _is_within(lora.base_name(name), pattern)]
    if not parameters:
        raise _unknown_module_error(setting, pattern, _find_modules_with_parameters(model))
    return parameters


def modules_to_save(model: nn.Module, config: Config, heads: list[str], source: HasTowers) -> list[str]:
    """Return the names of the modules that are trained in full beside the adapters: `heads` and `lora.train`.

    A name that fits modules both in a frozen tower and outside it, as `norm` may, means those outside.
    """
    assert config.lora is not None
    candidates = [name for name in _find_modules_with_parameters(model) if not is_in_tower(name, source.towers)]
    frozen_towers = find_frozen_towers(model, config, source)
    selected = set(heads)
    for pattern in config.lora.train:
        matches = [name for name in candidates if fnmatchcase(name, pattern) or name.endswith(f".{pattern}")]
        if not matches:
            raise _unknown_module_error("lora.train", pattern, candidates)
        selected.update([name for name in matches if not is_in_tower(name, frozen_towers)] or matches)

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
    has_frozen_tower = config.reads_images_with_text and config.train_towers is not True
    if config.frozen_precision != "fp32" and config.lora is None and not config.freeze and not has_frozen_tower:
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
