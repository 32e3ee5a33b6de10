"""What a saved adapter decides for the run that trains it on: the `lora` setting, the classes and the stop tokens."""

from dataclasses import replace
from typing import Any

from transformers import GenerationConfig

from raypipe.config import Config, LoraConfig
from raypipe.config.fields import Section
from raypipe.errors import ConfigError
from raypipe.messages import format_setting
from raypipe.models import lora
from raypipe.models.hub import HubSource
from raypipe.models.saved_adapter import LABELS_FILE, SavedAdapter

_PEFT_KEYS = {"r": "r", "alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}
"""The keys of `lora` that an adapter fixes, and their names in its config."""
_PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8, "use_rslora": False, "use_dora": False, "lora_dropout": 0.0}


def with_adapter(source: HubSource, adapter: SavedAdapter, task_type: str | None) -> HubSource:
    """Return the source of an adapter's base, with that adapter on top. `task_type` is peft's name for the task."""
    adapter.check_towers(source.towers)
    source = replace(source, adapter=adapter)

    generation_settings = adapter.read_json("generation_config.json")
    if generation_settings is not None:
        source = replace(source, generation_config=GenerationConfig.from_dict(generation_settings))
    class_names = adapter.read_json(LABELS_FILE)
    if class_names and adapter.settings.get("task_type") == task_type:
        source = source.with_labels(class_names).with_model_config(architectures=[source.model_class.__name__])
    return source


def adopt_lora_settings(config: Config, source: HubSource) -> LoraConfig:
    """Return the `lora` setting of the source's adapter. Refuse what the user has set otherwise, if it can't change.

    `dropout` and `merge` can, and `train` may name further modules.
    """
    adapter = source.adapter
    assert adapter is not None
    saved = _PEFT_DEFAULTS | dict(adapter.settings)
    if config.lora is None and _was_chosen(config, "lora") and config.steps != 0:  # an evaluation turns it off
        raise ConfigError(
            f"lora is off, but model={adapter.name} is an adapter, which trains on as one. Leave lora out, or to train "
            "all the weights name a model that has the adapter merged in, such as a run's model folder."
        )
    requested = config.lora or LoraConfig()
    explicit = requested.explicit_settings()

    fixed: dict[str, Any] = {key: saved[peft_key] for key, peft_key in _PEFT_KEYS.items()}
    fixed["targets"] = _list_targets(saved)
    for key, value in fixed.items():
        if not _was_chosen(requested, key) or explicit[key] == value:
            continue
        if key == "targets" and _adapts_same_layers(requested, source):
            continue
        raise ConfigError(
            f"lora.{key}={format_setting(explicit[key])} differs from the adapter in model={adapter.name}, which has "
            f"{format_setting(value)}. Leave lora.{key} out, or name its base {adapter.base_model} for a new adapter."
        )
    return requested.with_changes(
        **fixed,
        dropout=explicit.get("dropout", saved["lora_dropout"]),
        train=sorted({*adapter.trained_modules, *requested.train}),
    )


def _was_chosen(section: Section, key: str) -> bool:
    """Return whether the user gave this key. A sweep writes out every key for its trials, the defaults included."""
    fields = type(section).model_fields
    if section.model_fields_set == fields.keys():
        return bool(section.get(key) != fields[key].default)
    return key in section.model_fields_set


def _list_targets(saved: dict[str, Any]) -> list[str]:
    """Return an adapter's targets as the run records them. The layers are found from the adapter's own config."""
    modules = saved.get("target_modules") or []
    if isinstance(modules, str):
        return [modules]
    return sorted({name.rpartition(".")[2] for name in modules}.union(saved.get("target_parameters") or ()))


def _adapts_same_layers(requested: LoraConfig, source: HubSource) -> bool:
    """Return whether `requested.targets` is another way to name the layers of the source's adapter."""
    assert source.adapter is not None
    excluded = source.adapter.trained_modules
    if requested.targets != "all-linear":
        partners = lora.find_fused_partners(requested.targets, source.build_on_meta)
        requested = requested.with_changes(targets=[*requested.targets, *partners.values()])
    names = []
    for saved_settings in (None, source.adapter.settings):
        model = source.build_on_meta()
        unadapted = source.towers + source.image_towers
        lora.add_adapters(model, requested, [], unadapted, saved_settings)
        layers = {name.partition(".lora_")[0] for name, _ in model.named_parameters() if lora.is_adapter(name)}
        names.append({layer for layer in layers if not any(f".{module}." in f".{layer}." for module in excluded)})
    return names[0] == names[1]
