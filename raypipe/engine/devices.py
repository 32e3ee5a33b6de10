"""What the driver knows of the workers' devices, and of the links between them."""

import platform
import re
from pathlib import Path
from typing import NamedTuple

import torch

from raypipe.messages import plural
from raypipe.ops.cpu import are_kernels_on, fast_library


class DeviceInfo(NamedTuple):
    """The device of one worker."""

    description: str
    """A description that is the same for devices of the same speed."""
    node: str
    memory: int
    """This worker's share of the device's memory, in bytes."""
    has_bf16: bool


class LinkSpeed(NamedTuple):
    """The speed of the link between two workers."""

    latency: float
    """Seconds for a message of no size."""
    bytes_per_second: float

    def seconds(self, size: float) -> float:
        """Return the time that a message of `size` bytes takes."""
        return self.latency + size / self.bytes_per_second


def describe_device(device: torch.device) -> str:
    """Return a description that changes with anything that changes the device's speed."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    processor = platform.machine()
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo.read_text())
        if match:
            processor = match[1]
    kernels = (fast_library() or "MKL") if are_kernels_on() else "torch's kernels"
    return (
        f"{processor} {torch.backends.cpu.get_cpu_capability()}, {plural(torch.get_num_threads(), 'thread')}, "
        f"{kernels}, torch {torch.__version__}"
    )
