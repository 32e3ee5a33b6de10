"""Attention on packed rows, which does no work between one example and another.

For such rows transformers builds a mask of every pair of tokens. Here it gets a `PackedMask` instead, and attention is
taken over one piece of a row at a time. A piece is one example, which then needs no mask, or a few short ones.

This file reads the closures of transformers' mask functions. With any other closure, the mask is built as usual.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from raypipe.models import long_attention
from raypipe.models.long_attention import LazyMask, build_mask_part

MAX_SHARED_LENGTH = 128
"""Examples share a piece while they have no more tokens together, since each piece costs a few kernel calls."""


class RowPiece(NamedTuple):
    """Consecutive tokens of a packed row, none of which attends to a token outside them."""

    length: int
    get_mask: Callable[[], Tensor] | None
    """Returns their mask, or is None if their attention is plainly causal."""


class PackedMask(LazyMask):
    """The mask of packed rows, with the pieces of each row."""

    pieces: list[list[RowPiece]]


def make_packed_mask(
    original: Callable[..., Any], get_on_host: Callable[[Tensor], Tensor], options: dict[str, Any], is_sdpa: bool
) -> PackedMask | None:
    """Return what `original(**options)` does as a `PackedMask`, or None if that is no mask of packed rows."""
    parts = _read_closure(options.get("mask_function"), "mask_functions") or (None,)
    sequence_ids = _read_closure(parts[-1], "packed_sequence_mask")
    if sequence_ids is None or options.get("attention_mask") is not None:
        return None

    # The other part applies a pattern to the positions within each example. With `use_vmap`, it is the model's own.
    pattern = None if options.get("use_vmap") else _read_closure(parts[0], "mask_function")
    max_unmasked_length = 0
    if is_sdpa and pattern is masking_utils.causal_mask_function:
        max_unmasked_length = options["q_length"]
    elif is_sdpa and pattern is not None:
        max_unmasked_length = options.get("local_size", 1) - 1

    def build_piece_mask(row: int, start: int, length: int) -> Tensor:
        def build_rows(first: int, end: int) -> Tensor:
            keys = {"kv_offset": start, "kv_length": length}
            return build_mask_part(original, options | keys, start + first, start + end)[row : row + 1]

        if length > long_attention.MAX_WHOLE_LENGTH:
            return LazyMask(build_rows, length)
        return build_rows(0, length)

    mask = PackedMask(partial(build_mask_part, original, options), options["q_length"])
    mask.pieces = []
    for row, row_ids in enumerate(get_on_host(sequence_ids)):
        pieces = []
        start = 0
        for lengths in _group_short_examples(row_ids.unique_consecutive(return_counts=True)[1].tolist()):
            get_mask = None
            if len(lengths) > 1 or lengths[0] > max_unmasked_length:
                get_mask = cache(partial(build_piece_mask, row, start, sum(lengths)))
            pieces.append(RowPiece(sum(lengths), get_mask))
            start += sum(lengths)
        mask.pieces.append(pieces)
    return mask


def _read_closure(function: Any, name: str) -> Any:
    """Return the variable `name` that a nested function takes from the one around it, or None."""
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    if name not in names:
        return None
    return function.__closure__[names.index(name)].cell_contents


def _group_short_examples(lengths: Sequence[int]) -> list[list[int]]:
    """Return the lengths of the examples in each piece of a row."""
    groups: list[list[int]] = []
    for length in lengths:
        if groups and sum(groups[-1]) + length <= MAX_SHARED_LENGTH:
            groups[-1].append(length)
        else:
            groups.append([length])
    return groups


def attend_in_pieces(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: PackedMask
) -> Tensor:
    """Return attention's output as [row, query, head, value], from `attend(query, key, value, mask)` on each piece."""
    pieces = [piece for row in mask.pieces for piece in row]
    lengths = [piece.length for piece in pieces]
    # The pieces are split off in the layout of the projections' outputs, so their gradients are joined in it too.
    queries, keys, values = (tensor.transpose(1, 2).flatten(0, 1).split(lengths) for tensor in (query, key, value))
    outputs = []
    for piece, *tensors in zip(pieces, queries, keys, values, strict=True):
        piece_mask = None if piece.get_mask is None else piece.get_mask()
        outputs.append(attend(*(tensor[None].transpose(1, 2) for tensor in tensors), piece_mask))
    return torch.cat(outputs, dim=1).view(len(query), query.shape[2], *outputs[0].shape[2:])
