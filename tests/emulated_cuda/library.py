"""Compiling and loading the C++ half of the emulator. This runs before torch is imported."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from importlib.machinery import PathFinder
from pathlib import Path

_SOURCES = Path(__file__).parent / "native"
_BUILD_FOLDER = Path(__file__).parents[2] / "build" / "emulated_cuda"
_FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC"]


class MemoryCounts(ctypes.Structure):
    """One device's bytes, as in native/memory.h."""

    _fields_ = [(name, ctypes.c_int64) for name in ("allocated", "peak_allocated", "reserved", "peak_reserved")]


# The result and the arguments of each function that native/backend.cpp exports.
_SIGNATURES = {
    "install_devices": (None, [ctypes.c_int, ctypes.c_int64]),
    "register_kernels": (None, []),
    "set_visible_devices": (None, [ctypes.c_int]),
    "set_default_generator": (None, [ctypes.c_int, ctypes.c_void_p]),
    "get_device": (ctypes.c_int, []),
    "set_device": (None, [ctypes.c_int]),
    "get_stream": (ctypes.c_int64, [ctypes.c_int]),
    "set_stream": (None, [ctypes.c_int, ctypes.c_int64]),
    "get_sync_debug_mode": (ctypes.c_int, []),
    "set_sync_debug_mode": (None, [ctypes.c_int]),
    "count_host_waits": (ctypes.c_int64, []),
    "get_memory_counts": (MemoryCounts, [ctypes.c_int]),
    "reset_peaks": (None, [ctypes.c_int]),
    "empty_cache": (None, []),
}


def find_obstacle():
    """Return why this machine can't emulate a GPU, or None if it can."""
    libraries = _find_torch() / "lib"
    if not (libraries / "libtorch_cpu.so").exists():
        return "the emulated GPU needs Linux"
    if (libraries / "libtorch_cuda.so").exists():
        return "the emulated GPU needs a CPU build of torch"
    if shutil.which(_compiler()) is None:
        return f"the emulated GPU needs a C++ compiler, and {_compiler()} was not found"
    return None


def build():
    """Return the path of the library for these sources and this torch. It is compiled if no process has yet."""
    torch_folder = _find_torch()
    digest = hashlib.sha256(repr([_FLAGS, str(torch_folder)]).encode())
    for path in [torch_folder / "version.py", *sorted(_SOURCES.iterdir())]:
        digest.update(path.read_bytes())
    library = _BUILD_FOLDER / f"{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library

    _BUILD_FOLDER.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():  # another process may have held the lock
            unfinished = library.with_suffix(".unfinished")
            _compile(torch_folder, unfinished)
            unfinished.rename(library)
    return library


@functools.cache
def load():
    """Return the loaded library. Its functions are quick, and keep the GIL."""
    library = ctypes.PyDLL(str(build()))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = arguments
    return library


def _compile(torch_folder, output):
    libraries = torch_folder / "lib"
    command = [_compiler(), *_FLAGS, _SOURCES / "backend.cpp", "-o", output, "-isystem", torch_folder / "include"]
    command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"The emulated GPU did not compile:\n{result.stderr}")


def _compiler():
    return os.environ.get("CXX", "c++")


def _find_torch():
    return Path(PathFinder.find_spec("torch").origin).resolve().parent
