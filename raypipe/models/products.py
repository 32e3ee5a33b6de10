"""Matrix products, through the library that is fastest on this processor. None of this is seen by autograd."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_LEAST_WORK = 1 << 23  # multiplications. oneDNN builds a kernel for each new shape, which a small product never repays.
_TILE_ELEMENTS = 1 << 22


@cache
def uses_onednn() -> bool:
    """Whether large float32 products go to oneDNN. On AMD's AVX-512 cores, torch's MKL runs at half its speed.

    This depends on the processor alone, never on a timing, so that a run repeats bit for bit.
    """
    wanted = os.environ.get("RAYPIPE_ONEDNN")
    if wanted == "0" or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    if wanted == "1":
        return True
    processor = Path("/proc/cpuinfo")
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and processor.exists() and "AuthenticAMD" in processor.read_text()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`."""
    if _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return left @ right if bias is None else torch.addmm(bias, left, right)


def add_product(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """`weight.grad += left @ right`. The factors may be in half precision."""
    if left.dtype is weight.dtype and not _suits_onednn(left, right):
        if weight.grad is None:
            weight.grad = torch.mm(left, right, out=gradient_room(weight))
        else:
            weight.grad.addmm_(left, right)
        return
    # These products can't add in place. A tile at a time, their results stay small.
    keep = Tensor.add_
    if weight.grad is None:
        weight.grad, keep = gradient_room(weight), Tensor.copy_  # type: ignore[assignment]
    rows = max(1, _TILE_ELEMENTS * (16 if weight.is_cuda else 1) // right.shape[1])
    for total, part in zip(weight.grad.split(rows), left.split(rows), strict=True):
        keep(total, product(part, right))


def recycle_gradients(weights: Iterable[Tensor]) -> None:
    """Keep a step's gradients as room for the next one's. Allocated afresh, they would fragment a CPU's heap."""
    for weight in weights:
        if weight.is_cpu and weight.grad is not None and "_spare" in vars(weight):
            vars(weight)["_spare"] = weight.grad


def gradient_room(weight: Tensor) -> Tensor:
    """A tensor of the weight's form, with any content."""
    spare, vars(weight)["_spare"] = vars(weight).get("_spare"), None
    return torch.empty_like(weight) if spare is None else spare


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    dense = right.is_contiguous() or right.T.is_contiguous()
    large = left.numel() * right.shape[1] >= _LEAST_WORK
    return large and dense and left.is_cpu and left.dtype is torch.float32 and uses_onednn()
