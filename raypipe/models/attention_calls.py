"""Deciding how each call of attention is made: in the pieces of a row, in chunks, by our CPU kernel, or as it is.

models/overrides.py puts `make_mask` and `choose_attention` in the place of transformers' functions, which each takes
as its first argument.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from raypipe.errors import SplitError
from raypipe.models import long_attention
from raypipe.models.attention import HostMasks
from raypipe.models.long_attention import AttentionCall, LazyMask
from raypipe.models.packed_attention import PackedMask, attend_in_pieces, make_packed_mask
from raypipe.models.shared_prompts import SharedPromptMask, attend_in_blocks, make_shared_prompt_mask
from raypipe.ops import cpu_attention
from raypipe.ops.layers import arithmetic_dtype

_MASK_POSITION = 4  # among the arguments of an attention function: the module, query, key, value and mask


def make_mask(masks: HostMasks, is_sdpa: bool, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Return what `original` does, but as a lazy mask if the rows are packed or long, or share prompts."""
    if masks.shared_prompts is not None:
        return make_shared_prompt_mask(original, masks.shared_prompts, options)
    mask = None if args else make_packed_mask(original, masks.get_on_host, options, is_sdpa)
    if mask is None:
        return long_attention.make_mask(original, *args, **options)
    return mask


def choose_attention(original: Callable[..., Any], interface: Any, attn_implementation: str, *args: Any) -> Any:
    """Return a function with the results of the attention function that `original` returns."""
    function = original(interface, attn_implementation, *args)
    if attn_implementation not in ("sdpa", "eager"):
        return function
    return partial(_attend, function, attn_implementation == "sdpa")


def _attend(function: Callable[..., Any], is_sdpa: bool, *args: Any, **kwargs: Any) -> Any:
    """Stand for an attention function of transformers, which returns [row, query, head, value] and the weights."""
    if len(args) < _MASK_POSITION or args[1].ndim != 4:
        return function(*args, **kwargs)
    module, query, key, value = args[:_MASK_POSITION]
    options = dict(kwargs)
    mask = args[_MASK_POSITION] if len(args) > _MASK_POSITION else options.pop("attention_mask", None)
    call = AttentionCall(function, is_sdpa, module, args[_MASK_POSITION + 1 :], options)

    if isinstance(mask, SharedPromptMask):
        if mask.whole is not None or call.has_own_bias:
            raise SplitError("This model's attention can't share prompts. Set data.auto_pack=false.")
        return attend_in_blocks(partial(_attend_to_piece, call), query, key, value, mask), None

    # Dropout would draw other numbers for the pieces than it does for the whole rows.
    if isinstance(mask, PackedMask) and mask.whole is None and not call.has_own_bias and not options.get("dropout"):
        is_self_attention = len(mask) == len(query) == len(key) and query.shape[2] == key.shape[2] == mask.shape[2]
        if is_self_attention and call.is_causal == is_sdpa:
            return attend_in_pieces(partial(_attend_to_piece, call), query, key, value, mask), None

    output = _attend_our_way(call, query, key, value, mask)
    if output is not None:
        return output, None
    if isinstance(mask, LazyMask):
        return call.run(query, key, value, mask.materialize())
    return function(*args, **kwargs)


def _attend_to_piece(call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    output = _attend_our_way(call, query, key, value, mask)
    if output is None:
        output = call.run(query, key, value, mask.materialize() if isinstance(mask, LazyMask) else mask)[0]
    return output


def _attend_our_way(call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor | None:
    """Return attention's output, or None if a single call of transformers' function is the best way to get it."""
    options = call.options
    is_plain = not (call.others or call.has_own_bias or options.get("dropout") or options.get("softcap"))
    if mask is None and call.is_causal and is_plain:
        dtype = arithmetic_dtype(query)
        if cpu_attention.suits(query, key, value, dtype):
            return cpu_attention.causal_attention(query, key, value, options.get("scaling"), dtype)
    return long_attention.attend_in_chunks(call, query, key, value, mask)
