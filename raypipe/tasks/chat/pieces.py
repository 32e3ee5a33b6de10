"""Finding where each text of a conversation is in the rendered chat.

The chat is rendered a second time, with a mark before and after each text. Where the marks land shows where the texts
went, whatever the template does, and a mark that is gone shows what it dropped.
"""

import difflib
import json
import os
import re
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate

import numpy as np

from raypipe.tasks.chat.conversation import (
    ASSISTANT,
    END_OF_THOUGHT,
    IMAGE,
    START_OF_THOUGHT,
    SYSTEM,
    Conversation,
    Turn,
)
from raypipe.tasks.chat.template import ChatTemplate

NO_TURN = -1
_MAX_EDGE = 100
# Templates trim texts and look for tags at their ends, so the marks go inside of those.
_LEADING_EDGE = re.compile(r"\s*(?:<[a-z_]+>\s*)?")
_TRAILING_TAG = re.compile(r"</[a-z_]+>\Z")


class PieceKind(Enum):
    """What a piece is."""

    CONTENT = "message"
    REASONING = "reasoning"
    CALL = "call"
    """The name in a call."""
    TOOL = "tool"
    """The name in a tool's schema."""
    IMAGE = "image"
    """The token that stands for an image."""


@dataclass
class Piece:
    """One text of a conversation, and its place in the rendered chat."""

    kind: PieceKind
    turn: int
    """The index of its turn, or `NO_TURN` for a tool."""
    text: str
    start: int = -1
    """-1 if the template has dropped the text."""
    end: int = -1
    is_intact: bool = False
    """Whether the text is there unchanged, but for white space around it and for JSON's escapes."""

    @property
    def is_present(self) -> bool:
        """Whether any of the text is in the chat."""
        return self.start >= 0


def locate_pieces(conversation: Conversation, template: ChatTemplate, text: str) -> list[Piece]:
    """Return the pieces of `conversation`, with their places in `text`, which is its rendering."""
    image_token = template.dialect.image_token
    marker = _Marker(text, has_images=image_token is not None)
    marked_text = template.render(marker.mark(conversation))

    parts = re.split(rf"{marker.prefix}(\d+[se])", marked_text, flags=re.IGNORECASE)
    positions = list(accumulate(map(len, parts[:-1:2])))
    unmarked_text = "".join(parts[::2])
    if unmarked_text != text:
        positions = _move_positions(positions, unmarked_text, text)
    first_positions: dict[str, int] = {}
    for mark, position in zip(parts[1::2], positions, strict=True):
        first_positions.setdefault(mark.lower(), position)

    for number, piece in enumerate(marker.pieces):
        _place(piece, text, first_positions.get(f"{number}s"), first_positions.get(f"{number}e"))
    if image_token is None:
        return marker.pieces
    return marker.pieces + _locate_images(conversation, image_token, text)


def _locate_images(conversation: Conversation, token: str, text: str) -> list[Piece]:
    """Return a piece for each image. They take no marks, since a template keeps them in their order."""
    pieces = []
    for index, turn in enumerate(conversation.turns):
        pieces += [Piece(PieceKind.IMAGE, index, token, is_intact=True) for _ in range(turn.content.count(IMAGE))]
    for piece, match in zip(pieces, re.finditer(re.escape(token), text), strict=False):
        piece.start, piece.end = match.span()
    return pieces


class _Marker:
    """Puts marks around the texts of one conversation, and lists them as pieces."""

    def __init__(self, text: str, has_images: bool) -> None:
        self.pieces: list[Piece] = []
        self._has_images = has_images
        # Marks are ASCII letters and digits, which no filter escapes.
        taken = re.findall("zq+x", text, flags=re.IGNORECASE)
        self.prefix = f"z{'q' * max(map(len, taken), default=1)}x"

    def mark(self, conversation: Conversation) -> Conversation:
        turns = [self._mark_turn(turn, index) for index, turn in enumerate(conversation.turns)]
        tools = [tool | {"name": self._wrap(PieceKind.TOOL, NO_TURN, tool["name"])} for tool in conversation.tools]
        return Conversation(tuple(turns), tuple(tools))

    def _mark_turn(self, turn: Turn, index: int) -> Turn:
        reasoning = self._wrap_unless_blank(PieceKind.REASONING, index, turn.reasoning)
        thought, tag, content = turn.content.rpartition(END_OF_THOUGHT)
        if turn.role != ASSISTANT:
            thought, tag, content = "", "", turn.content
        if thought.strip() != START_OF_THOUGHT:
            thought = self._wrap_unless_blank(PieceKind.REASONING, index, thought)
        if self._has_images and IMAGE in content:
            parts = content.split(IMAGE)
            content = IMAGE.join(self._wrap_unless_blank(PieceKind.CONTENT, index, part) for part in parts)
        elif turn.calls or turn.role == SYSTEM:
            content = self._wrap_unless_blank(PieceKind.CONTENT, index, content)
        else:
            content = self._wrap(PieceKind.CONTENT, index, content)
        calls = [call._replace(name=self._wrap(PieceKind.CALL, index, call.name)) for call in turn.calls]
        return replace(turn, content=thought + tag + content, reasoning=reasoning, calls=tuple(calls))

    def _wrap_unless_blank(self, kind: PieceKind, turn: int, text: str) -> str:
        return self._wrap(kind, turn, text) if text.strip() else text

    def _wrap(self, kind: PieceKind, turn: int, text: str) -> str:
        before, core, after = _split_edges(text)
        mark = f"{self.prefix}{len(self.pieces)}"
        self.pieces.append(Piece(kind, turn, text))
        return f"{before}{mark}s{core}{mark}e{after}"


def _split_edges(text: str) -> tuple[str, str, str]:
    """Return a text's leading white space and tag, its core, and its trailing tag and white space."""
    leading = _LEADING_EDGE.match(text)
    start = leading.end() if leading else 0
    end = max(len(text.rstrip()), start)
    trailing = _TRAILING_TAG.search(text, max(start, end - _MAX_EDGE), end)
    if trailing:
        end = max(len(text[: trailing.start()].rstrip()), start)
    return text[:start], text[start:end], text[end:]


def _place(piece: Piece, text: str, start: int | None, end: int | None) -> None:
    """Record where a piece is, given the positions of its marks, with its trailing tag if the template has kept it."""
    positions = [position for position in (start, end) if position is not None]
    if not positions:
        return
    piece.start, piece.end = min(positions), max(positions)
    _, core, after = _split_edges(piece.text)
    piece.is_intact = text[piece.start : piece.end] in spellings(core)
    # Plain white space at the end may as well be the template's own, but escaped white space is the text's.
    escaped = [form for form in spellings(after) if form != after]
    piece.end += next(len(form) for form in (*escaped, after.rstrip(), "") if text.startswith(form, piece.end))


def spellings(text: str) -> list[str]:
    """Return a text as it is, and as JSON writes it between its quotes."""
    return [text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1]]


def _move_positions(positions: list[int], source: str, target: str) -> list[int]:
    """Return the positions in `target` that correspond to those in `source`, which differs from it a little.

    That happens where a template treats a text differently for its marks, as it does an empty one.
    """
    head = len(os.path.commonprefix([source, target]))  # noqa: RUF071
    tail = len(os.path.commonprefix([source[head:][::-1], target[head:][::-1]]))  # noqa: RUF071
    words = []
    for text in (source, target):
        end = len(text) - tail
        words.append([text[:head], *re.findall(r"\w+|\W", text[head:end]), text[end:]])
    source_offsets, target_offsets = ([0, *accumulate(map(len, each))] for each in words)
    source_points = []
    target_points = []
    for source_index, target_index, size in difflib.SequenceMatcher(None, words[0], words[1]).get_matching_blocks():
        source_points += [source_offsets[source_index], source_offsets[source_index + size]]
        target_points += [target_offsets[target_index], target_offsets[target_index + size]]
    return [int(position) for position in np.interp(positions, source_points, target_points).round()]
