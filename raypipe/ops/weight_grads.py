"""The gradient queue, in which weight gradients wait for a better moment.

A layer's backward pass computes the gradient of its input at once, since the previous stage is waiting for it. The
gradient of its weight can wait until the stage has nothing else to do. This splits a backward pass in two, with no
extra arithmetic.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

GradTerm = Callable[[], None]
"""A function that computes one term of a weight's gradient and adds it to `.grad`."""


class WeightGradQueue:
    """The terms of weight gradients that have not been added yet.

    Each weight's terms are added in the order in which they arose, so the moment at which they are added changes no
    bit. A waiting term has a tag, which says what pass it came from.
    """

    def __init__(self) -> None:
        self.new_terms_may_wait = True
        """Whether the terms of a layer that runs forward now will be allowed to wait."""
        self._tag: Hashable | None = None
        # The waiting terms of each weight, by `id(weight)`.
        self._by_weight: dict[int, deque[GradTerm]] = defaultdict(deque)
        # How many terms of each weight have been added since it last had none waiting.
        self._num_added: dict[int, int] = defaultdict(int)
        # For each waiting term of a tag: the id of its weight, and `_num_added` once the term is added.
        self._by_tag: dict[Hashable, deque[tuple[int, int]]] = {}

    @contextmanager
    def deferring(self, tag: Hashable | None) -> Iterator[None]:
        """Make the terms that arise in this block wait under `tag`. With None, they are added at once."""
        self._tag = tag
        try:
            yield
        finally:
            self._tag = None

    @contextmanager
    def never_deferring(self) -> Iterator[None]:
        """Keep the terms of the layers that run forward in this block from waiting, and so from holding tensors."""
        self.new_terms_may_wait = False
        try:
            yield
        finally:
            self.new_terms_may_wait = True

    def keep_order(self, weight: Tensor) -> None:
        """Add the waiting terms of `weight` before autograd adds one itself, as when a model uses a weight directly."""
        if not weight.requires_grad or weight.ndim != 2:
            return
        weight_id = id(weight)

        def add_waiting_terms(grad: Tensor | None) -> None:
            if grad is not None:
                self._run_terms(weight_id)

        weight.register_hook(add_waiting_terms)

    def add(self, weight: Tensor, term: GradTerm, may_wait: bool = True) -> None:
        """Queue a term of the gradient of `weight`. Unless it may wait and the queue is deferring, it is added now."""
        weight_id = id(weight)
        self._by_weight[weight_id].append(term)
        if self._tag is None or not may_wait:
            self._run_terms(weight_id)
        else:
            term_number = self._num_added[weight_id] + len(self._by_weight[weight_id])
            self._by_tag.setdefault(self._tag, deque()).append((weight_id, term_number))

    def flush(self, tag: Hashable) -> None:
        """Add the terms that wait under `tag`, and any earlier terms of the same weights."""
        for weight_id, term_number in self._by_tag.pop(tag, ()):
            self._run_terms(weight_id, term_number)

    def flush_weights(self, weights: Iterable[Tensor]) -> None:
        """Add all the waiting terms of `weights`."""
        for weight in weights:
            self._run_terms(id(weight))

    @property
    def oldest_tag(self) -> Any:
        """The tag that has waited longest, or None if nothing waits."""
        return next(iter(self._by_tag), None)

    def run_oldest(self) -> None:
        """Add the one term that has waited longest."""
        tag = self.oldest_tag
        terms = self._by_tag[tag]
        weight_id, term_number = terms.popleft()
        self._run_terms(weight_id, term_number)
        if not terms:
            del self._by_tag[tag]

    def _run_terms(self, weight_id: int, up_to: float = math.inf) -> None:
        """Add a weight's waiting terms in order, as far as the term with the number `up_to`."""
        waiting = self._by_weight[weight_id]
        while waiting and self._num_added[weight_id] < up_to:
            with torch.no_grad():
                # No variable holds the term, so its tensors are freed as soon as it has run.
                waiting.popleft()()
            self._num_added[weight_id] += 1
        if not waiting:
            # Forget the id, because the weights of asynchronous passes come and go.
            del self._by_weight[weight_id]
            self._num_added.pop(weight_id, None)
