"""From a hub id or a folder to the `HubSource` that suits a task, or to the reason why there is none."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.models.hub import HubSource
from raypipe.models.processor_files import read_processor_files
from raypipe.models.quantized_checkpoints import take_saved_quantization
from raypipe.models.towers import find_towers, find_wrapper_class, is_for_sound


def find_model(
    name: str, classes: Any, task: str, others: Mapping[str, Any] | None = None, allow_towers: bool = False
) -> HubSource:
    """Read a model's config and return its source, or raise `ConfigError` if it can't be trained on this task.

    Args:
        name: A hub id or a folder.
        classes: The mapping of transformers from a config's type to the model class for the task.
        task: The name of the task, for messages.
        others: The same mappings for other tasks, by name, so that an error can suggest them.
        allow_towers: Whether the task also takes a language model that is wrapped with towers.
    """
    config = _load_model_config(name)
    wrapper_class = find_wrapper_class(config) if allow_towers else None
    if type(config) not in classes and wrapper_class is None:
        suitable_tasks = [other for other, mapping in (others or {}).items() if type(config) in mapping]
        fix = "Choose another model"
        if suitable_tasks:
            fix += ", or task=" + " or ".join(suitable_tasks)
        raise ConfigError(
            f"model={name} is a {config.model_type} model, which transformers does not offer for task={task}. {fix}."
        )
    quantization = take_saved_quantization(name, config)

    if wrapper_class is not None:
        source = HubSource(name, config, wrapper_class, quantization, processor_files=read_processor_files(name))
        return replace(source, towers=find_towers(source.build_on_meta()))
    model_class = classes[type(config)]
    if isinstance(model_class, tuple):
        model_class = model_class[0]
    return HubSource(name, config, model_class, quantization)


def find_image_text_model(name: str, classes: Any, task: str, others: Mapping[str, Any]) -> HubSource:
    """Do what `find_model` does, for a language model whose towers for images are to run."""
    source = find_model(name, classes, task, others)
    if source.config.is_encoder_decoder:
        raise ConfigError(
            f"model={name} is an encoder-decoder, and task={task} trains chat models. Choose another model."
        )
    towers = find_towers(source.build_on_meta())
    image_towers = tuple(tower for tower in towers if not is_for_sound(tower))
    if not image_towers:
        raise ConfigError(f"model={name} has no vision tower beside its language model. Choose another model.")
    return replace(source, towers=tuple(filter(is_for_sound, towers)), image_towers=image_towers)


def _load_model_config(name: str) -> Any:
    if os.path.isdir(name) and not Path(name, "config.json").is_file():
        raise ConfigError(f"model={name} has no config.json. Name a folder written by save_pretrained, or a hub id.")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        if os.path.isdir(name) or not isinstance(error, OSError):
            raise ConfigError(
                f"model={name} can't be used: {first_line(error)}. Name a model that transformers "
                f"{transformers.__version__} loads without custom code."
            ) from None
        raise ConfigError(
            f"model={name} is not a folder, and was not found on the Hugging Face hub or in its cache. Check the "
            "spelling and the network; for a private or gated model, run `hf auth login`."
        ) from None
