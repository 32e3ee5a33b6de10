"""The rows of `kto`: an answer with a verdict on it, and the other row's answer that its prompt is also given."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from raypipe.data.cells import as_text, is_missing
from raypipe.data.examples import Example
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.notes import Note, NoteCounts
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError
from raypipe.tasks.chat.conversation import USER, Conversation
from raypipe.tasks.chat.layouts import (
    COMPLETION_ROLE,
    CONTEXT_ROLES,
    INPUT_ROLE,
    LABEL_ROLE,
    MESSAGES_ROLE,
    PROMPT_ROLE,
)
from raypipe.tasks.chat.messages import as_flag
from raypipe.tasks.preference.sides import Side, make_example

FEEDBACK_FORMATS = (
    replace(RowFormat.parse("completion_ids", LABEL_ROLE, optional=["prompt_ids"]), is_suggested=False),
    RowFormat.parse(MESSAGES_ROLE, LABEL_ROLE, optional=CONTEXT_ROLES),
    RowFormat.parse("prompt=user", "completion=assistant", LABEL_ROLE, optional=CONTEXT_ROLES),
    RowFormat.parse(PROMPT_ROLE, COMPLETION_ROLE, LABEL_ROLE, optional=[*CONTEXT_ROLES, INPUT_ROLE]),
)
VERDICT_COLUMN = "is_desirable"
_BLOCK_ROWS = 1024
"""Rows swap answers within blocks of this many, so that no more are held at once."""

NO_ANSWER_WHEN_CUT = Note(
    "Dropped {count} in which the maximum length leaves nothing of the answer, first {where}. To keep them, raise "
    "data.max_length.",
    "row",
    is_warning=True,
)


def read_verdict(row: Row) -> bool | None:
    """Return whether the row's answer is desirable, or None if its label is blank."""
    if is_missing(row.values["label"]):
        return None
    label = as_text(row.values["label"], row.where, "label")
    verdict = as_flag(label)
    if verdict is None:
        raise ConfigError(
            f"{row.where}: the label is {label!r:.40}, but task=kto needs true or 1 for a desirable answer, and false "
            "or 0 for an undesirable one. Correct it, or set data.columns.label=NAME."
        )
    return verdict


def keep_last_answer(conversation: Conversation) -> Conversation:
    """Return the chat with labels only after the user's last message, since that is what the verdict is about."""
    start = max((index for index, turn in enumerate(conversation.turns) if turn.role == USER), default=0)
    earlier = [replace(turn, is_learnt=False) for turn in conversation.turns[:start]]
    return replace(conversation, turns=(*earlier, *conversation.turns[start:]))


def add_mismatched_answers(
    examples: Iterator[Example], max_length: int | None, shares_prompt: bool
) -> Iterator[Example]:
    """Yield the examples with a second side: each one's prompt, and the answer of another.

    The rows of a block pass their answers on along one cycle, in a fixed random order, since a file often has the
    answers to one prompt side by side.
    """
    block = list(islice(examples, _BLOCK_ROWS))
    while block:
        following = list(islice(examples, _BLOCK_ROWS))
        if len(following) == 1:  # it would have no other row
            block.append(following.pop())
        cycle = np.random.default_rng(0).permutation(len(block))
        partners = np.empty_like(cycle)
        partners[cycle] = np.roll(cycle, 1)
        for example, partner in zip(block, partners, strict=True):
            own = _get_own_side(example)
            mismatched = _swap_answer(own, _get_own_side(block[partner])).truncated(max_length)._replace(omitted=(0, 0))
            paired = make_example((own, mismatched), shares_prompt, example.metadata)
            yield paired._replace(columns={**paired.columns, VERDICT_COLUMN: example.columns[VERDICT_COLUMN]})
        block = following


def make_lone_example(side: Side, is_desirable: bool, metadata: object) -> Example:
    """Return the example of a row, which still lacks its second side."""
    columns = {"input_ids": side.ids, "labels": side.labels, VERDICT_COLUMN: np.array([is_desirable])}
    return Example(columns, len(side.ids), 0, 0, 1, untruncated=side.omitted, metadata=metadata)


def _get_own_side(example: Example) -> Side:
    ids, labels = example.columns["input_ids"], example.columns["labels"]
    assert ids is not None and labels is not None and example.untruncated is not None
    return Side(ids, labels, example.untruncated)


def _swap_answer(own: Side, other: Side) -> Side:
    """Return the prompt of `own` with the answer of `other`."""
    prompt_length, other_start = own.target_positions[0], other.target_positions[0]
    ids = np.concatenate([own.ids[:prompt_length], other.ids[other_start:]])
    return Side(ids, np.concatenate([np.full(prompt_length, IGNORE_INDEX), other.labels[other_start:]]))


def count_verdicts(examples: Iterator[Example], notes: NoteCounts) -> Iterator[Example]:
    """Yield the examples, and then note how many are desirable and how many are not."""
    desirable = total = 0
    for example in examples:
        desirable += bool(example.columns[VERDICT_COLUMN])
        total += 1
        yield example
    if 0 < desirable < total:
        notes.add(
            Note(f"{desirable:,} of the {{count}} are desirable, and {total - desirable:,} are not.", "row"), "", total
        )
    else:
        kind, other = ("desirable", "undesirable") if desirable else ("undesirable", "desirable")
        text = f"The feedback is of only one kind: {{count}} {kind} and none {other}. KTO learns best from both."
        notes.add(Note(text, "row", is_warning=True), "", total)
