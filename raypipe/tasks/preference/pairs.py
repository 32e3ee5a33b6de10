"""From a row with a chosen and a rejected answer, in any layout, to two token sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raypipe.data.cells import as_text, is_missing, parse_nested
from raypipe.data.examples import Array
from raypipe.data.notes import Note, NoteCounts
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError
from raypipe.tasks.chat.conversation import ASSISTANT, Conversation
from raypipe.tasks.chat.dialogues import DialogueEncoder
from raypipe.tasks.chat.layouts import (
    CONTEXT_ROLES,
    INPUT_ROLE,
    MESSAGES_ROLE,
    PROMPT_ROLE,
    PlainCompletion,
    read_dialogue,
    unwrap_request,
)
from raypipe.tasks.chat.messages import holds_messages
from raypipe.tasks.common.token_task import parse_token_ids
from raypipe.tasks.hub_task import EncodeOptions
from raypipe.tasks.preference.sides import Side, Sides, count_shared_tokens

ANSWER_ROLES = ("chosen", "rejected")
_ANSWERS = ("chosen|chosen_response|preferred_output", "rejected|rejected_response|non_preferred_output")
PAIR_FORMATS: Sequence[RowFormat] = (
    replace(RowFormat.parse("chosen_ids", "rejected_ids", optional=["prompt_ids"]), is_suggested=False),
    RowFormat.parse(PROMPT_ROLE, *_ANSWERS, optional=[*CONTEXT_ROLES, INPUT_ROLE]),
    RowFormat.parse(MESSAGES_ROLE, *_ANSWERS, optional=CONTEXT_ROLES),
    RowFormat.parse("prompt=input|user", *_ANSWERS, optional=CONTEXT_ROLES),
    RowFormat.parse(*_ANSWERS, optional=CONTEXT_ROLES),
)

_EQUAL = Note("Dropped {count} whose two answers are equal, first {where}.", "pair", is_warning=True)
_EQUAL_WHEN_CUT = Note(
    "Dropped {count} whose two answers are equal within the maximum length, first {where}. To keep them, raise "
    "data.max_length.",
    "pair",
    is_warning=True,
)
_NO_ANSWER_WHEN_CUT = Note(
    "Dropped {count} in which the maximum length leaves nothing of an answer, first {where}. To keep them, raise "
    "data.max_length.",
    "pair",
    is_warning=True,
)
_CUT = Note(
    "The maximum length cuts off some of an answer of {count}, first {where}. To keep it, raise data.max_length.",
    "pair",
    is_warning=True,
)
_OTHER_PROMPTS = Note(
    "The chosen and the rejected chat of {count} differ in more than the answers, first {where}.", "pair", True
)
_NO_PROMPT = Note(
    "The two texts of {count} have no prompt in common, first {where}. If a column holds the prompt, set "
    "data.columns.prompt=NAME.",
    "pair",
    is_warning=True,
)


class EncodedPair(NamedTuple):
    """A pair's token sequences, before they are truncated."""

    sides: Sides
    prompt: str | None = None
    """All text before the chosen answer, unless that is known only as tokens."""
    chosen: str | None = None


@dataclass(frozen=True)
class PairEncoder:
    """Tokenizes the rows of `dpo`, `orpo` and `reward`."""

    vocab_size: int
    get_dialogues: Callable[[EncodeOptions], DialogueEncoder]
    """Returns the model's encoder, or raises `ConfigError` if it has no tokenizer."""

    def encode(self, row: Row, options: EncodeOptions) -> EncodedPair | None:
        """Return the row's pair, or None if it lacks an answer."""
        if "chosen_ids" in row.values:
            prompt = parse_optional_ids(row, "prompt_ids", self.vocab_size)
            chosen, rejected = (parse_optional_ids(row, f"{role}_ids", self.vocab_size) for role in ANSWER_ROLES)
            if not len(chosen) or not len(rejected):
                return None
            return EncodedPair((Side.join(prompt, chosen), Side.join(prompt, rejected)))

        row = unwrap_request(row)
        if any(is_missing(row.values[role]) for role in ANSWER_ROLES):
            return None
        dialogues = self.get_dialogues(options)
        has_prompt = not all(is_missing(row.values.get(role)) for role in ("prompt", "messages"))
        has_chats = [holds_messages(row.values[role]) for role in ANSWER_ROLES]
        # Each side counts its notes apart, so that what holds for both is counted once for the pair.
        side_options = [options._replace(notes=NoteCounts()) for _ in ANSWER_ROLES]
        try:
            if has_prompt or all(has_chats):
                return _encode_dialogues(row, dialogues, dialogues.reads_as_chat(row) or any(has_chats), side_options)
            if any(has_chats):
                raise ConfigError(
                    f"{row.where} has a chat on one side, a text on the other, and no prompt. Correct it."
                )
            return _encode_whole_texts(row, dialogues, side_options)
        finally:
            options.notes.add_either(*(each.notes for each in side_options))


def parse_optional_ids(row: Row, role: str, vocab_size: int) -> Array:
    """Return the token ids in a role's cell, or none if the row has no such cell."""
    cell = row.values.get(role)
    return parse_token_ids([] if is_missing(cell) else parse_nested(cell), row.where, role, vocab_size)


def fit_pair(sides: Sides, where: str, options: EncodeOptions) -> Sides | None:
    """Truncate both sides. Return None, and count the reason, if nothing can be learnt from them."""
    chosen, rejected = (side.truncated(options.max_length) for side in sides)
    if np.array_equal(chosen.ids, rejected.ids):
        is_whole_equal = np.array_equal(sides[0].ids, sides[1].ids) and sides[0].omitted == sides[1].omitted
        options.notes.drop(_EQUAL if is_whole_equal else _EQUAL_WHEN_CUT, where)
        return None
    was_cut = bool(chosen.omitted[1] or rejected.omitted[1])
    if not len(chosen.target_positions) or not len(rejected.target_positions):
        if was_cut:
            options.notes.drop(_NO_ANSWER_WHEN_CUT, where)
        return None
    options.notes.add(_CUT, where, was_cut)
    return chosen, rejected


def _encode_dialogues(
    row: Row, dialogues: DialogueEncoder, as_chat: bool, side_options: list[EncodeOptions]
) -> EncodedPair | None:
    """Read each answer with the row's prompt, as `causal_lm` reads a chosen one."""
    read: list[Any] = []
    for role, options in zip(ANSWER_ROLES, side_options, strict=True):
        read.append(read_dialogue(row, as_chat, options.notes, answer_role=role))
    if not isinstance(read[0], PlainCompletion):
        read = _label_differing_answers(read[0], read[1], row.where, side_options[0].notes)
    chosen, rejected = (
        dialogues.encode(each, row.where, options) for each, options in zip(read, side_options, strict=True)
    )
    if chosen is None or rejected is None:
        return None
    return EncodedPair((Side.of(chosen), Side.of(rejected)), chosen.prompt, chosen.answer.strip())


def _label_differing_answers(
    chosen: Conversation, rejected: Conversation, where: str, notes: NoteCounts
) -> list[Conversation]:
    """Return the two chats with labels on the answers that follow their common prompt, and on no earlier ones."""
    chats = (chosen, rejected)
    first_learnt = [next((i for i, turn in enumerate(chat.turns) if turn.is_learnt), len(chat.turns)) for chat in chats]
    start = max(first_learnt)
    for index, turns in enumerate(zip(chosen.turns[:start], rejected.turns[:start], strict=False)):
        if replace(turns[0], is_learnt=False) != replace(turns[1], is_learnt=False):
            notes.add(_OTHER_PROMPTS, where, any(turn.role != ASSISTANT for turn in turns))
            start = index
            break

    labelled = []
    for chat, own_start in zip(chats, first_learnt, strict=True):
        relabelled = []
        for index, turn in enumerate(chat.turns):
            is_answer = turn.is_learnt or (turn.role == ASSISTANT and index < own_start)
            relabelled.append(replace(turn, is_learnt=is_answer and index >= start))
        labelled.append(replace(chat, turns=tuple(relabelled)))
    return labelled


def _encode_whole_texts(row: Row, dialogues: DialogueEncoder, side_options: list[EncodeOptions]) -> EncodedPair:
    """Tokenize two texts that each hold the prompt, which is then the tokens that both begin with."""
    encoded = []
    for role, (tokenizer, max_length, _, notes) in zip(ANSWER_ROLES, side_options, strict=True):
        text = as_text(row.values[role], row.where, role)
        ids, omitted = dialogues.plain.encode_text(text, tokenizer, max_length, row.where, notes)
        encoded.append((np.array(ids), omitted))
    shared = count_shared_tokens(encoded[0][0], encoded[1][0])
    side_options[0].notes.add(_NO_PROMPT, row.where, shared <= len(dialogues.plain.prefix))
    prompt_length = min(shared, *(len(ids) - 1 for ids, _ in encoded))
    chosen, rejected = (
        Side.join(ids[:prompt_length], ids[prompt_length:])._replace(omitted=(omitted, omitted))
        for ids, omitted in encoded
    )
    return EncodedPair((chosen, rejected))
