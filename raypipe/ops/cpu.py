"""The kernels and the reuse of memory that only a CPU needs. Callers test `tensor.is_cpu`, so no GPU comes here.

- A large matrix product goes to the library that is fastest on this processor.
- A product in half precision is computed in float32 if the processor has no instructions for it.
- A weight that has to be cast or unpacked for a product is converted a tile at a time.
- A backward product leaves out the rows whose gradient is zero.
- The memory of one step's gradients is reused for the next step's.

Autograd sees none of this.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from raypipe.ops.packed_weights import PackedWeight, as_plain

GRAD_TILE_ELEMENTS = 1 << 22
"""How much of a weight's gradient is computed at once, when the product can't be added in place."""
CACHED_ELEMENTS = 1 << 18
"""About how many float32 values fit in a core's cache."""

# oneDNN builds a kernel for each new shape, which a smaller product never repays.
_MIN_MULTIPLICATIONS_FOR_LARGE = 1 << 23
_MIN_MULTIPLICATIONS_TO_UPCAST = 1 << 18
# How much of a product is converted at once. Larger copies leave holes in the heap, and smaller ones are slow.
_CONVERTED_ELEMENTS = 1 << 19
_CONVERTED_ROWS = 512  # of the left factor, for which the right one is converted again
_MIN_CONVERTED_LINES = 128  # rows or columns of the right factor
# With GPT-2's whole vocabulary at once, MKL takes a quarter longer than with tiles of this width.
_MKL_TILE_COLUMNS = 1024
# With fewer zero rows than this, gathering the other rows costs about as much as it saves.
_MIN_ZERO_ROW_FRACTION = 0.04
# A row is searched in full for a nonzero element only if it begins with this many zeros.
_PROBED_COLUMNS = 16
# The attribute in which a weight keeps its last gradient for reuse.
_SPARE_GRAD = "_spare_grad"
_are_kernels_on = ContextVar("are_kernels_on", default=os.environ.get("RAYPIPE_CPU_KERNELS") != "0")
_SCRATCH_BYTES = 32 << 20
_scratch = threading.local()


def are_kernels_on() -> bool:
    """Return whether to use the kernels that a GPU has no use for. `RAYPIPE_CPU_KERNELS=0` turns them off."""
    return _are_kernels_on.get()


@contextmanager
def kernels_off() -> Iterator[None]:
    """Use torch's own kernels in this block, as the planner does when it counts for a GPU."""
    token = _are_kernels_on.set(False)
    try:
        yield
    finally:
        _are_kernels_on.reset(token)


def _may_choose_kernel() -> bool:
    return are_kernels_on() and not _is_being_traced()


@cache
def fast_library() -> Literal["oneDNN", "OpenBLAS"] | None:
    """Return the library that beats torch's MKL at large float32 products on this processor, if there is one.

    On AMD's AVX-512 cores oneDNN is twice as fast. On its older cores NumPy's OpenBLAS is a tenth faster at wide
    products. OpenBLAS has its own pool of threads, which would fight torch's, so it serves only a stage with one
    thread, and is limited to one thread itself.

    The choice never depends on a timing, so that a run repeats bit for bit. `RAYPIPE_ONEDNN=0` turns both libraries
    off, and `RAYPIPE_ONEDNN=1` asks for oneDNN on any processor.
    """
    override = os.environ.get("RAYPIPE_ONEDNN")
    if override == "0":
        return None
    cpuinfo = Path("/proc/cpuinfo")
    is_amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    if override == "1" or (is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return "oneDNN" if hasattr(torch.ops.mkldnn, "_linear_pointwise") else None
    if is_amd and torch.get_num_threads() == 1:
        threadpool_limits(1, user_api="blas")
        return "OpenBLAS"
    return None


def choose_library(left: Tensor, right: Tensor) -> str | None:
    """Return the library that should compute `left @ right`, or None for torch's default."""
    if _is_large_fp32(left, right) and (right.is_contiguous() or right.T.is_contiguous()):
        return fast_library()
    return None


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Return `left @ right + bias` in the dtype of `left`. `right` may have another, or be packed.

    The result may be written to `out`.
    """
    is_tiny = left.numel() * right.shape[1] < _MIN_MULTIPLICATIONS_TO_UPCAST
    if is_tiny and left.dtype is right.dtype and not isinstance(right, PackedWeight):
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)

    dtype = torch.float32 if _should_upcast(left, right) else left.dtype
    if left.dtype is right.dtype is dtype and not isinstance(right, PackedWeight):
        if out is not None and bias is None:
            return torch.mm(left, right, out=out)
        return _multiply(left, right, bias)

    bias = None if bias is None else bias.to(dtype)
    is_small = right.numel() * dtype.itemsize <= 4 * _CONVERTED_ELEMENTS
    with nullcontext() if dtype.itemsize == 2 else torch.autocast("cpu", enabled=False):
        if (is_small and (left.dtype is dtype or len(left) <= _CONVERTED_ROWS)) or _is_being_traced():
            return _multiply(left.to(dtype), as_plain(right, left.dtype).to(dtype), bias).to(left.dtype)

        product = left.new_empty(len(left), right.shape[1]) if out is None else out
        is_transposed = right.stride(1) != 1
        multiply = _multiply_by_columns if is_transposed else _multiply_by_rows
        rows = max(_CONVERTED_ROWS, _CONVERTED_ELEMENTS // max(right.shape))
        for left_rows, product_rows in zip(left.split(rows), product.split(rows), strict=True):
            multiply(left_rows, right, bias, dtype, product_rows)
        return product


def matmul_into_scratch(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Return what `matmul` does, in memory that the next call on this thread may overwrite.

    The allocator may give a block as large as the logits back to the system, and then has to fault it in again.
    """
    size = len(left) * right.shape[1] * left.element_size()
    if left.element_size() != 2 or size > _SCRATCH_BYTES or not _may_choose_kernel():
        return matmul(left, right, bias)
    if not hasattr(_scratch, "buffer"):
        _scratch.buffer = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
    return matmul(left, right, bias, out=_scratch.buffer[:size].view(left.dtype).view(len(left), right.shape[1]))


def _multiply_by_columns(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype, out: Tensor) -> None:
    """Compute a product in `dtype`, and convert a few columns of `right` at a time."""
    left = left.to(dtype)
    for columns, tile in _convert_in_tiles(right, 1, out.dtype):
        out[:, columns] = _multiply(left, tile.to(dtype), None if bias is None else bias[columns])


def _multiply_by_rows(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype, out: Tensor) -> None:
    """Compute a product in `dtype`, and convert a few rows of `right` at a time."""
    total = out.new_zeros(out.shape, dtype=torch.promote_types(dtype, torch.float32))
    for rows, tile in _convert_in_tiles(right, 0, out.dtype):
        left_part = left[:, rows].to(dtype)
        if total.dtype is dtype and choose_library(left_part, tile) != "oneDNN":
            total.addmm_(left_part, tile.to(dtype))
        else:
            total += _multiply(left_part.contiguous(), tile.to(dtype), None)
    out.copy_(total if bias is None else total.add_(bias))


def _convert_in_tiles(matrix: Tensor, dim: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yield the parts of `matrix` along `dim`, which is its slower dimension in memory, each with its position."""
    size = max(_MIN_CONVERTED_LINES, _CONVERTED_ELEMENTS // matrix.shape[1 - dim])
    for start in range(0, matrix.shape[dim], size):
        end = min(start + size, matrix.shape[dim])
        if isinstance(matrix, PackedWeight):
            yield slice(start, end), matrix.unpack_part(start, end, dtype)
        else:
            yield slice(start, end), matrix.narrow(dim, start, end - start).to(dtype)


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Return `left @ right + bias` for ordinary tensors of one dtype, in the way that is fastest on this processor."""
    library = choose_library(left, right)
    inner, columns = right.shape
    if library == "oneDNN":
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    if library == "OpenBLAS" and columns > 2 * inner:
        product = _matmul_with_numpy(left, right)
    elif _is_large_fp32(left, right) and columns > 16 * _MKL_TILE_COLUMNS:
        product = _matmul_in_column_tiles(left, right)
    elif bias is None:
        return left @ right
    else:
        return torch.addmm(bias, left, right)

    if bias is not None:
        product.add_(bias)
    return product


def find_nonzero_rows(left: Tensor, right: Tensor) -> Tensor | None:
    """Return the indices of the nonzero rows of `left`, or None if `left @ right` gains too little without the rest.

    Padding has zero gradients, and so has every token but one in a classifier's last block. A GPU can't use this,
    since the host would have to wait for it to learn which rows they are.
    """
    if not _is_large_fp32(left, right):
        return None
    is_nonzero = left[:, :_PROBED_COLUMNS].any(1)
    maybe_zero = (~is_nonzero).nonzero()[:, 0]
    if len(maybe_zero) < _MIN_ZERO_ROW_FRACTION * len(left):
        return None
    is_nonzero[maybe_zero] = left.index_select(0, maybe_zero).abs_().amax(1) != 0
    return is_nonzero.nonzero()[:, 0]


def take_grad_buffer(weight: Tensor) -> Tensor:
    """Return an uninitialized tensor like `weight`: its recycled gradient if there is one, or else a new tensor."""
    spare = vars(weight).get(_SPARE_GRAD)
    vars(weight)[_SPARE_GRAD] = None
    if spare is None:
        return torch.empty_like(weight)
    return spare


def recycle_gradients(weights: Iterable[Tensor]) -> None:
    """Keep the memory of the weights' gradients for the next step. Call this just before clearing them.

    New gradients in every step would fragment the heap. Only a weight that has used `take_grad_buffer` keeps its
    gradient, since no other would take it back.
    """
    for weight in weights:
        if _SPARE_GRAD in vars(weight) and weight.grad is not None:
            vars(weight)[_SPARE_GRAD] = weight.grad


def _matmul_with_numpy(left: Tensor, right: Tensor) -> Tensor:
    product = left.new_empty(len(left), right.shape[1])
    with np.errstate(all="ignore"):
        np.matmul(left.detach().numpy(), right.detach().numpy(), out=product.numpy())
    return product


def _matmul_in_column_tiles(left: Tensor, right: Tensor) -> Tensor:
    product = left.new_empty(len(left), right.shape[1])
    right_tiles = right.split(_MKL_TILE_COLUMNS, dim=1)
    product_tiles = product.split(_MKL_TILE_COLUMNS, dim=1)
    for right_tile, product_tile in zip(right_tiles, product_tiles, strict=True):
        torch.mm(left, right_tile, out=product_tile)
    return product


def should_add_in_tiles(left: Tensor, right: Tensor) -> bool:
    """Return whether `matmul` and an addition beat torch's own product that adds in place."""
    return _should_upcast(left, right) or choose_library(left, right) == "oneDNN"


def _is_large_fp32(left: Tensor, right: Tensor) -> bool:
    """Return whether `left @ right` is a large float32 product that will really be computed."""
    if left.dtype is not torch.float32 or left.numel() * right.shape[1] < _MIN_MULTIPLICATIONS_FOR_LARGE:
        return False
    return _may_choose_kernel()


def _should_upcast(left: Tensor, right: Tensor) -> bool:
    """Return whether `left @ right` is in a half precision for which the processor has no instructions.

    torch then takes up to a hundred times as long as in float32. It sums in float32 either way.
    """
    if left.element_size() > 2 or left.numel() * right.shape[1] < _MIN_MULTIPLICATIONS_TO_UPCAST:
        return False
    return not has_instructions_for(left.dtype) and _may_choose_kernel()


@cache
def has_instructions_for(dtype: torch.dtype) -> bool:
    """Return whether the processor can multiply matrices in a half precision."""
    if dtype is torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    if torch.backends.cpu.get_cpu_capability() == "AVX512":  # without them oneDNN emulates bf16, four times slower
        return bool(torch.cpu._is_avx512_bf16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _is_being_traced() -> bool:
    """Return whether a dispatch mode is active, as when the planner counts torch's operations on dummy tensors."""
    return bool(torch._C._len_torch_dispatch_stack())
