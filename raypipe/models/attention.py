"""Choosing attention's mask and kernel without asking the device.

Before it builds a mask, transformers asks whether the `attention_mask` is all ones, and whether the `position_ids`
restart. Each answer makes the host wait for a GPU. `HostMasks` has transformers put the same questions to the host's
copy of those inputs. A tensor that the model made or changed has no such copy, and is still read on the device.

The model always gets its `attention_mask`, which it may also use for positions, pooling or a router's loss.

models/overrides.py puts these functions in the place of transformers' own, which each takes as its first argument.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypipe.models.shared_prompts import SharedPrompts
from raypipe.ops.layers import arithmetic_dtype

_FLASH_MIN_CAPABILITY = (8, 0)
_FLASH_MAX_HEAD_SIZE = 192
"""Flash attention trains with larger heads only on some cards."""


class _MirroredTensor(NamedTuple):
    """A tensor that the model has, with a tensor on the host that holds the same values."""

    tensor: Tensor
    version: int
    """The tensor's version counter when the two were equal. A change in place raises it."""
    on_host: Tensor
    is_skippable: bool
    """Whether it is a padding mask that causal attention can do without."""


class HostMasks:
    """Answers transformers' questions about the inputs of one forward pass.

    `inputs` are the model's copies of `host_inputs`. The other arguments are those of their `MicroBatch`.
    """

    def __init__(
        self,
        host_inputs: Mapping[Any, Any],
        inputs: Mapping[Any, Any],
        padding_is_unread: bool,
        shared_prompts: SharedPrompts | None,
    ) -> None:
        self.shared_prompts = shared_prompts
        self._mirrored: list[_MirroredTensor] = []
        for name, tensor in inputs.items():
            if type(tensor) is Tensor and tensor.ndim == 2:
                is_skippable = padding_is_unread and name == "attention_mask"
                self._mirrored.append(_MirroredTensor(tensor, tensor._version, host_inputs[name], is_skippable))

    def prepare_arguments(
        self,
        original: Callable[..., Any],
        config: Any,
        inputs_embeds: Any,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Let transformers convert the padding mask to booleans, and do the same to the host's copy."""
        prepared = original(config, inputs_embeds, attention_mask, *args, **kwargs)
        has_exited_early, boolean_mask = prepared[:2]
        mask = self._find(attention_mask)
        if mask is not None and not has_exited_early:
            on_host = mask.on_host.bool()
            self._mirrored.append(_MirroredTensor(boolean_mask, boolean_mask._version, on_host, mask.is_skippable))
        return prepared

    def can_omit_causal_mask(
        self, original: Callable[..., bool], padding_mask: Any, q_length: int, kv_length: int, *args: Any, **kwargs: Any
    ) -> bool:
        """Return whether causal attention needs no mask.

        Padding on the right comes after every real token of its row, so causal attention hides it anyway. Only the
        padding's own outputs differ. transformers still decides about sliding windows, chunks and packed rows.
        """
        mask = self._find(padding_mask)
        if mask is not None:
            padding_mask = mask.on_host
            if mask.is_skippable and q_length == kv_length == padding_mask.shape[1]:
                padding_mask = None
        return original(padding_mask, q_length, kv_length, *args, **kwargs)

    def can_omit_bidirectional_mask(
        self, original: Callable[..., bool], padding_mask: Any, *args: Any, **kwargs: Any
    ) -> bool:
        """Return whether an encoder's attention, or the attention to its output, needs no mask."""
        mask = self._find(padding_mask)
        if mask is not None:
            padding_mask = mask.on_host
        return original(padding_mask, *args, **kwargs)

    def find_packed_sequences(self, original: Callable[[Tensor], Tensor | None], position_ids: Tensor) -> Tensor | None:
        """Return the index of each token's sequence within its row, or None if every row is one sequence."""
        positions = self._find(position_ids)
        if positions is None or position_ids.is_cpu:
            return original(position_ids)
        sequence_ids = original(positions.on_host)
        if sequence_ids is None:
            return None
        on_device = sequence_ids.pin_memory().to(position_ids.device, non_blocking=True)
        self._mirrored.append(_MirroredTensor(on_device, on_device._version, sequence_ids, is_skippable=False))
        return on_device

    def get_on_host(self, tensor: Tensor) -> Tensor:
        """Return a tensor's values on the host. Unless it is one of the inputs, that waits for the device."""
        mirrored = self._find(tensor)
        return tensor.cpu() if mirrored is None else mirrored.on_host

    def _find(self, tensor: Any) -> _MirroredTensor | None:
        if type(tensor) is not Tensor:
            return None
        for mirrored in self._mirrored:
            if _is_same_or_whole_view(tensor, mirrored.tensor) and tensor._version == mirrored.version:
                return mirrored
        return None


def _is_same_or_whole_view(tensor: Tensor, other: Tensor) -> bool:
    """Return whether `tensor` is `other`, or a view that shows all of it unchanged, as GPT-2 makes of its mask."""
    if tensor is other:
        return True
    same_layout = tensor.shape == other.shape and tensor.stride() == other.stride()
    return tensor._base is other and tensor.dtype is other.dtype and same_layout


def can_share_keys(original: Callable[..., bool], attention_mask: Tensor | None, key: Tensor, value: Tensor) -> bool:
    """Return whether several query heads may share a key head in the kernel, so that no key has to be repeated.

    On a GPU the memory-efficient kernel can't do that. Where flash attention can't run either, torch would fall back
    to a kernel that holds all the attention scores.
    """
    if key.is_cuda:
        has_flash_attention = torch.cuda.get_device_capability(key.device) >= _FLASH_MIN_CAPABILITY
        if not has_flash_attention or not suits_flash_attention(key):
            return False
    return original(attention_mask, key, value)


def suits_flash_attention(key: Tensor) -> bool:
    """Return whether every card that has flash attention can train on such keys with it, if there is no mask."""
    is_half_precision = arithmetic_dtype(key) in (torch.bfloat16, torch.float16)
    return is_half_precision and key.shape[-1] <= _FLASH_MAX_HEAD_SIZE
