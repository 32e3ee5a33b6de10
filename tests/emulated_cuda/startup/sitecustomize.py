"""Python imports this at the start of every process that has this folder on its PYTHONPATH."""

from tests import emulated_cuda

if emulated_cuda.is_on():
    emulated_cuda.import_hook.install()
