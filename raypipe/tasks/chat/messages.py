"""Reading a cell of messages or of tools, as OpenAI, transformers or ShareGPT write it."""

import json
from dataclasses import dataclass
from typing import Any

from raypipe.data.cells import as_text, is_missing, parse_nested
from raypipe.data.notes import Note, NoteCounts
from raypipe.errors import ConfigError
from raypipe.tasks.chat.conversation import (
    ASSISTANT,
    START_OF_THOUGHT,
    SYSTEM,
    TOOL,
    USER,
    ToolCall,
    Turn,
    strip_thought_tags,
)

_CALL_ROLES = ("function_call", "tool_call")
"""In ShareGPT's layout, the text of such a message is a call or a list of calls."""
_ROLES = {
    "human": USER,
    "developer": SYSTEM,
    **dict.fromkeys(("ai", "gpt", "chatgpt", "bot", "model", *_CALL_ROLES), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), TOOL),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"role", "function_call"}, {"from", "value"})
_CALL_KEYS = ("name", "id", "type", "index")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_TEXT_PARTS = ("text", "input_text", "output_text", None)
IMAGE_PARTS = ("image", "image_url", "input_image")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

_ZERO_WEIGHT = Note("Gave no labels to {count} of weight 0.", "answer", is_correction=True)
_DROPPED_NULLS = Note(
    "Left the null arguments out of {count}, since Parquet adds those. To keep some, store arguments as JSON text.",
    "call",
)
_RENAMED_ROLE = Note("Reading {count} of a developer or a tool.", "message", is_correction=True, is_shown=False)
_EMPTY_ANSWER = Note("Learning {count} with no text and no call, first in {where}.", "answer", is_warning=True)


def as_flag(value: Any) -> bool | None:
    """Return a cell that says true or false, or 1 or 0, as a bool, and any other as None."""
    return _FLAGS.get(str(value).strip().lower())


def holds_messages(value: Any) -> bool:
    """Return whether a cell is a list or an object, or the text of a message or of a list of them."""
    if isinstance(value, list | dict):
        return True
    parsed = parse_nested(value)
    items = parsed if isinstance(parsed, list) else [parsed]
    return bool(items) and all(map(_is_message, items))


def find_role(message: dict[str, Any]) -> str:
    """Return the role of a message in any layout, or "" if it names none."""
    speaker = str(message.get("role") or message.get("from") or "").strip().lower()
    return _ROLES.get(speaker, speaker)


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(item.keys() >= keys for keys in _MESSAGE_KEYS)


@dataclass
class MessageReader:
    """Reads the cells of one row."""

    where: str
    notes: NoteCounts
    has_filled_keys: bool
    """Whether the row has been through Parquet, which gives each object the keys of all the others, as nulls."""

    def read_turns(self, cell: Any) -> list[Turn]:
        """Return the turns of a cell that holds a list of messages, or one."""
        items = [] if is_missing(cell) else parse_nested(cell)
        if isinstance(items, dict):
            items = [items]
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise self._not_messages_error(items)
        # A JSON file that was exported from Parquet shows it by nulls where nobody writes any.
        self.has_filled_keys |= any(find_role(item) == USER and None in item.values() for item in items)
        return [self._read_turn(item) for item in items]

    def read_tools(self, cell: Any) -> list[dict[str, Any]]:
        """Return the schema of each tool in a cell. Read the row's messages first."""
        tools = []
        for item in self._read_objects(cell, "tools"):
            tool = _drop_nulls(item, keep=() if self.has_filled_keys else ("default", "const"))
            schema = parse_nested(tool.get("function", tool))
            if not isinstance(schema, dict) or not isinstance(schema.get("name"), str):
                raise ConfigError(
                    f'{self.where}: a tool should be like {{"name": "f", "parameters": {{...}}}}, not {item!r:.60}.'
                )
            tools.append({key: value for key, value in schema.items() if (key, value) != ("type", "function")})
        return tools

    def _speaker(self, item: dict[str, Any]) -> str:
        speaker = item.get("role") or item.get("from")
        if not isinstance(speaker, str):
            raise ConfigError(f'{self.where}: a message has no role: {item!r:.60}. Give it one, such as "user".')
        return speaker.strip().lower()

    def _read_turn(self, item: dict[str, Any]) -> Turn:
        """Take the keys that raypipe knows out of a message. What is left becomes the turn's `extras`."""
        speaker = self._speaker(item)
        role = find_role(item)
        keys = {key: value for key, value in item.items() if isinstance(value, str) or not is_missing(value)}
        _pop_first(keys, "role", "from")
        content = _pop_first(keys, "content", "value")
        if role != speaker and role in (SYSTEM, TOOL):
            self.notes.add(_RENAMED_ROLE, self.where)

        if role not in (SYSTEM, USER, ASSISTANT, TOOL):
            text = f"Gave no labels to {{count}} of the unknown role {role!r:.40}, first in {{where}}."
            self.notes.add(Note(text, "message", is_warning=True), self.where)

        if role != ASSISTANT:
            for key in _WEIGHT_KEYS:
                if as_flag(keys.get(key)) is False:  # only answers are learnt anyway
                    del keys[key]
            call_id = _pop_first(keys, "tool_call_id") if role == TOOL else None
            text = self._read_result(content) if role == TOOL else self._read_parts(content, _TEXT_PARTS)
            return Turn(role, text, call_id=None if call_id is None else str(call_id), extras=keys)

        call_cells = [_pop_first(keys, "tool_calls"), _pop_first(keys, "function_call")]
        if speaker in _CALL_ROLES:
            call_cells.append(content)
            content = None
        calls = [self._read_call(call) for cell in call_cells for call in self._read_objects(cell, "a call")]
        reasoning = _pop_first(keys, *(key for key in REASONING_KEYS if isinstance(keys.get(key), str))) or ""
        if isinstance(content, list):
            thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
            reasoning += "".join(self._read_part(part, REASONING_KEYS) for part in thoughts)
            content = [part for part in content if part not in thoughts]
        text = self._read_parts(content, _TEXT_PARTS)
        if reasoning.lstrip().startswith(START_OF_THOUGHT):
            reasoning = strip_thought_tags(reasoning)
        is_learnt = self._read_weight(keys)
        self.notes.add(_EMPTY_ANSWER, self.where, is_learnt and not calls and not text.strip())
        return Turn(role, text, reasoning, tuple(calls), is_learnt=is_learnt, extras=keys)

    def _read_weight(self, keys: dict[str, Any]) -> bool:
        """Take an answer's weight out of its `keys`, and return whether the answer is to be learnt."""
        if "weight" in keys and as_flag(keys["weight"]) is None:
            raise ConfigError(
                f"{self.where}: an answer's weight should be 0 or 1, not {keys['weight']!r:.40}. To weigh rows, put "
                "them in a file of their own, and give that a weight in data.train."
            )
        flags = [as_flag(keys.pop(key)) for key in _WEIGHT_KEYS if as_flag(keys.get(key)) is not None]
        self.notes.add(_ZERO_WEIGHT, self.where, not all(flags))
        return all(flags)

    def _read_result(self, content: Any) -> str:
        """Return a tool's result as text. It may be any JSON value."""
        is_parts = isinstance(content, list) and any(map(_is_text_part, content))
        if isinstance(content, list | dict) and not is_parts:
            return json.dumps(_drop_nulls(content) if self.has_filled_keys else content, ensure_ascii=False)
        return self._read_parts(content, _TEXT_PARTS)

    def _read_parts(self, content: Any, types: tuple[str | None, ...]) -> str:
        """Return a message's text, which may be given as a list of parts like {"type": "text", "text": ...}."""
        if isinstance(content, list):
            return "".join(self._read_part(part, types) for part in content)
        return as_text(content, self.where, "messages")

    def _read_part(self, part: Any, types: tuple[str | None, ...]) -> str:
        if not isinstance(part, dict):
            return as_text(part, self.where, "messages")
        kind = part.get("type")
        text = part.get(kind) if part.get("text") is None else part["text"]
        if kind not in types or text is None:
            fix = "Remove that part, or the row"
            if kind in IMAGE_PARTS:
                fix += ", or use task=image_text_to_text"
            raise ConfigError(
                f"{self.where}: a message has the part {_drop_nulls(part)!r:.60}, but this task reads only text. {fix}."
            )
        return as_text(text, self.where, "messages")

    def _read_call(self, item: dict[str, Any]) -> ToolCall:
        call = parse_nested(item.get("function") or item)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"].strip():
            raise self._not_call_error(item)
        keys = {key: value for key, value in call.items() if value is not None and key not in _CALL_KEYS}
        given = _pop_first(keys, *_ARGUMENT_KEYS)
        if keys and given is None:  # they may be the arguments
            raise self._not_call_error(call)
        for key in keys:
            self.notes.add(Note(f"Ignored the key {key!r:.40} of {{count}}.", "call", is_warning=True), self.where)
        arguments = {} if is_missing(given) else parse_nested(given)
        if not isinstance(arguments, dict):
            raise self._not_call_error(call)
        if self.has_filled_keys and not isinstance(given, str):
            arguments = _drop_nulls(arguments)
            self.notes.add(_DROPPED_NULLS, self.where, arguments != (given or {}))
        return ToolCall(call["name"], arguments, None if item.get("id") is None else str(item["id"]))

    def _read_objects(self, cell: Any, what: str) -> list[dict[str, Any]]:
        """Return the objects of a cell that holds one or a list, each of which may be given as text."""
        parsed = [] if is_missing(cell) else parse_nested(cell)
        items = [parse_nested(item) for item in parsed] if isinstance(parsed, list) else [parsed]
        if not all(isinstance(item, dict) for item in items):
            raise ConfigError(f"{self.where}: {what} should be JSON objects, not {cell!r:.60}. Correct the row.")
        return items

    def _not_messages_error(self, value: Any) -> ConfigError:
        return ConfigError(
            f'{self.where}: messages should be a list like [{{"role": "user", "content": "Hello"}}], not {value!r:.60}.'
        )

    def _not_call_error(self, call: Any) -> ConfigError:
        return ConfigError(
            f'{self.where}: a call should be like {{"name": "f", "arguments": {{"x": 1}}}}, not {call!r:.100}. '
            "Correct the row."
        )


def _is_text_part(item: Any) -> bool:
    return isinstance(item, dict) and _drop_nulls(item).keys() == {"type", "text"} and item["type"] in _TEXT_PARTS


def _pop_first(keys: dict[str, Any], *synonyms: str) -> Any:
    """Take the first of `synonyms` out of `keys`, with any that repeat its value, and return that value or None."""
    present = [name for name in synonyms if name in keys]
    value = keys[present[0]] if present else None
    for name in present:
        if keys[name] == value:
            del keys[name]
    return value


def _drop_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _drop_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    if isinstance(value, list):
        return [_drop_nulls(item, keep) for item in value]
    return value
