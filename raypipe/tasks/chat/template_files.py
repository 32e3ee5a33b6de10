"""Loading the chat template that `data.chat_template` names."""

import json
import os
from pathlib import Path
from typing import Any

import jinja2

from raypipe.errors import ConfigError
from raypipe.io.cache import fetch_local_copy
from raypipe.io.text import open_text
from raypipe.messages import first_line, format_setting
from raypipe.models.checkpoint_files import find_file

_MAX_BYTES = 16 << 20  # a tokenizer_config.json can take a few megabytes
_MODEL_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json", "processor_config.json")


def set_chat_template(tokenizer: Any, setting: str) -> None:
    """Give the tokenizer the template of a file, of a model's folder or of a hub id."""
    location = fetch_local_copy(os.path.expanduser(setting))
    if os.path.isfile(location):
        paths = iter([Path(location)])
    else:
        paths = filter(None, (find_file(location, name) for name in _MODEL_FILES))
    template = next(filter(None, map(_read_template, paths)), None)
    if template is None:
        raise ConfigError(
            f"data.chat_template={format_setting(setting)} names no template. Give the path of a Jinja file, or a "
            "model that has a chat template, by its folder or its hub id."
        )
    tokenizer.chat_template = template
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"data.chat_template={setting} has a mistake in line {error.lineno}: {first_line(error)}. Correct it."
        ) from None
    except Exception:  # it may want other messages than this one, and is judged by the user's
        return


def _read_template(path: Path) -> Any | None:
    """Return the template in a file: its text, or from a JSON file perhaps several templates by name."""
    if path.stat().st_size > _MAX_BYTES:
        raise ConfigError(f"data.chat_template: {path} is over {_MAX_BYTES >> 20} MiB. Name a Jinja file.")
    with open_text(path) as file:
        text = file.read()
    if path.suffix.lower() != ".json":
        return text if "messages" in text else None
    try:
        template = json.loads(text).get("chat_template")
        return {item["name"]: item["template"] for item in template} if isinstance(template, list) else template
    except (ValueError, AttributeError, KeyError, TypeError):
        raise ConfigError(f"data.chat_template: {path} is not a tokenizer's JSON file. Name a Jinja file.") from None
