"""Replacing the functions of transformers that choose attention's mask and kernel, and the experts' product.

The replacements act only in a thread that is inside `override_transformers`. Any other code in the process gets
transformers' own functions. This file relies on private names of transformers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, masking_utils
from transformers.integrations import moe, sdpa_attention

from raypipe.models.attention import HostMasks, can_share_keys
from raypipe.models.attention_calls import choose_attention, make_mask
from raypipe.ops.experts import grouped_linear, grouped_product

_Function = Callable[..., Any]
_current_masks: ContextVar[HostMasks | None] = ContextVar("current_masks", default=None)


@contextmanager
def override_transformers(masks: HostMasks) -> Iterator[None]:
    """Use the replacements within this block, which is one forward pass on the inputs of `masks`."""
    token = _current_masks.set(masks)
    try:
        yield
    finally:
        _current_masks.reset(token)


def is_overridden() -> bool:
    """Return whether this thread is inside `override_transformers`."""
    return _current_masks.get() is not None


def get_on_host(tensor: Tensor) -> Tensor:
    """Return a tensor's values on the host, if possible from the copy that the current forward pass has there."""
    masks = _current_masks.get()
    return tensor.cpu() if masks is None else masks.get_on_host(tensor)


def _make_replaceable(original: _Function, get_replacement: Callable[[HostMasks], _Function]) -> _Function:
    """Return a function that calls `original` or its replacement, which is given the original as its first argument."""

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        masks = _current_masks.get()
        if masks is None:
            return original(*args, **kwargs)
        return get_replacement(masks)(original, *args, **kwargs)

    return call


def _wrap(owner: Any, name: str, get_replacement: Callable[[HostMasks], _Function]) -> None:
    setattr(owner, name, _make_replaceable(getattr(owner, name), get_replacement))


def _wrap_mask_function(implementation: str) -> None:
    functions = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    is_sdpa = implementation == "sdpa"
    replaceable = _make_replaceable(functions[implementation], lambda masks: partial(make_mask, masks, is_sdpa))
    functions.register(implementation, replaceable)


@cache
def override_function(owner: Any, name: str, replacement: _Function) -> None:
    """Replace one more function during forward passes. `replacement` is given the original as its first argument."""
    _wrap(owner, name, lambda masks: replacement)


_wrap_mask_function("sdpa")
_wrap_mask_function("eager")
_wrap(AttentionInterface, "get_interface", lambda masks: choose_attention)
_wrap(masking_utils, "_preprocess_mask_arguments", lambda masks: masks.prepare_arguments)
_wrap(masking_utils, "_ignore_causal_mask_sdpa", lambda masks: masks.can_omit_causal_mask)
_wrap(masking_utils, "_ignore_bidirectional_mask_sdpa", lambda masks: masks.can_omit_bidirectional_mask)
_wrap(masking_utils, "find_packed_sequence_indices", lambda masks: masks.find_packed_sequences)
_wrap(sdpa_attention, "use_gqa_in_sdpa", lambda masks: can_share_keys)
_wrap(moe, "_grouped_mm", lambda masks: grouped_product)
_wrap(moe, "_grouped_linear", lambda masks: grouped_linear)
