"""Turning off garbage collection while torch and transformers are imported, which makes that faster."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_disabled() -> Iterator[None]:
    """Turn off garbage collection in this block. It takes a quarter of the time of those imports, and frees nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
