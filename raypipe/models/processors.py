"""Loading the processor of a model that reads images beside text, with the settings of `data.processor`."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import transformers

from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.models.checkpoint_files import find_file
from raypipe.models.hub import HubSource
from raypipe.models.processor_files import IMAGE_PROCESSOR_FILE, PROCESSOR_FILE

_RESERVED_SETTINGS = {"self", "kwargs", "chat_template", "device", "return_tensors", "data_format", "input_data_format"}


def locate_processor(model: HubSource) -> str:
    """Return the folder or the hub id of the adapter, if that has a processor, or else of the model."""
    if model.adapter is not None and _has_processor(model.adapter.name):
        return model.adapter.name
    return model.name


def _has_processor(name: str) -> bool:
    return bool(find_file(name, PROCESSOR_FILE) or find_file(name, IMAGE_PROCESSOR_FILE))


def load_processor_tokenizer(model: HubSource, settings: Mapping[str, Any]) -> Any:
    """Return the tokenizer that goes with the processor, and give it the processor's chat template.

    An adapter that was saved with a tokenizer alone brings that, and its template.
    """
    adapter = model.adapter
    if adapter is not None and not _has_processor(adapter.name) and find_file(adapter.name, "tokenizer_config.json"):
        tokenizer: Any = model.load_tokenizer()
        tokenizer.init_kwargs.update(settings)  # where a processor finds the settings of each call
        tokenizer.chat_template = tokenizer.chat_template or load_image_text_processor(model, settings).chat_template
        return tokenizer
    processor = load_image_text_processor(model, settings)
    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor.tokenizer


def load_image_text_processor(model: HubSource, settings: Mapping[str, Any], tokenizer: Any | None = None) -> Any:
    """Return the model's processor. It gets `tokenizer`, if that is given."""
    name = locate_processor(model)
    if not _has_processor(name):
        raise ConfigError(
            f"model={model.name} has no {PROCESSOR_FILE} or {IMAGE_PROCESSOR_FILE}, which say how to prepare its "
            "images. Save its processor beside it."
        )
    options = copy.deepcopy(dict(settings))  # some processors change them in place
    if tokenizer is not None:
        options["tokenizer"] = tokenizer
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False, **options)
        _apply_again(processor, settings)
    except Exception as error:
        raise _load_error(model, settings, error) from None
    if not hasattr(processor, "image_processor") or not getattr(processor, "image_token", None):
        raise ConfigError(
            f"model={model.name} has a {type(processor).__name__}, which has no token that stands for an image in a "
            "chat. Choose a model that is made for chats with images."
        )
    _check_settings(processor, settings)
    if tokenizer is not None:
        processor.tokenizer = tokenizer
    return processor


def _apply_again(processor: Any, settings: Mapping[str, Any]) -> None:
    """Make the settings win over older names for them in the files, as `size` over Qwen2.5-VL's `max_pixels`."""
    if not hasattr(processor, "image_processor"):
        return
    saved = processor.image_processor.to_dict()
    changes = {key: value for key, value in settings.items() if key in saved and saved[key] != value}
    if changes:
        processor.image_processor = type(processor.image_processor).from_dict(saved | copy.deepcopy(changes))


def _load_error(model: HubSource, settings: Mapping[str, Any], error: Exception) -> ConfigError:
    if "torchvision" in str(error).lower() and not transformers.utils.is_torchvision_available():
        return ConfigError(
            f"The processor of model={model.name} needs torchvision, which is not installed. On every node, run: "
            "pip install 'raypipe[vision]'"
        )
    fix = "Check data.processor" if settings else "Check that its processor and its tokenizer are saved beside it"
    return ConfigError(
        f"The processor of model={model.name} does not load: {' '.join(str(error).split()):.300}. {fix}."
    )


def _check_settings(processor: Any, settings: Mapping[str, Any]) -> None:
    """Refuse a setting that the processor does not have. transformers would ignore it."""
    image_processor = processor.image_processor
    known = set(inspect.signature(type(processor).__init__).parameters).difference(processor.get_attributes())
    known.update(getattr(image_processor.valid_kwargs, "__annotations__", ()))
    known -= _RESERVED_SETTINGS
    for key in settings:
        if key not in known:
            raise ConfigError(
                f"data.processor: {type(processor).__name__} has no setting {key}.{did_you_mean(key, known)} Its "
                f"settings are: {', '.join(sorted(known))}."
            )


def describe_processor(processor: Any) -> dict[str, str]:
    """Return the text of the files that hold the processor's settings, by name. The second is for older readers."""
    return {
        PROCESSOR_FILE: processor.to_json_string(),
        IMAGE_PROCESSOR_FILE: processor.image_processor.to_json_string(),
    }
