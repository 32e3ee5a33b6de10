"""Fitting an answer's reasoning to the chat template, so that it is learnt as the model will write it."""

from dataclasses import replace

from raypipe.tasks.chat.answers import AnswerFinder
from raypipe.tasks.chat.conversation import ASSISTANT, END_OF_THOUGHT, START_OF_THOUGHT, Conversation, Turn
from raypipe.tasks.chat.pieces import Piece, PieceKind


def separate_reasoning(conversation: Conversation) -> Conversation:
    """Move the `<think>` section that begins an answer to its reasoning, for a template that has a place for that."""
    return replace(conversation, turns=tuple(map(_separate, conversation.turns)))


def _separate(turn: Turn) -> Turn:
    thought, tag, content = turn.content.partition(END_OF_THOUGHT)
    if turn.role != ASSISTANT or turn.reasoning or not tag or not thought.lstrip().startswith(START_OF_THOUGHT):
        return turn
    return replace(turn, reasoning=_strip_start_tag(thought), content=content.lstrip("\n"))


def _strip_start_tag(thought: str) -> str:
    return thought.strip().removeprefix(START_OF_THOUGHT).strip()


def restore_last_reasoning(finder: AnswerFinder, pieces: list[Piece]) -> None:
    """Put the last answer's reasoning back, if the template removes it although its generation prompt asks for some.

    DeepSeek-R1's does: it is written for prompts alone, in which every answer is an earlier one.
    """
    own = [piece for piece in pieces if piece.turn == len(finder.conversation.turns) - 1]
    if [(piece.kind, piece.is_present) for piece in own] != [(PieceKind.REASONING, False), (PieceKind.CONTENT, True)]:
        return
    thought, content = own
    prompt = finder.generation_prompt()
    header, tag, space = prompt.rpartition(START_OF_THOUGHT)
    header_start = finder.text.rfind(header, 0, content.start)
    if not tag or space.strip() or not header or header_start < 0:
        return

    before = finder.text[:header_start] + prompt
    reasoning = _strip_start_tag(thought.text)
    rest = finder.text[header_start + len(header) :].lstrip()
    text = f"{before}{reasoning}\n{END_OF_THOUGHT}\n\n{rest}"
    thought.start, thought.end, thought.is_intact = len(before), len(before) + len(reasoning), True
    content.start += len(text) - len(finder.text)
    content.end += len(text) - len(finder.text)
    finder.text = text
