"""The one form that every layout of a chat is turned into."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
TOOL = "tool"
START_OF_THOUGHT = "<think>"
END_OF_THOUGHT = "</think>"
IMAGE = "\ufdd0"
"""Stands for an image in the text of a turn. Unicode keeps this character for a program's own use."""


class ToolCall(NamedTuple):
    """The assistant's call of a tool."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    """One message of a chat."""

    role: str
    """One of the four roles above, or one that only the model's template knows."""
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    """For a tool's result, the id of the call that it answers."""
    is_learnt: bool = False
    """Whether this is an answer that gets labels."""
    extras: dict[str, Any] = field(default_factory=dict)
    """The message's other keys, which go to the template as they are."""


@dataclass(frozen=True)
class Conversation:
    """A chat, with the tools that the assistant may call."""

    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()
    """Each tool's `name`, and the rest of its JSON schema."""


def strip_thought_tags(reasoning: str) -> str:
    """Return reasoning without the tags and the white space around it."""
    return reasoning.strip().removeprefix(START_OF_THOUGHT).removesuffix(END_OF_THOUGHT).strip()
