"""How glibc's allocator is set up in the process of a CPU stage.

By default it gives large blocks back to the system at once, so every step would fault its tensors in again. Keeping
them is faster, but leaves holes in the heap.
"""

from typing import NamedTuple

from raypipe.config import Config


class Heap(NamedTuple):
    """One way to set up the allocator."""

    environment: dict[str, str]
    fragmentation: float
    """The memory that activations take in this heap, as a multiple of their size."""


# oneDNN and its wrapper in torch each keep 1,024 kernels by default, one for each shape. Those of lengths that are long
# past lie between the freed tensors, and would make the heap grow by half.
_FEW_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "128"}
_COMMON = _FEW_KERNELS | {"MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
# Small blocks are not cached, since they would keep freed neighbours apart.
_UNCACHED = _COMMON | {"GLIBC_TUNABLES": f"{_HUGE_PAGES}:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}

FAST_HEAP = Heap(_COMMON | {"GLIBC_TUNABLES": _HUGE_PAGES, "MALLOC_MMAP_MAX_": "0"}, 1.15)
"""Keeps every block."""
LEAN_HEAP = Heap(_UNCACHED | {"MALLOC_MMAP_THRESHOLD_": str(8 << 20)}, 1.3)
"""Gives the largest blocks back. With adapters or narrow weights, their holes could be larger than the weights."""
_TIGHT_HEAP = Heap(_UNCACHED | {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}, 1.15)
"""Gives nearly all tensors back, for a run that gives up time for memory."""


def choose_heap(config: Config) -> Heap:
    """Return the heap for a run's CPU stages."""
    if config.recompute or config.memory:
        return _TIGHT_HEAP
    if config.lora or config.frozen_precision != "fp32" or config.weight_precision != "fp32":
        return LEAN_HEAP
    return FAST_HEAP
