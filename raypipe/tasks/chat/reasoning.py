"""Fitting an answer's reasoning to the chat template, so that it is learnt as the model will write it."""

from dataclasses import replace

from raypipe.tasks.chat.conversation import (
    ASSISTANT,
    END_OF_THOUGHT,
    START_OF_THOUGHT,
    Conversation,
    Turn,
    strip_thought_tags,
)
from raypipe.tasks.chat.pieces import Piece, PieceKind
from raypipe.tasks.chat.template import ChatTemplate


def separate_reasoning(conversation: Conversation) -> Conversation:
    """Move the `<think>` section that begins an answer to its reasoning, for a template that has a place for that."""
    return replace(conversation, turns=tuple(map(_separate, conversation.turns)))


def _separate(turn: Turn) -> Turn:
    thought, tag, content = turn.content.partition(END_OF_THOUGHT)
    if turn.role != ASSISTANT or turn.reasoning or not tag or not thought.lstrip().startswith(START_OF_THOUGHT):
        return turn
    return replace(turn, reasoning=strip_thought_tags(thought), content=content.lstrip("\n"))


def restore_last_reasoning(
    text: str, pieces: list[Piece], last_turn: int, template: ChatTemplate
) -> tuple[str, list[Piece]]:
    """Put the last answer's reasoning back, if the template removes it although its generation prompt asks for some.

    DeepSeek-R1's does: it is written for prompts alone, in which every answer is an earlier one. Return the rendered
    chat and its pieces, changed or not.
    """
    own = [piece for piece in pieces if piece.turn == last_turn]
    if [(piece.kind, piece.is_present) for piece in own] != [(PieceKind.REASONING, False), (PieceKind.CONTENT, True)]:
        return text, pieces
    thought, content = own
    others = [piece for piece in pieces if piece.turn != last_turn]
    prompt = template.generation_prompt
    header, tag, space = prompt.rpartition(START_OF_THOUGHT)
    header_start = text.rfind(header, max((piece.end for piece in others), default=0), content.start)
    if not tag or space.strip() or not header or header_start < 0:
        return text, pieces

    before = text[:header_start] + prompt
    reasoning = strip_thought_tags(thought.text)
    restored = f"{before}{reasoning}\n{END_OF_THOUGHT}\n\n{text[header_start + len(header) :].lstrip()}"
    shift = len(restored) - len(text)
    return restored, [
        *others,
        replace(thought, start=len(before), end=len(before) + len(reasoning), is_intact=True),
        replace(content, start=content.start + shift, end=content.end + shift),
    ]
