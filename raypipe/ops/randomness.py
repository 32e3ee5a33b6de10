"""Keeping trial runs of a model from disturbing, or depending on, the caller's random numbers."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


def derive_seed(*position: int | str) -> int:
    """A well-mixed 63-bit seed that is the same in every process and on every machine."""
    digest = hashlib.blake2b(repr(position).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextmanager
def isolated_rng(seed: int = 0) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            seed_python(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def seed_python(seed: int) -> None:
    """Some models draw from these generators too, as Whisper does for SpecAugment."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def python_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class FixedLayerDrop(TorchFunctionMode):
    """Fixes the single numbers that LayerDrop draws: near 1 it keeps every layer, and at 0 it drops them all."""

    def __init__(self, keep: bool) -> None:
        super().__init__()
        self.value, self.drawn = 1 - 2**-24 if keep else 0.0, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.numel() == 1:
            self.drawn = True
            result.fill_(self.value)
        return result
