"""Deriving seeds, and running a model without disturbing or depending on the caller's random numbers."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_LARGEST_FLOAT32_BELOW_ONE = 1 - 2**-24


def derive_seed(*keys: int | str) -> int:
    """Return a well-mixed 63-bit seed for `keys`, which is the same in every process and on every machine."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextmanager
def isolated_rng(seed: int = 0) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch's CPU for this block, and restore their states after it."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            seed_python(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_python(seed: int) -> None:
    """Seed the generators of Python and NumPy. Some models draw from them, as Whisper does for SpecAugment."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def python_rng_state() -> bytes:
    """Return the states of Python's and NumPy's generators. Compare two of these to see whether anything was drawn."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


class FixedLayerDrop(TorchFunctionMode):
    """Makes LayerDrop keep every layer, or drop every layer.

    LayerDrop draws a single number with `torch.rand` for each layer, and drops the layer if that number is small.
    This mode replaces every such number with nearly 1, or with 0.
    """

    def __init__(self, keep: bool) -> None:
        super().__init__()
        self._value = _LARGEST_FLOAT32_BELOW_ONE if keep else 0.0
        self.has_drawn = False
        """Whether the model has drawn such a number, and so may be using LayerDrop."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.numel() == 1:
            self.has_drawn = True
            result.fill_(self._value)
        return result
