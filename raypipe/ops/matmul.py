"""Matrix products, through the library that is fastest on this processor. None of this is seen by autograd."""

import os
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from raypipe.ops.cpu import new_grad_buffer

_LEAST_WORK = 1 << 23  # multiplications. oneDNN builds a kernel for each new shape, which a small product never repays.
_LEAST_WIDENED = 1 << 18
_TILE_ELEMENTS = 1 << 22
_MKL_COLUMNS = 1024  # with GPT-2's whole vocabulary at once, MKL takes a quarter longer
_PROBED_COLUMNS = 16
_LEAST_ZERO_SHARE = 0.04  # of the rows. Gathering the others costs about as much.


@cache
def fast_library() -> Literal["oneDNN", "OpenBLAS"] | None:
    """What beats torch's MKL at large float32 products. On AMD's AVX-512 cores oneDNN is twice as fast, and on its
    older ones NumPy's OpenBLAS is a tenth faster at wide products. That has a pool of threads of its own, which would
    fight torch's, so it serves only a stage with one thread, and is held to one itself.

    This never depends on a timing, so that a run repeats bit for bit.
    """
    wanted, processor = os.environ.get("RAYPIPE_ONEDNN"), Path("/proc/cpuinfo")
    is_amd = wanted != "0" and processor.exists() and "AuthenticAMD" in processor.read_text()
    if wanted == "1" or (is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return "oneDNN" if hasattr(torch.ops.mkldnn, "_linear_pointwise") else None
    if not is_amd or torch.get_num_threads() > 1:
        return None
    threadpool_limits(1, user_api="blas")
    return "OpenBLAS"


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`."""
    if _lacks_kernel(left, right):
        with torch.autocast("cpu", enabled=False):
            return matmul(left.float(), right.float(), None if bias is None else bias.float()).to(left.dtype)
    library, (inner, columns) = _library_for(left, right), right.shape
    if library == "oneDNN":
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    if library == "OpenBLAS" and columns > 2 * inner:
        result = left.new_empty(len(left), columns)
        with np.errstate(all="ignore"):
            np.matmul(left.detach().numpy(), right.detach().numpy(), out=result.numpy())
    elif _is_large(left, right) and columns > 16 * _MKL_COLUMNS:
        result = left.new_empty(len(left), columns)
        for some, part in zip(right.split(_MKL_COLUMNS, dim=1), result.split(_MKL_COLUMNS, dim=1), strict=True):
            torch.mm(left, some, out=part)
    else:
        return left @ right if bias is None else torch.addmm(bias, left, right)
    return result if bias is None else result.add_(bias)


def nonzero_rows(left: Tensor, right: Tensor) -> Tensor | None:
    """The rows of `left` that are not all zero, if it pays to leave the others out of `left @ right`.

    Padding has such gradients, and so has all but one token in a classifier's last block. A GPU would have to be
    waited for to learn which they are.
    """
    if not _is_large(left, right):
        return None
    is_kept = left[:, :_PROBED_COLUMNS].any(1)
    doubtful = (~is_kept).nonzero()[:, 0]
    if len(doubtful) < _LEAST_ZERO_SHARE * len(left):
        return None
    is_kept[doubtful] = left.index_select(0, doubtful).abs_().amax(1) != 0
    return is_kept.nonzero()[:, 0]


def accumulate_weight_grad(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """`weight.grad += left @ right`. The factors may be in half precision."""
    if left.dtype is weight.dtype and _library_for(left, right) != "oneDNN":
        if weight.grad is None:
            weight.grad = torch.mm(left, right, out=new_grad_buffer(weight))
        else:
            weight.grad.addmm_(left, right)
        return
    # These products can't add in place. A tile at a time, their results stay small.
    keep = Tensor.add_
    if weight.grad is None:
        weight.grad, keep = new_grad_buffer(weight), Tensor.copy_  # type: ignore[assignment]
    rows = max(1, _TILE_ELEMENTS * (16 if weight.is_cuda else 1) // right.shape[1])
    for total, part in zip(weight.grad.split(rows), left.split(rows), strict=True):
        keep(total, matmul(part, right))


def _is_large(left: Tensor, right: Tensor) -> bool:
    """And really computed, in float32 on a CPU."""
    is_large = left.is_cpu and left.dtype is torch.float32 and left.numel() * right.shape[1] >= _LEAST_WORK
    return is_large and not _is_traced()


def _library_for(left: Tensor, right: Tensor) -> str | None:
    return fast_library() if _is_large(left, right) and (right.is_contiguous() or right.T.is_contiguous()) else None


def _lacks_kernel(left: Tensor, right: Tensor) -> bool:
    """Without instructions for a half precision, torch takes up to a hundred times as long as in float32. It sums in
    float32 either way."""
    if not left.is_cpu or left.element_size() > 2 or left.numel() * right.shape[1] < _LEAST_WIDENED or _is_traced():
        return False
    has_kernel = getattr(torch.ops.mkldnn, f"_is_mkldnn_{'bf16' if left.dtype is torch.bfloat16 else 'fp16'}_supported")
    return not has_kernel()


def _is_traced() -> bool:
    """The planner counts torch's operations, on tensors whose values mean nothing."""
    return bool(torch._C._len_torch_dispatch_stack())
