"""`torch.cuda` for the emulated device.

Most of it is torch's own Python, which calls functions of `torch._C` that a CPU build lacks. This supplies those.
"""

import os
import uuid
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch

from tests.emulated_cuda import library, nccl, streams
from tests.emulated_cuda.import_hook import count_gpus

TOTAL_BYTES = 24 << 30
TAKEN_BYTES = 512 << 20
"""What is never free: on a card, the context and the libraries."""

_native = library.load()
_gpus_at_initialization = []


@dataclass(frozen=True)
class DeviceProperties:
    """What `torch.cuda.get_device_properties` returns. The numbers are those of a card like the A10G."""

    uuid: uuid.UUID
    name: str = "emulated GPU"
    major: int = 8
    minor: int = 6
    total_memory: int = TOTAL_BYTES
    multi_processor_count: int = 80
    memory_clock_rate: int = 6_251_000
    memory_bus_width: int = 384


def install():
    """Make `torch.cuda` work."""
    _native.install_devices(count_gpus(), TOTAL_BYTES - TAKEN_BYTES)
    bindings = {
        "_cuda_init": _initialize,
        "_cuda_getDeviceCount": lambda: len(_find_visible_gpus()),
        "_cuda_getDevice": _native.get_device,
        "_cuda_setDevice": _set_device,
        "_cuda_synchronize": nccl.wait_for_transfers,  # all other work has finished when its call returns
        "_cuda_getCurrentStream": lambda device: streams.describe(_native.get_stream(device), device),
        "_cuda_getDefaultStream": lambda device: streams.describe(streams.DEFAULT_STREAM_ID, device),
        "_cuda_getCurrentRawStream": _native.get_stream,
        "_cuda_setStream": _set_stream,
        "_cuda_get_sync_debug_mode": _native.get_sync_debug_mode,
        "_cuda_set_sync_debug_mode": _native.set_sync_debug_mode,
        "_cuda_memoryStats": _get_memory_stats,
        "_cuda_resetPeakMemoryStats": _native.reset_peaks,
        "_cuda_emptyCache": _native.empty_cache,
    }
    for name, function in bindings.items():
        setattr(torch._C, name, partial(function))  # torch hashes them, and a function of ctypes has no hash

    # torch chose these while it was imported, when it found no CUDA.
    torch.cuda._cudart = SimpleNamespace(cudaMemGetInfo=_get_free_and_total_bytes)
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = _exchange_device
    torch.cuda._get_device_properties = _get_device_properties
    torch.cuda._device_count_nvml = lambda: -1  # "unknown", so that a real driver is never asked
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.cuda.Stream = torch.cuda.streams.Stream = streams.Stream
    torch.cuda.Event = torch.cuda.streams.Event = streams.Event
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.cuda._lazy_call(_create_default_generators)


def _find_visible_gpus():
    """Return the machine's number for each device of this process. As in CUDA, initialization fixes them."""
    if _gpus_at_initialization:
        return _gpus_at_initialization
    installed = [str(number) for number in range(count_gpus())]
    visible = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(installed)).split(","):
        if entry.strip() not in installed:  # CUDA ignores an invalid entry and all after it
            break
        visible.append(int(entry))
    return visible


def _initialize():
    visible = _find_visible_gpus()
    if not visible:
        raise RuntimeError("No CUDA GPUs are available")
    _gpus_at_initialization[:] = visible
    _native.set_visible_devices(len(visible))


def _create_default_generators():
    generators = [torch.Generator(f"cuda:{device}") for device in range(torch.cuda.device_count())]
    for device, generator in enumerate(generators):
        _native.set_default_generator(device, generator._cdata)
    torch.cuda.default_generators = tuple(generators)


def _set_device(device):
    torch.cuda.init()
    if device >= torch.cuda.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    _native.set_device(device)


def _exchange_device(device):
    if device < 0:
        return -1
    previous = _native.get_device()
    _set_device(device)
    return previous


def _set_stream(stream_id, device_index, device_type):
    _set_device(device_index)
    _native.set_stream(device_index, stream_id)


def _new_storage(cls, *arguments, **options):
    """The constructor of a storage, which `deepcopy` and `pickle` use, knows only the devices of its build."""
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *arguments, **options)
    (size,) = arguments or (0,)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _get_device_properties(device):
    return DeviceProperties(uuid.UUID(int=1 + _find_visible_gpus()[device]))


def _get_memory_stats(device):
    counts = _native.get_memory_counts(device)
    return {
        "allocated_bytes": {"all": {"current": counts.allocated, "peak": counts.peak_allocated}},
        "reserved_bytes": {"all": {"current": counts.reserved, "peak": counts.peak_reserved}},
    }


def _get_free_and_total_bytes(device):
    """Other processes on the same GPU are not counted."""
    return TOTAL_BYTES - TAKEN_BYTES - _native.get_memory_counts(device).reserved, TOTAL_BYTES
