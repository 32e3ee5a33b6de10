"""An example of two token sequences, and the rows that such examples make in a micro-batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypipe.console.marked_text import TextSpan
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.labels import IGNORE_INDEX
from raypipe.models.shared_prompts import SharedPrompts
from raypipe.tasks.base import MicroBatch
from raypipe.tasks.chat.encoding import EncodedDialogue
from raypipe.tasks.common.decoding import decode_spans
from raypipe.tasks.common.token_task import length_through_last, pad_and_stack

SIDE_COLUMNS = dict.fromkeys(("input_ids", "labels", "second_ids", "second_labels"), np.int32)
"""The first side is stored as an example of `causal_lm` is."""


class Side(NamedTuple):
    """A prompt with one answer."""

    ids: Array
    labels: Array
    """The same ids within the answer, and -100 elsewhere."""
    omitted: tuple[int, int] = (0, 0)
    """How many more tokens and labels it had before it was truncated."""

    @staticmethod
    def join(prompt: Array, answer: Array) -> "Side":
        """Return the side in which all of `answer` is labelled."""
        return Side(np.concatenate([prompt, answer]), np.concatenate([np.full(len(prompt), IGNORE_INDEX), answer]))

    @staticmethod
    def of(dialogue: EncodedDialogue) -> "Side":
        """Return the side of a tokenized dialogue."""
        return Side(dialogue.input_ids, dialogue.labels, dialogue.omitted)

    @property
    def target_positions(self) -> Array:
        """The positions of the labelled tokens, without the first token, which nothing predicts."""
        return np.flatnonzero(self.labels[1:] != IGNORE_INDEX) + 1

    def truncated(self, max_length: int | None) -> "Side":
        """Return the first `max_length` tokens."""
        if max_length is None or len(self.ids) <= max_length:
            return self
        lost_labels = int((self.labels[max_length:] != IGNORE_INDEX).sum())
        omitted = (self.omitted[0] + len(self.ids) - max_length, self.omitted[1] + lost_labels)
        return Side(self.ids[:max_length], self.labels[:max_length], omitted)

    def through_last_label(self) -> "Side":
        """Return it without what a template puts after the answer, on which no log-probability depends."""
        length = length_through_last(self.labels != IGNORE_INDEX)
        return self if self.omitted[1] else Side(self.ids[:length], self.labels[:length])

    def show(self, title: str, tokenizer: Any | None) -> list[TextSpan]:
        """Return the text under a title, with the answer marked."""
        return [TextSpan(f"{title}:\n"), *decode_spans(self.ids, self.labels, tokenizer)]


Sides = tuple[Side, Side]


def count_shared_tokens(first: Array, second: Array) -> int:
    """Return how many tokens two sequences begin with alike."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def make_example(sides: Sides, shares_prompt: bool, metadata: Any) -> Example:
    """Return the example of two sides. Its length is that of the longer, or of all that the two don't share."""
    first, second = sides
    length = max(len(first.ids), len(second.ids))
    if shares_prompt:
        length = len(first.ids) + len(second.ids) - count_shared_tokens(first.ids, second.ids)
    target_count = len(first.target_positions) + len(second.target_positions)
    full_length = max(len(side.ids) + side.omitted[0] for side in sides)  # which `data.max_length` limits
    return Example(
        columns=dict(zip(SIDE_COLUMNS, (first.ids, first.labels, second.ids, second.labels), strict=True)),
        length=length,
        target_count=target_count,
        token_count=len(first.ids) + len(second.ids),
        label_count=1,
        truncated=bool(first.omitted[0] or second.omitted[0]),
        untruncated=(full_length, target_count + first.omitted[1] + second.omitted[1]),
        metadata=metadata,
    )


def read_sides(examples: ExampleTable, index: int) -> Sides:
    """Return the sides of a stored example."""
    ids, labels, second_ids, second_labels = examples.read_example(index, SIDE_COLUMNS).values()
    return Side(ids, labels), Side(second_ids, second_labels)


def list_by_side(pairs: Sequence[Sides]) -> list[Side]:
    """Return all first sides, and then all second ones. This is the order of a micro-batch's sequences."""
    return [first for first, _ in pairs] + [second for _, second in pairs]


def pad_sides(pairs: Sequence[Sides], pad_id: int) -> tuple[MicroBatch, list[Array]]:
    """Return inputs with a row for each side, and for each side the places of its tokens in the flattened rows."""
    sides = list_by_side(pairs)
    input_ids = pad_and_stack([side.ids for side in sides], pad_id)
    attention_mask = pad_and_stack([np.ones(len(side.ids)) for side in sides], 0)
    places = [row * input_ids.shape[1] + np.arange(len(side.ids)) for row, side in enumerate(sides)]
    inputs = {"input_ids": torch.from_numpy(input_ids), "attention_mask": torch.from_numpy(attention_mask)}
    return MicroBatch(inputs, {}), places


def share_prompts(pairs: Sequence[Sides]) -> tuple[MicroBatch, list[Array]]:
    """Return what `pad_sides` does, but with one row, in which the sides of a pair share the tokens they begin with."""
    ids, positions, places = [], [], []
    start = 0
    for first, second in pairs:
        shared = count_shared_tokens(first.ids, second.ids)
        ids += [first.ids, second.ids[shared:]]
        positions += [np.arange(len(first.ids)), np.arange(shared, len(second.ids))]
        own_places = start + np.arange(len(first.ids) + len(second.ids) - shared)
        places.append((own_places[: len(first.ids)], np.delete(own_places, slice(shared, len(first.ids)))))
        start += len(own_places)
    inputs = {
        "input_ids": torch.tensor(np.concatenate(ids), dtype=torch.int64)[None],
        "attention_mask": torch.ones(1, start, dtype=torch.int64),  # or transformers would look for packed examples
        "position_ids": torch.tensor(np.concatenate(positions))[None],
    }
    by_side = [first for first, _ in places] + [second for _, second in places]
    return MicroBatch(inputs, {}, shared_prompts=SharedPrompts.of(places)), by_side


def locate_targets(sides: Sequence[Side], places: Sequence[Array]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the places that predict the labelled tokens, those tokens, and a matrix of each side's among them.

    The matrix holds indices into the other two, and is padded with their length.
    """
    labelled = [side.target_positions for side in sides]
    positions = np.concatenate([own[found - 1] for own, found in zip(places, labelled, strict=True)])
    targets = np.concatenate([side.labels[found] for side, found in zip(sides, labelled, strict=True)])
    ends = np.cumsum([len(found) for found in labelled])
    spans = pad_and_stack(np.split(np.arange(len(targets)), ends[:-1]), len(targets))
    return torch.tensor(positions), torch.tensor(targets, dtype=torch.int64), torch.from_numpy(spans)
