"""The files of a processor, which prepares images or sound beside the text.

They are carried to the export as text. Loading the processor would need torchvision or an audio library.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raypipe.errors import ConfigError
from raypipe.models.checkpoint_files import find_file

PROCESSOR_FILE = "processor_config.json"
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
_TEMPLATE_FILE = "chat_template.json"
_FILES = (
    _TEMPLATE_FILE,
    PROCESSOR_FILE,
    IMAGE_PROCESSOR_FILE,
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
_TEMPLATE_KEY = "chat_template"


def read_processor_files(model: str) -> dict[str, str]:
    """Return the text of each processor file that a folder or a hub id has, by its name."""
    texts = {}
    for name in _FILES:
        path = find_file(model, name)
        if path is None:
            continue
        try:
            texts[name] = path.read_text(encoding="utf-8")
            dict(json.loads(texts[name]))
        except (ValueError, TypeError):
            raise ConfigError(f"{path} is damaged: it holds no JSON object. Restore it, or remove it.") from None
    return texts


def find_chat_template(files: Mapping[str, str]) -> Any | None:
    """Return the chat template in a processor's `files`. The tokenizer reads chat_template.jinja by itself."""
    for name in (PROCESSOR_FILE, _TEMPLATE_FILE):
        template = json.loads(files.get(name, "{}")).get(_TEMPLATE_KEY)
        if template:
            return template
    return None


def write_processor_files(files: Mapping[str, str], folder: Path, keep_template: bool) -> None:
    """Write `files` to `folder`. Without their own template, the processor takes the one that the tokenizer writes."""
    for name, text in files.items():
        settings = json.loads(text)
        if _TEMPLATE_KEY in settings and not keep_template:
            if name == _TEMPLATE_FILE:
                continue
            del settings[_TEMPLATE_KEY]
            text = json.dumps(settings, indent=2)
        (folder / name).write_text(text, encoding="utf-8")
