"""Finding a row's images, and their places in its messages."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from raypipe.data.cells import as_text, is_missing, parse_nested
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError
from raypipe.messages import plural
from raypipe.tasks.chat.conversation import ASSISTANT, IMAGE, USER
from raypipe.tasks.chat.layouts import (
    COMPLETION_ROLE,
    CONTEXT_ROLES,
    INPUT_ROLE,
    LABEL_ROLE,
    MESSAGES_ROLE,
    PROMPT_ROLE,
)
from raypipe.tasks.chat.messages import IMAGE_PARTS, find_role, holds_messages

_PLACEHOLDER = "<image>"
_OPTIONAL = (*CONTEXT_ROLES, "image|img|picture|image_path|file_name", "video|videos", "audio|audios")
_QUESTION_ROLE = "question|query"
_PROMPT_ROLE = f"{PROMPT_ROLE}|query"
_ANSWER_ROLE = "answer|completion|response|output"
TRAINING_FORMATS = (
    RowFormat.parse(MESSAGES_ROLE, optional=[*_OPTIONAL, LABEL_ROLE]),
    RowFormat.parse("question", "answer", optional=[*_OPTIONAL, INPUT_ROLE, LABEL_ROLE]),
    RowFormat.parse(_PROMPT_ROLE, COMPLETION_ROLE, optional=[*_OPTIONAL, INPUT_ROLE, LABEL_ROLE]),
    RowFormat.parse(f"{_QUESTION_ROLE}|prompt|instruction", _ANSWER_ROLE, optional=[*_OPTIONAL, INPUT_ROLE]),
)
PROMPT_FORMATS = (
    RowFormat.parse(MESSAGES_ROLE, optional=_OPTIONAL),
    RowFormat.parse(_PROMPT_ROLE, optional=[*_OPTIONAL, INPUT_ROLE]),
    RowFormat.parse(_QUESTION_ROLE, optional=[*_OPTIONAL, INPUT_ROLE]),
)
_CHAT_ROLES = {"question": "prompt", "answer": "completion"}
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64")
"""The keys under which a part of a message may hold its image."""
_OTHER_PARTS = ("video", "video_url", "audio", "audio_url", "input_audio")


class ImageChat(NamedTuple):
    """A row whose images are set apart."""

    row: Row
    """The row with the roles of a chat, and with `IMAGE` in its text wherever an image belongs."""
    images: list[Any]
    """The cell of each image, in the order of the text."""


def separate_images(row: Row, image_token: str) -> ImageChat:
    """Return a row's chat and its images. `image_token` is the model's own placeholder.

    A prompt without placeholders gets its images at the start. In `messages`, each image needs one.
    """
    where = row.where
    values = {_CHAT_ROLES.get(role, role): cell for role, cell in row.values.items()}
    values.setdefault("is_from_arrow", False)
    listed = [*_list_cells(values.pop("images", None)), *_list_cells(values.pop("image", None))]

    _refuse_unusable_columns(Row(where, values))

    role = "messages" if "messages" in values else "prompt"
    cell = values[role]
    if role == "prompt" and not holds_messages(cell):
        text = as_text(cell, where, role)
        extra_input = as_text(values.pop("input", None), where, "input")
        text = f"{text}\n\n{extra_input}" if extra_input.strip() else text
        cell = [{"role": USER, "content": text}] if text.strip() or listed else []

    finder = _PlaceFinder(where, image_token)
    messages = finder.mark_messages(cell)
    if role == "prompt" and listed and not finder.sources:
        messages = _put_images_first(messages, len(listed))
        finder.sources = [None] * len(listed)
    open_count = sum(source is None for source in finder.sources)
    if len(listed) > open_count < len(finder.sources):
        raise ConfigError(f"{where} has images both inside its messages and in a column. Give each in one place.")
    if open_count != len(listed):
        raise ConfigError(
            f"{where} has {plural(len(listed), 'image')} but {plural(open_count, 'placeholder')}. Mark the place of "
            f'each image in the messages, with {_PLACEHOLDER} or a part {{"type": "image"}}; or set '
            "data.columns.images to the column that has the images."
        )
    remaining = iter(listed)
    images = [next(remaining) if source is None else source for source in finder.sources]
    return ImageChat(Row(where, values | {role: messages}), images)


def _refuse_unusable_columns(row: Row) -> None:
    for role in ("video", "audio"):
        if _list_cells(row.values.get(role)):
            raise ConfigError(
                f"{row.where} has {role}, but this task reads only text and images. Remove the row, or set "
                f"data.columns.{role}=null."
            )
    answers = row.values.get("completion")
    if isinstance(answers, list) and not all(isinstance(item, dict) for item in answers):
        raise ConfigError(f"{row.where} has a list of answers, {answers!r:.60}. Give the one that is to be learnt.")
    for role in ("system", "history"):
        if _PLACEHOLDER in str(row.values.get(role)):
            raise ConfigError(f"{row.where} has {_PLACEHOLDER} in its {role} column. Write the whole chat as messages.")


def _list_cells(cell: Any) -> list[Any]:
    """Return the images of a cell that holds one, a list of them, or none."""
    cell = parse_nested(cell)
    cells = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in cells if not is_missing(item)]


def _put_images_first(messages: Any, count: int) -> Any:
    """Return `messages` with that many images at the start of the first that a user sends."""
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict) and find_role(message) == USER:
            key = _find_content_key(message)
            content = message.get(key)
            parts = content if isinstance(content, list) else [content]
            return [*messages[:index], message | {key: [IMAGE * count, *parts]}, *messages[index + 1 :]]
    return [{"role": USER, "content": IMAGE * count}, *messages] if isinstance(messages, list) else messages


def _find_content_key(message: dict[str, Any]) -> str:
    return "value" if message.get("content") is None and "value" in message else "content"


class _PlaceFinder:
    """Puts `IMAGE` in the place of every image and placeholder of one row. What is no message is left as it is."""

    def __init__(self, where: str, image_token: str) -> None:
        self.sources: list[Any] = []
        """For each place, the image that the message holds itself, or None for a placeholder."""
        self._where = where
        self._image_token = image_token
        self._placeholders = re.compile("|".join(map(re.escape, (image_token, _PLACEHOLDER, IMAGE))))

    def mark_messages(self, cell: Any) -> Any:
        messages = parse_nested(cell)
        if isinstance(messages, dict):
            messages = [messages]
        if not isinstance(messages, list):
            return cell
        return [self._mark_message(item) if isinstance(item, dict) else item for item in messages]

    def _mark_message(self, message: dict[str, Any]) -> dict[str, Any]:
        key = _find_content_key(message)
        content = message.get(key)
        parts = content if isinstance(content, list) else [content]
        if find_role(message) == ASSISTANT:
            self._refuse_images(parts)
            return message
        attached = _list_cells(message.get("images"))
        if attached:  # as Ollama has them
            parts = [*({"type": "image", "image": image} for image in attached), *parts]
            return self._mark_message({name: cell for name, cell in message.items() if name != "images"} | {key: parts})
        marked = [self._mark_part(part) for part in parts]
        if marked == parts:
            return message
        return message | {key: marked if isinstance(content, list) else marked[0]}

    def _mark_part(self, part: Any) -> Any:
        if isinstance(part, str):
            text, count = self._placeholders.subn(IMAGE, part)
            self.sources += [None] * count
            return text
        if not isinstance(part, dict):
            return part
        if part.get("type") in _OTHER_PARTS:
            raise ConfigError(
                f"{self._where}: a message has a part of the type {part['type']}, but this task reads only text and "
                "images. Remove that part, or the row."
            )
        if part.get("type") in IMAGE_PARTS:
            self.sources.append(_find_source(part))
            return {"type": "text", "text": IMAGE}
        return part | {"text": self._mark_part(part["text"])} if isinstance(part.get("text"), str) else part

    def _refuse_images(self, parts: Sequence[Any]) -> None:
        if any(isinstance(part, dict) and part.get("type") in IMAGE_PARTS for part in parts):
            raise ConfigError(
                f"{self._where}: an answer has an image, which a model can't learn to write. Move it to a user's "
                "message."
            )


def _find_source(part: dict[str, Any]) -> Any:
    """Return the image that a part holds or names, or None if it is only a placeholder."""
    key = next((key for key in _SOURCE_KEYS if not is_missing(part.get(key))), None)
    if key is None:
        return None
    source = part[key]
    if isinstance(source, dict) and "url" in source:
        return source["url"]
    return f"data:image;base64,{source}" if key == "base64" and not str(source).startswith("data:") else source
