"""Weight gradients that wait for a better moment. This is what splits a backward pass, at no extra arithmetic."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Addition = Callable[[], None]
"""Adds one term to one weight's gradient."""


class WeightGradQueue:
    """The terms of each weight are added in the order in which they arose. So their timing changes no bit."""

    def __init__(self) -> None:
        self._label: Hashable | None = None
        self._by_weight: dict[int, deque[Addition]] = defaultdict(deque)
        self._by_label: dict[Hashable, deque[tuple[int, int]]] = {}
        self._added: dict[int, int] = defaultdict(int)

    @contextmanager
    def deferring(self, label: Hashable | None) -> Iterator[None]:
        """Keep the terms that arise in this block under `label`. With None they are added at once."""
        self._label = label
        try:
            yield
        finally:
            self._label = None

    def keep_order(self, weight: Tensor) -> None:
        """Keep that order even where autograd adds a term of its own, as when a model uses a weight directly."""
        if weight.requires_grad and weight.ndim == 2:
            key = id(weight)
            weight.register_hook(lambda term: None if term is None else self._add(key))

    def add(self, weight: Tensor, addition: Addition, may_wait: bool = True) -> None:
        key = id(weight)
        self._by_weight[key].append(addition)
        if self._label is None or not may_wait:
            self._add(key)
        else:
            self._by_label.setdefault(self._label, deque()).append((key, self._added[key] + len(self._by_weight[key])))

    def flush(self, label: Hashable) -> None:
        for key, number in self._by_label.pop(label, ()):
            self._add(key, number)

    def flush_weights(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            self._add(id(weight))

    @property
    def oldest_label(self) -> Any:
        """The label that has waited longest, or None."""
        return next(iter(self._by_label), None)

    def run_oldest(self) -> None:
        """Add the oldest term."""
        terms = self._by_label[self.oldest_label]
        self._add(*terms.popleft())
        if not terms:
            del self._by_label[self.oldest_label]

    def _add(self, key: int, up_to: float = float("inf")) -> None:
        waiting = self._by_weight[key]
        while waiting and self._added[key] < up_to:
            with torch.no_grad():
                waiting.popleft()()
            self._added[key] += 1
        if not waiting:  # the weights of an asynchronous pass come and go
            del self._by_weight[key]
            self._added.pop(key, None)
