"""Attention on long rows, in memory that grows with their length and not with its square.

torch's fused kernels need no such memory, unless they are given a mask: for a sliding window or for padding.
Some models also compute all their scores themselves. In both cases attention is taken here for a chunk of
queries at a time, and again in the backward pass. The mask is a `LazyMask`, of which only that chunk's rows are built.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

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
    if args or options.get("q_length", 0) <= MAX_WHOLE_LENGTH:
        return original(*args, **options)
    try:
        return original(*args, **options | {"mask_function": _refuse_to_build})
    except _MaskIsNeeded:
        pass

    return LazyMask(partial(build_mask_part, original, options), options["q_length"])


def build_mask_part(original: Callable[..., Tensor | None], options: dict[str, Any], start: int, end: int) -> Tensor:
    """Return the mask of `original(**options)` for the queries from `start` to just before `end`."""
    rows = {"q_length": end - start, "q_offset": options.get("q_offset", 0) + start}
    mask = original(**options | rows | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    assert mask is not None
    return mask


class AttentionCall(NamedTuple):
    """A call of an attention function of transformers, without its query, key, value and mask."""

    function: Callable[..., Any]
    is_sdpa: bool
    module: Any
    others: tuple[Any, ...]
    """The positional arguments after the mask."""
    options: dict[str, Any]

    def run(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Any:
        """Return the output as [row, query, head, value], and perhaps the weights."""
        return self.function(self.module, query, key, value, mask, *self.others, **self.options)

    @property
    def is_causal(self) -> bool:
        """Whether it hides later keys when it has no mask."""
        is_causal = self.options.get("is_causal")
        return self.is_sdpa and bool(getattr(self.module, "is_causal", True) if is_causal is None else is_causal)

    @property
    def has_own_bias(self) -> bool:
        """Whether another of its arguments may have a value for each pair of positions."""
        return any(isinstance(value, Tensor) and value.ndim > 2 for value in (*self.others, *self.options.values()))


def attend_in_chunks(call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor | None:
    """Return the output of `call`, or None if chunks would save no memory or can't be used."""
    if query.shape[2] <= MAX_WHOLE_LENGTH:
        return None
    # A CPU's fused kernel has no dropout, and one size for all heads.
    is_fused = call.is_sdpa and not (query.is_cpu and (call.options.get("dropout") or key.shape[-1] != value.shape[-1]))
    chunk_length = FUSED_CHUNK_LENGTH if is_fused else UNFUSED_CHUNK_LENGTH
    has_other_mask = mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 4)
    if (is_fused and mask is None) or query.shape[2] <= chunk_length or call.has_own_bias or has_other_mask:
        return None

    def attend_chunk(start: int, queries: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows = _get_mask_rows(mask, start, start + queries.shape[2])
        if rows is None and call.is_causal:
            positions = torch.arange(key.shape[2], device=key.device)
            rows = (positions[start : start + queries.shape[2], None] >= positions)[None, None]
        output: Tensor = call.run(queries, key, value, rows)[0]
        return output

    outputs = []
    for index, queries in enumerate(query.split(chunk_length, dim=2)):
        outputs.append(checkpoint(attend_chunk, index * chunk_length, queries, key, value, use_reentrant=False))
    return torch.cat(outputs, dim=1)


def _get_mask_rows(mask: Tensor | None, start: int, end: int) -> Tensor | None:
    if isinstance(mask, LazyMask) and mask.whole is None:
        return mask.build_rows(start, end)
    if mask is None or mask.shape[2] == 1:
        return mask
    return mask[:, :, start:end]
