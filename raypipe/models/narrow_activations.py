"""Keeping activations in 16 bits, when the weights and the arithmetic have no more.

Autocast leaves the residual stream in float32, because embeddings and norms return that. It is the stream that a
recomputed block keeps, and that crosses a cut. Here they return what they would in a model that is loaded in 16 bits.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.ops.layers import arithmetic_dtype
from raypipe.partition.graph import ModelGraph
from raypipe.partition.output_specs import map_leaves
from raypipe.partition.units import is_block_name, set_forward


def narrow_outputs(model: nn.Module, graph: ModelGraph) -> None:
    """Make the embeddings, the norms and the blocks return the dtype of autocast, while that is on."""
    blocks = {unit.module for unit in graph.units[:-1] if is_block_name(unit.module)}
    for name, module in model.named_modules():
        # Mamba and its relatives ask for a stream in float32, in any precision.
        is_block = name in blocks and not getattr(module, "residual_in_fp32", False)
        if is_block or isinstance(module, nn.Embedding):
            set_forward(module, _narrow(module.forward, only_if_widened=False))
        elif "Norm" in type(module).__name__:
            set_forward(module, _narrow(module.forward, only_if_widened=True))


def _narrow(forward: Callable[..., Any], only_if_widened: bool) -> Callable[..., Any]:
    """Return `forward` with its first output cast. With `only_if_widened`, a float32 input keeps it in float32."""

    @wraps(forward)
    def narrow_forward(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if only_if_widened and (not args or getattr(args[0], "dtype", torch.float32) is torch.float32):
            return output
        return map_leaves(output, _cast_first)

    return narrow_forward


def _cast_first(position: int, leaf: Any) -> Any:
    if position == 0 and isinstance(leaf, Tensor) and leaf.dtype is torch.float32:
        return leaf.to(arithmetic_dtype(leaf))
    return leaf
