"""Attention on a row in which the two sequences of each pair share the tokens that they begin with.

The row holds each pair as its first sequence and then the rest of its second, with the positions that those tokens have
in their own sequences. All layers but attention take a token at a time, so they do a prompt's work once. For attention
the queries, keys and values are gathered back into whole sequences, padded on the right.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raypipe.models import long_attention
from raypipe.models.long_attention import LazyMask, build_mask_part
from raypipe.models.packed_attention import MAX_SHARED_LENGTH


class SharedPrompts(NamedTuple):
    """Where the sequences of such a row lie."""

    blocks: tuple[tuple[int, int], ...]
    """The number of sequences and their padded length, for each call of attention."""
    gather_index: Tensor
    """For each token of those blocks, its place in the row."""
    scatter_index: Tensor
    """For each token of the row, one of its places in the blocks."""

    @staticmethod
    def of(pairs: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> "SharedPrompts":
        """Return the layout, given the place in the row of each token of each pair's sequences.

        The short pairs make one block, and each other pair has its own.
        """
        short = [places for pair in pairs if max(map(len, pair)) <= MAX_SHARED_LENGTH for places in pair]
        groups = [list(pair) for pair in pairs if max(map(len, pair)) > MAX_SHARED_LENGTH] + [short] * bool(short)
        blocks = tuple((len(group), max(map(len, group))) for group in groups)
        padded = []
        for group, (_, width) in zip(groups, blocks, strict=True):
            padded += [np.pad(places, (0, width - len(places)), constant_values=-1) for places in group]
        gather_index = np.concatenate(padded)
        places, first_uses = np.unique(gather_index, return_index=True)
        # The padding repeats the first token. No real token attends to it, and its output is never read.
        return SharedPrompts(blocks, torch.tensor(gather_index.clip(0)), torch.tensor(first_uses[places >= 0]))


class SharedPromptMask(LazyMask):
    """Stands for the mask of such a row. Only `attend_in_blocks` can use it."""

    shared_prompts: SharedPrompts
    get_block_mask: Callable[[int, int], Tensor | None]
    """Returns the mask for a number of sequences of one length, or None if their attention is plainly causal."""


def make_shared_prompt_mask(
    original: Callable[..., Any], layout: SharedPrompts, options: dict[str, Any]
) -> SharedPromptMask:
    """Return a mask that applies the pattern of `original(**options)` within each sequence."""

    def make_block_mask(rows: int, width: int) -> Tensor | None:
        block = {"batch_size": rows, "q_length": width, "kv_length": width, "attention_mask": None}
        return long_attention.make_mask(original, **options | block)

    mask = SharedPromptMask(partial(build_mask_part, original, options), options["q_length"])
    mask.shared_prompts = layout
    mask.get_block_mask = cache(make_block_mask)
    return mask


def attend_in_blocks(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: SharedPromptMask
) -> Tensor:
    """Return attention's output as [row, query, head, value], from `attend(query, key, value, mask)` on each block."""
    blocks, gather_index, scatter_index = mask.shared_prompts
    sizes = [rows * width for rows, width in blocks]
    queries, keys, values = (
        tensor.transpose(1, 2).flatten(0, 1).index_select(0, gather_index).split(sizes)
        for tensor in (query, key, value)
    )
    outputs = []
    for block, *tensors in zip(blocks, queries, keys, values, strict=True):
        output = attend(
            *(tensor.unflatten(0, block).transpose(1, 2) for tensor in tensors), mask.get_block_mask(*block)
        )
        outputs.append(output.flatten(0, 1))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, scatter_index)[None]
