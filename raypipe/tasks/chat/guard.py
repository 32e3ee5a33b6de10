"""Checking that a chat template has written all of a conversation. What it leaves out is refused, or counted."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raypipe.data.notes import Note, NoteCounts
from raypipe.errors import ConfigError
from raypipe.tasks.chat.answers import RenderedAnswer
from raypipe.tasks.chat.conversation import ASSISTANT, TOOL, Conversation, strip_thought_tags
from raypipe.tasks.chat.pieces import Piece, PieceKind, spellings
from raypipe.tasks.chat.template import ChatTemplate, Dialect, TemplateRefusal

_EARLIER_REASONING = Note(
    "The chat template removes the reasoning of earlier turns, as it does when the model is used: {count}, first in "
    "{where}. To learn it, make each turn the last of a row.",
    "character",
    is_warning=True,
)
_LAST_REASONING = Note(
    "The chat template removes reasoning even from the last turn, so it is not learnt: {count}, first in {where}. "
    "To learn it, set data.chat_template to one that writes it.",
    "character",
    is_warning=True,
)
_TEXT_BESIDE_CALL = Note(
    "The chat template leaves out the text beside a call in {count}, first in {where}.", "message", is_warning=True
)
_UNLISTED_TOOLS = Note(
    "The chat template writes calls but never lists the tools, so it leaves out {count}, first in {where}. Describe "
    "them in a system message, or set data.chat_template.",
    "tool",
    is_warning=True,
)
_CHANGED_TEXT = Note(
    "The chat template changes the text of {count}, first in {where}. `raypipe data --show` shows the result.",
    "message",
    is_warning=True,
)


def check_pieces(
    conversation: Conversation, pieces: list[Piece], dialect: Dialect, where: str, notes: NoteCounts
) -> None:
    """Refuse a chat of which the template has dropped a message, a call or a tool, and count its lesser changes."""
    last_turn = max((index for index, turn in enumerate(conversation.turns) if turn.role == ASSISTANT), default=None)
    lists_tools = any(piece.is_present for piece in pieces if piece.kind is PieceKind.TOOL)
    # A dropped call comes first, as it explains why its result and the tools are dropped too.
    for piece in sorted(pieces, key=lambda piece: piece.kind is not PieceKind.CALL):
        if piece.is_present:
            notes.add(_CHANGED_TEXT, where, not piece.is_intact)
        elif piece.kind is PieceKind.REASONING:
            note = _LAST_REASONING if piece.turn == last_turn else _EARLIER_REASONING
            notes.add(note, where, len(strip_thought_tags(piece.text)))
        elif piece.kind is PieceKind.CONTENT and conversation.turns[piece.turn].calls:
            notes.add(_TEXT_BESIDE_CALL, where)
        elif piece.kind is PieceKind.TOOL and dialect.has_calls and not lists_tools:
            notes.add(_UNLISTED_TOOLS, where)
        else:
            raise _dropped_error(conversation, piece, where)


def _dropped_error(conversation: Conversation, piece: Piece, where: str) -> ConfigError:
    role = conversation.turns[piece.turn].role
    fix = "one that has tools, such as examples/tools.jinja in raypipe's repository"
    if piece.kind is PieceKind.TOOL:
        what = f"the tool {piece.text!r:.60}"
        fix += ", or describe the tools in a system message and remove their column"
    elif piece.kind is PieceKind.CALL:
        what = f"the call of {piece.text!r:.60}"
        if len(conversation.turns[piece.turn].calls) > 1:
            fix = "one that has tools and takes several calls in a message"
    elif piece.kind is PieceKind.IMAGE:
        what = "an image"
        fix = "one that writes it, or move it to a user's message"
    else:
        what = f"the {role!r:.40} message {piece.text!r:.40}"
        if role != TOOL:
            fix = "one that takes such a message, or change its role or its place"
    return ConfigError(f"{where}: the chat template leaves out {what}. Set data.chat_template to {fix}.")


def check_arguments(conversation: Conversation, answers: list[RenderedAnswer], text: str, where: str) -> None:
    """Refuse a chat in which an argument of a call that is learnt is outside the labels."""
    learnt_texts: dict[int, str] = {}
    for answer in answers:
        learnt_texts[answer.turn] = learnt_texts.get(answer.turn, "") + text[answer.start : answer.end]
    for index, learnt_text in learnt_texts.items():
        for call in conversation.turns[index].calls:
            for forms in _spell_values(call.arguments):
                if not any(form in learnt_text for form in forms):
                    raise ConfigError(
                        f"{where}: the chat template leaves {forms[0]!r:.40} out of the call of {call.name!r:.60}. "
                        "Set data.chat_template to one that writes all of a call's arguments."
                    )


def _spell_values(value: Any) -> Iterator[list[str]]:
    """Yield, for each key and each plain value within `value`, the ways in which a template may write it."""
    if isinstance(value, dict):
        yield from _spell_values([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _spell_values(item)
    elif isinstance(value, str):
        text = value.strip()
        yield [*spellings(text), repr(text)[1:-1], text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n")]
    elif value is not None:
        yield [str(value), json.dumps(value, default=str)]


def note_ignored_keys(
    conversation: Conversation, template: ChatTemplate, text: str, where: str, notes: NoteCounts
) -> None:
    """Count the keys of the messages without which the template writes the same `text`."""
    for key in dict.fromkeys(key for turn in conversation.turns for key in turn.extras):
        turns = [replace(turn, extras=_without(turn.extras, key)) for turn in conversation.turns]
        try:
            is_ignored = template.render(replace(conversation, turns=tuple(turns))) == text
        except TemplateRefusal:
            is_ignored = False
        if is_ignored:
            note = Note(f"Ignored the key {key!r:.40} of {{count}}, first in {{where}}.", "message", is_warning=True)
            notes.add(note, where, sum(key in turn.extras for turn in conversation.turns))


def _without(keys: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key != name}
