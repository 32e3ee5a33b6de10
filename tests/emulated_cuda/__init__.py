"""An emulated CUDA device, on which the `gpu` tests run with a CPU build of torch: `pytest --emulate-cuda`.

A tensor on `cuda:0` is host memory under another name, and CPU kernels compute it. torch itself takes it for a CUDA
tensor, so CUDA's autocast and autograd's device threads are the real ones. The emulator adds CUDA's rules: it refuses
mixed devices, reports what makes the host wait, draws from a generator for each device, and counts memory.

It can't show speed, the choice or the rounding of CUDA's kernels, races between streams, or fragmentation.

`EMULATED_GPUS=N` switches it on in every process that has `startup/` on its PYTHONPATH, and `environment` sets both.
Read `import_hook.py` first, then `native/backend.cpp`. Importing this package does not import torch.
"""

import os
import sys
from pathlib import Path

from tests.emulated_cuda import import_hook

_FOLDER = Path(__file__).parent


def is_on():
    """Return whether this process's GPUs are emulated."""
    return import_hook.count_gpus() > 0


def environment(gpus=2, **variables):
    """Return this process's environment with `variables`, for a subprocess that is to have emulated GPUs."""
    paths = [str(_FOLDER / "startup"), str(_FOLDER.parents[1])]
    inherited_paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths += [path for path in inherited_paths if path and path not in paths]
    return os.environ | {"EMULATED_GPUS": str(gpus), "PYTHONPATH": os.pathsep.join(paths)} | variables


def switch_on(gpus=2):
    """Give emulated GPUs to this process, and to all that it starts. torch must not have been imported yet."""
    if "torch" in sys.modules:
        raise RuntimeError("GPUs can only be emulated before torch is imported.")
    os.environ.update(environment(gpus))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it was meant for the machine's own cards
    import_hook.install()


def count_host_waits():
    """Return how many operations of this process would have made the host wait, whatever the sync debug mode."""
    from tests.emulated_cuda import library

    return library.load().count_host_waits()


def nccl_log():
    """Return this process's list of calls to NCCL, each a `nccl.LogEntry`. A test may clear it."""
    from tests.emulated_cuda import nccl

    return nccl.log
