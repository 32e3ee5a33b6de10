"""Attention on long rows, in memory that grows with their length and not with its square.

torch's fused kernels need no such memory, unless they are given a mask: for a sliding window, for packed rows or for
padding. Some models also compute all their scores themselves. In both cases attention is taken here for a chunk of
queries at a time, and again in the backward pass. The mask is a `LazyMask`, of which only that chunk's rows are built.

models/overrides.py puts these functions in the place of transformers' own, which each takes as its first argument.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

MAX_WHOLE_LENGTH = 1024
"""Rows up to this length are left to transformers."""
FUSED_CHUNK_LENGTH = 2048
"""The number of queries in a chunk, if only their mask is held."""
UNFUSED_CHUNK_LENGTH = 256
"""The same if their scores are held, for every head."""

_MASK_POSITION = 4  # among the arguments of an attention function: the module, query, key, value and mask


class LazyMask(Tensor):
    """An attention mask that is built a few rows at a time. Any use as a tensor builds all of it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    build_rows: Callable[[int, int], Tensor]
    """Returns the mask for the queries from one position to just before another."""
    whole: Tensor | None

    @staticmethod
    def __new__(cls: type["LazyMask"], build_rows: Callable[[int, int], Tensor], length: int) -> "LazyMask":
        row = build_rows(0, 1)
        shape = (*row.shape[:2], length, row.shape[3])
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=row.dtype, device=row.device)
        mask.build_rows = build_rows
        mask.whole = None
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask({tuple(self.shape)}, {self.dtype})"

    def materialize(self) -> Tensor:
        """Return the whole mask. It is built only once."""
        if self.whole is None:
            self.whole = self.build_rows(0, self.shape[2]).contiguous()
        return self.whole

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs or {}))
        return op(*args, **kwargs)


class _MaskIsNeeded(BaseException):
    """Leaves transformers' code at the point where it begins to build a mask."""


def _refuse_to_build(*indices: Tensor) -> NoReturn:
    raise _MaskIsNeeded


def make_mask(original: Callable[..., Tensor | None], *args: Any, **options: Any) -> Tensor | None:
    """Return what `original` does, but as a `LazyMask` if that is a mask for long rows."""
    if options.get("q_length", 0) <= MAX_WHOLE_LENGTH:
        return original(*args, **options)
    try:
        return original(*args, **options | {"mask_function": _refuse_to_build})
    except _MaskIsNeeded:
        pass

    def build_rows(start: int, end: int) -> Tensor:
        rows = {"q_length": end - start, "q_offset": options.get("q_offset", 0) + start}
        mask = original(*args, **options | rows | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        assert mask is not None
        return mask

    return LazyMask(build_rows, options["q_length"])


def choose_attention(original: Callable[..., Any], interface: Any, attn_implementation: str, *args: Any) -> Any:
    """Return the attention function that `original` does, made to take long rows in chunks."""
    attend = original(interface, attn_implementation, *args)
    if attn_implementation not in ("sdpa", "eager"):
        return attend
    return partial(_attend_in_chunks, attend, attn_implementation == "sdpa")


def _attend_in_chunks(attend: Callable[..., Any], is_sdpa: bool, *args: Any, **kwargs: Any) -> Any:
    """Call an attention function of transformers, which returns [row, query, head, value] and perhaps the weights."""
    if len(args) < _MASK_POSITION or args[1].ndim != 4 or args[1].shape[2] <= MAX_WHOLE_LENGTH:
        return attend(*args, **kwargs)
    module, query, key, value = args[:_MASK_POSITION]
    options = dict(kwargs)
    mask = args[_MASK_POSITION] if len(args) > _MASK_POSITION else options.pop("attention_mask", None)
    others = args[_MASK_POSITION + 1 :]

    # A CPU's fused kernel has no dropout, and one size for all heads.
    is_fused = is_sdpa and not (query.is_cpu and (kwargs.get("dropout") or key.shape[-1] != value.shape[-1]))
    chunk_length = FUSED_CHUNK_LENGTH if is_fused else UNFUSED_CHUNK_LENGTH
    has_own_bias = any(isinstance(option, Tensor) and option.ndim > 2 for option in (*others, *options.values()))
    has_other_mask = mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 4)
    if (is_fused and mask is None) or query.shape[2] <= chunk_length or has_own_bias or has_other_mask:
        if isinstance(mask, LazyMask):
            mask = mask.materialize()
        return attend(module, query, key, value, mask, *others, **options)

    is_causal = options.get("is_causal")
    is_causal = is_sdpa and (getattr(module, "is_causal", True) if is_causal is None else is_causal)

    def attend_chunk(start: int, queries: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows = _get_mask_rows(mask, start, start + queries.shape[2])
        if rows is None and is_causal:
            positions = torch.arange(key.shape[2], device=key.device)
            rows = (positions[start : start + queries.shape[2], None] >= positions)[None, None]
        output: Tensor = attend(module, queries, key, value, rows, *others, **options)[0]
        return output

    outputs = []
    for index, queries in enumerate(query.split(chunk_length, dim=2)):
        outputs.append(checkpoint(attend_chunk, index * chunk_length, queries, key, value, use_reentrant=False))
    return torch.cat(outputs, dim=1), None


def _get_mask_rows(mask: Tensor | None, start: int, end: int) -> Tensor | None:
    if isinstance(mask, LazyMask) and mask.whole is None:
        return mask.build_rows(start, end)
    if mask is None or mask.shape[2] == 1:
        return mask
    return mask[:, :, start:end]
