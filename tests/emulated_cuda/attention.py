"""Whether a card would use flash attention. The emulated device itself always computes attention by the formula."""

import torch

_MAX_HEAD_SIZE = 256


def install():
    """Make `torch.backends.cuda.can_use_flash_attention` answer as on a card of compute capability 8.6."""
    torch._C._can_use_flash_attention = _can_use_flash_attention
    torch._C._is_flash_attention_available = lambda: True


def _can_use_flash_attention(params, debug=False):
    """The conditions for dense tensors in torch's aten/src/ATen/native/transformers/cuda/sdp_utils.cpp."""
    tensors = (params.query, params.key, params.value)
    if not torch.backends.cuda.flash_sdp_enabled() or params.attn_mask is not None:
        return False
    if not all(tensor.is_cuda and tensor.dim() == 4 and tensor.stride(-1) == 1 for tensor in tensors):
        return False
    if {tensor.dtype for tensor in tensors} not in ({torch.float16}, {torch.bfloat16}):
        return False

    batch, heads, length, head_size = params.query.shape
    key_batch, key_heads, key_length, key_head_size = params.key.shape
    if params.key.shape != params.value.shape or (batch, head_size) != (key_batch, key_head_size):
        return False
    if heads != key_heads and not (params.enable_gqa and heads % key_heads == 0):
        return False
    if length == 0 or key_length == 0 or (params.is_causal and length != key_length):
        return False
    if any(tensor.requires_grad for tensor in tensors) and head_size > 192:
        # This generation of cards has too little shared memory for most such backward passes.
        return 224 < head_size <= _MAX_HEAD_SIZE and params.dropout == 0
    return head_size <= _MAX_HEAD_SIZE
