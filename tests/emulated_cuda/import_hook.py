"""Installing the emulator at the moment when a process imports torch. A process that never does pays nothing."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path

_MAX_GPUS = 16  # kMaxDevices in native/devices.h


def count_gpus():
    """Return the number of GPUs that the emulated machine has, visible or not."""
    count = int(os.environ.get("EMULATED_GPUS") or 0)
    if not 0 <= count <= _MAX_GPUS:
        raise ValueError(f"EMULATED_GPUS={count} is not between 0 and {_MAX_GPUS}.")
    return count


def install():
    """Have the next import of torch install the emulator."""
    if _TorchFinder not in sys.meta_path:
        sys.meta_path.insert(0, _TorchFinder)


class _TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "bitsandbytes.backends.cuda.ops":  # it would register kernels from a library for real cards
            return ModuleSpec(name, SourceFileLoader(name, str(Path(__file__).with_name("quantization.py"))))
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        spec.loader = _TorchLoader(name, spec.origin)
        return spec


class _TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        from tests.emulated_cuda import library

        # torch looks for its CUDA back end only once, while it is imported.
        native = library.load()
        super().exec_module(module)

        from tests.emulated_cuda import attention, cuda_api, gloo, kernels, nccl

        cuda_api.install()
        kernels.install()
        native.register_kernels()  # for the operators that `kernels` has left
        attention.install()
        gloo.install()
        nccl.install()
