"""What raypipe's care over imports does to the process: it asks the hub for nothing, and keeps no user's garbage."""

import gc
import subprocess
import sys
import weakref

import pytest

from raypipe.imports import freezing_imports, gc_disabled

# bitsandbytes asks only on a CPU with AVX-512 bf16, so its test for that is answered with yes as it is imported.
_SCRIPT = """
import ctypes, sys, types

client = sys.modules["kernels"] = types.ModuleType("kernels")
client.get_kernel = lambda *args, **kwargs: print("asked the hub")
client.__spec__ = types.SimpleNamespace()
ctypes.CDLL.has_avx512bf16_cpu = lambda self: True
{statement}
assert sys.modules["kernels"] is client and "bitsandbytes" in sys.modules
"""


def run_script(statement):
    command = [sys.executable, "-c", _SCRIPT.format(statement=statement)]
    return subprocess.run(command, capture_output=True, text=True, check=True)


@pytest.mark.extended
def test_bitsandbytes_asks_the_hub_for_a_kernel_unless_raypipe_imports_it():
    assert "asked the hub" in run_script("import bitsandbytes").stdout
    guarded = run_script("from raypipe.imports import import_bitsandbytes; import_bitsandbytes()")
    assert "asked the hub" not in guarded.stdout and "kernel" not in guarded.stderr


def test_only_raypipes_own_processes_hide_objects_from_garbage_collection():
    class Cycle:
        def __init__(self):
            self.itself = self

    def survives_an_import():
        cycle = Cycle()
        reference = weakref.ref(cycle)
        with gc_disabled():
            pass
        del cycle
        gc.collect()
        return reference() is not None

    with freezing_imports():
        assert survives_an_import()
    assert not survives_an_import() and gc.isenabled()
