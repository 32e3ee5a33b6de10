"""The asynchronous algorithms, each put together from a few parts, and the arithmetic of their weight versions.

A slot is the place of a micro-batch, counted from the last time that the pipeline was empty. A segment's depth is the
number of segments after it. A version is a number of optimizer steps, counted in the same way.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from enum import Enum, auto

ASYNC_SCHEDULE = "async"
"""The schedule that they share."""


class Predictor(Enum):
    MOMENTUM = auto()
    """The optimizer runs ahead with no gradient."""
    AGGREGATE = auto()
    """Its first step takes the gradient summed so far."""


@dataclass(frozen=True)
class AsyncAlgorithm:
    stash: bool = False
    """The backward pass uses the forward pass's weights. Otherwise it repeats that pass on the current ones."""
    predictor: Predictor | None = None
    penalty: bool = False
    """Gap-aware: a gradient shrinks by how far its weights have moved since the forward pass."""
    delayed: bool = False
    """All micro-batches of a step use the weights of the step before."""

    def keeps_forward_weights(self, log_gap: bool) -> bool:
        """Whether the weights of a forward pass are held until its backward pass."""
        return self.stash or self.penalty or log_gap

    def version(self, slot: int, depth: int, agg: int) -> int:
        """The version that the forward pass starts from. That of the backward pass is `slot // agg`."""
        return max(slot // agg - 1, 0) if self.delayed else max(slot - depth, 0) // agg

    def staleness(self, slot: int, depth: int, agg: int) -> int:
        return slot // agg - self.version(slot, depth, agg)

    def weights_key(self, slot: int, depth: int, agg: int) -> Hashable:
        """Equal for slots whose forward passes use the same weights. For unpredicted weights it is their version."""
        version, ahead = self.version(slot, depth, agg), self.staleness(slot, depth, agg)
        if self.predictor is None or not ahead:
            return version
        return version, ahead, max(slot - depth, 0) % agg if self.predictor is Predictor.AGGREGATE else 0

    def max_weight_copies(self, depth: int, agg: int, kept: bool) -> int:
        """The most sets of weights beside the current one, if each is or is not `kept` until its backward pass."""
        if self.delayed:
            return 1
        if not kept:
            return int(self.predictor is not None and depth > 0)
        oldest = range(depth * agg, (depth + 1) * agg)
        in_flight = (
            {self.weights_key(slot + i, depth, agg) for i in range(depth + 1)} - {slot // agg} for slot in oldest
        )
        return max(map(len, in_flight))


def _table() -> dict[str, AsyncAlgorithm]:
    table: dict[str, AsyncAlgorithm] = {}
    for name, predictor in {"stale": None, "msnag": Predictor.MOMENTUM, "aggmsnag": Predictor.AGGREGATE}.items():
        table |= {name: AsyncAlgorithm(False, predictor), f"{name}_ws": AsyncAlgorithm(True, predictor)}
    table |= {"pipedream": table["stale_ws"], "ws": table["stale_ws"], "wp": table["msnag"], "wp_ws": table["msnag_ws"]}
    table |= {f"{name}_ga": replace(each, penalty=True) for name, each in table.items()}
    return table | {"ga": table["stale_ga"], "2bw": AsyncAlgorithm(stash=True, delayed=True)}


ASYNC_ALGORITHMS = _table()
