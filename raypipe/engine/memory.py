"""Measuring and releasing a stage's memory. On a GPU that means its tensors, and on a CPU its whole process."""

import ctypes
import gc
import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_PROCESS_STATUS = Path("/proc/self/status")
_RESET_PEAK_RSS = "5"  # the command of /proc/self/clear_refs

GPU_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

# What tensors can't have of a GPU's free memory.
_GPU_LIBRARY_BYTES = 512 << 20  # kernels, which are loaded at their first use, and their local memory
_GPU_FRAGMENTATION = 0.04  # what the allocator reserves beyond its tensors, when shapes keep changing
_GPU_ROUNDING_BYTES = 128 << 20  # so that small changes in what is free don't change the plan


def use_expandable_segments(device: torch.device) -> None:
    """Have torch's allocator grow its segments, unless the user has configured it or the GPU can't.

    Micro-batches keep changing their shapes, which leaves segments of a fixed size full of holes.
    """
    if any(name in os.environ for name in GPU_ALLOCATOR_VARIABLES):
        return
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.empty(1, device=device)
    except RuntimeError:  # a virtual GPU may lack the driver's calls for this
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def usable_gpu_memory(device: torch.device) -> int:
    """Return the bytes that this process can plan to use on a GPU: what no other program holds, less a margin."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    available = (free_bytes + torch.cuda.memory_reserved(device) - _GPU_LIBRARY_BYTES) * (1 - _GPU_FRAGMENTATION)
    return max(1, int(available // _GPU_ROUNDING_BYTES)) * _GPU_ROUNDING_BYTES


def memory_in_use(device: torch.device) -> int:
    """Return the bytes that are in use now."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return psutil.Process().memory_info().rss


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that were in use at once since `release_memory`, or where that can't reset it, ever."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if _PROCESS_STATUS.exists():
        match = re.search(r"VmHWM:\s*(\d+) kB", _PROCESS_STATUS.read_text())
        if match:
            return int(match[1]) * 1024
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":  # which counts bytes, not kilobytes
        return max_rss
    return max_rss * 1024


def release_memory(device: torch.device) -> None:
    """Return free memory to the system, and reset the peak."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        return
    with suppress(AttributeError, OSError):  # only Linux has these two
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK_RSS)
