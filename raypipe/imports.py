"""Importing the libraries that need care: torch and transformers are slow to import, and bitsandbytes goes online."""

import gc
import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

_KERNEL_HUB_CLIENT = "kernels"
_freezes_imports = ContextVar("freezes_imports", default=False)


@contextmanager
def gc_disabled() -> Iterator[None]:
    """Turn off garbage collection in this block. It takes a quarter of the time of those imports, and frees nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _freezes_imports.get():
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def freezing_imports() -> Iterator[None]:
    """Have each `gc_disabled` in this block hide all objects so far from garbage collection, for good.

    A full collection would go through those of the imports for half a second. This is only for raypipe's own processes:
    in a user's, their objects with reference cycles would never be freed.
    """
    token = _freezes_imports.set(True)
    try:
        yield
    finally:
        _freezes_imports.reset(token)


@cache
def import_bitsandbytes() -> Any:
    """Import bitsandbytes without letting it fetch code.

    On a CPU with AVX-512 bf16 it asks the hub for an inference kernel, which raypipe never calls, and logs a warning if
    it gets none. So the hub's client is hidden during the import, and that log is silenced.
    """
    modules: dict[str, Any] = sys.modules
    client = modules.get(_KERNEL_HUB_CLIENT)
    log = logging.getLogger("bitsandbytes.backends.cpu.ops")
    modules[_KERNEL_HUB_CLIENT] = None  # importing it now raises ImportError
    log.disabled = True
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        log.disabled = False
        del modules[_KERNEL_HUB_CLIENT]
        if client is not None:
            modules[_KERNEL_HUB_CLIENT] = client


def import_peft() -> Any:
    """Import peft, which would itself import bitsandbytes. It is slow to import, and most runs do without it."""
    import_bitsandbytes()
    return importlib.import_module("peft")
