"""From the `model` setting to the model's source and its tokenizer or image processor."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.io.cache import fetch_local_copy
from raypipe.io.storage import is_uri
from raypipe.messages import format_list_setting
from raypipe.models import lora, transformers_internals
from raypipe.models.adapter_settings import adopt_lora_settings, with_adapter
from raypipe.models.added_tokens import with_added_tokens
from raypipe.models.checkpoint_files import has_local_weights
from raypipe.models.finding import find_image_text_model, find_model
from raypipe.models.hub import HubSource
from raypipe.models.saved_adapter import CONFIG_FILE, SavedAdapter, find_adapter
from raypipe.tasks.builtin.causal_lm import CausalLMTask
from raypipe.tasks.hub_task import HubTask
from raypipe.tasks.registry import TASKS
from raypipe.trainer.python_objects import HubObjects


class OpenedModel(NamedTuple):
    """The model as the settings name it, before a task has changed its head."""

    config: Config
    """The run's settings, with those that the model implies."""
    source: HubSource
    processor: Any | None
    """The tokenizer or the image processor, if the model has one."""


def open_model(
    config: Config, task_class: type[HubTask], objects: HubObjects, needs_weights: bool, warn: Callable[[str], None]
) -> OpenedModel:
    """Find the model for the task, with its adapter and new tokens. Unless it `needs_weights`, none are fetched."""
    name = fetch_local_copy(config.model)
    adapter = find_adapter(name)
    source = _find_for_task(name, config, objects) if adapter is None else _find_base(adapter, config, objects)
    source = replace(source, weightless=not needs_weights and not has_local_weights(source.name))
    if adapter is None:
        config = _complete_fused_targets(config, source, warn)
    else:
        source = with_adapter(source, adapter, task_class.peft_type)
        config = config.with_changes(lora=adopt_lora_settings(config, source))
        if source.image_towers and config.train_towers:
            warn("train_towers adds nothing to a saved adapter, which trains on in the layers that it has.")

    processor = task_class.load_processor(source, config)
    return OpenedModel(config, with_added_tokens(source, processor, config.data.add_tokens), processor)


def must_download_weights(config: Config) -> bool:
    """Return whether the weights of the model, or of an adapter's base, are not yet on this machine."""
    name = fetch_local_copy(config.model)
    adapter = find_adapter(name)
    if adapter is not None:
        name = adapter.base_model
    return not is_uri(name) and not has_local_weights(name)  # a URI's files are fetched all together


def _find_for_task(name: str, config: Config, objects: HubObjects) -> HubSource:
    classes_by_task = {task_name: task.model_classes for task_name, task in TASKS.items()}
    if objects.task is not None:
        classes = transformers_internals.model_classes_by_config(objects.task.model_class)
        return find_model(name, classes, config.task, classes_by_task)
    if config.reads_images_with_text:
        return find_image_text_model(name, classes_by_task[config.task], config.task, classes_by_task)
    is_causal_lm = issubclass(TASKS[config.task], CausalLMTask)
    return find_model(name, classes_by_task[config.task], config.task, classes_by_task, allow_towers=is_causal_lm)


def _find_base(adapter: SavedAdapter, config: Config, objects: HubObjects) -> HubSource:
    try:
        return _find_for_task(fetch_local_copy(adapter.base_model), config, objects)
    except ConfigError as error:
        raise ConfigError(
            f"model={config.model} is an adapter, and base_model_name_or_path in its {CONFIG_FILE} names a base that "
            f"can't be used: {error}"
        ) from None


def _complete_fused_targets(config: Config, source: HubSource, warn: Callable[[str], None]) -> Config:
    """Add the other half of a target that a mixture of experts holds in one tensor. peft adapts both, or neither."""
    if config.lora is None or config.lora.targets == "all-linear":
        return config
    partners = lora.find_fused_partners(config.lora.targets, source.build_on_meta)
    if not partners:
        return config
    targets = [*config.lora.targets, *partners.values()]
    for half, partner in partners.items():
        warn(
            f"This model's experts hold {half} and {partner} in one tensor, so both get an adapter, as with "
            f"lora.targets={format_list_setting(targets)}."
        )
    return config.with_changes(lora=config.lora.with_changes(targets=targets))
