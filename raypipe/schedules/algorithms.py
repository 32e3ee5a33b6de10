"""The asynchronous algorithms, and which version of the weights each pass uses under them.

A slot is a micro-batch's index since the pipeline was last empty. A version is the number of optimizer steps that
a segment has taken since then. A segment's depth is the number of segments after it.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

ASYNC_SCHEDULE = "async"
"""The name of the schedule that all asynchronous algorithms share."""


class Predictor(Enum):
    """How a forward pass predicts the weights that will be current at its backward pass."""

    MOMENTUM = auto()
    """The optimizer runs ahead with a zero gradient."""
    AGGREGATE = auto()
    """The optimizer runs ahead, and its first step takes the gradient accumulated so far."""


@dataclass(frozen=True)
class AsyncAlgorithm:
    """A combination of remedies for stale weights."""

    stash: bool = False
    """Whether the backward pass uses the forward pass's weights. Otherwise it repeats that pass on the current ones."""
    predictor: Predictor | None = None
    """How the forward pass predicts its weights, if it does."""
    penalty: bool = False
    """Whether a gradient shrinks by how far its weights have moved since the forward pass (gap-aware)."""
    delayed: bool = False
    """Whether all micro-batches of a step use the weights of the step before (PipeDream-2BW)."""

    def keeps_forward_weights(self, log_gap: bool) -> bool:
        """Return whether the weights of a forward pass are held until its backward pass."""
        return self.stash or self.penalty or log_gap

    def forward_version(self, slot: int, depth: int, agg: int) -> int:
        """Return the version that a slot's forward pass starts from. At its backward pass, `slot // agg` is current."""
        if self.delayed:
            return max(slot // agg - 1, 0)
        return max(slot - depth, 0) // agg

    def staleness(self, slot: int, depth: int, agg: int) -> int:
        """Return by how many optimizer steps a slot's forward version is behind at its backward pass."""
        return slot // agg - self.forward_version(slot, depth, agg)

    def weights_key(self, slot: int, depth: int, agg: int) -> Hashable:
        """Return a key that is equal for slots whose forward passes use the same weights.

        The key of weights that are not predicted is their version.
        """
        version = self.forward_version(slot, depth, agg)
        staleness = self.staleness(slot, depth, agg)
        if self.predictor is None or staleness == 0:
            return version
        accumulated_gradients = 0
        if self.predictor is Predictor.AGGREGATE:
            accumulated_gradients = max(slot - depth, 0) % agg
        return version, staleness, accumulated_gradients

    def max_weight_copies(self, depth: int, agg: int, kept: bool) -> int:
        """Return how many sets of weights a segment holds at most, besides the current one.

        `kept` says whether the weights of each forward pass are held until its backward pass.
        """
        if self.delayed:
            return 1
        if not kept:
            is_predicted = self.predictor is not None and depth > 0
            return 1 if is_predicted else 0
        # The pattern repeats with every step once the pipeline is full, so one such step shows the peak.
        max_copies = 0
        for oldest_slot in range(depth * agg, (depth + 1) * agg):
            slots_in_flight = range(oldest_slot, oldest_slot + depth + 1)
            keys = {self.weights_key(slot, depth, agg) for slot in slots_in_flight}
            keys.discard(oldest_slot // agg)  # the current weights
            max_copies = max(max_copies, len(keys))
        return max_copies


ASYNC_ALGORITHMS: dict[str, AsyncAlgorithm] = {
    # "_ws" adds weight stashing.
    "stale": AsyncAlgorithm(),
    "stale_ws": AsyncAlgorithm(stash=True),
    "msnag": AsyncAlgorithm(predictor=Predictor.MOMENTUM),
    "msnag_ws": AsyncAlgorithm(predictor=Predictor.MOMENTUM, stash=True),
    "aggmsnag": AsyncAlgorithm(predictor=Predictor.AGGREGATE),
    "aggmsnag_ws": AsyncAlgorithm(predictor=Predictor.AGGREGATE, stash=True),
    # Other names for the above. "wp" stands for weight prediction.
    "pipedream": AsyncAlgorithm(stash=True),
    "ws": AsyncAlgorithm(stash=True),
    "wp": AsyncAlgorithm(predictor=Predictor.MOMENTUM),
    "wp_ws": AsyncAlgorithm(predictor=Predictor.MOMENTUM, stash=True),
    # "_ga" adds the gap-aware penalty.
    "stale_ga": AsyncAlgorithm(penalty=True),
    "stale_ws_ga": AsyncAlgorithm(stash=True, penalty=True),
    "msnag_ga": AsyncAlgorithm(predictor=Predictor.MOMENTUM, penalty=True),
    "msnag_ws_ga": AsyncAlgorithm(predictor=Predictor.MOMENTUM, stash=True, penalty=True),
    "aggmsnag_ga": AsyncAlgorithm(predictor=Predictor.AGGREGATE, penalty=True),
    "aggmsnag_ws_ga": AsyncAlgorithm(predictor=Predictor.AGGREGATE, stash=True, penalty=True),
    "pipedream_ga": AsyncAlgorithm(stash=True, penalty=True),
    "ws_ga": AsyncAlgorithm(stash=True, penalty=True),
    "wp_ga": AsyncAlgorithm(predictor=Predictor.MOMENTUM, penalty=True),
    "wp_ws_ga": AsyncAlgorithm(predictor=Predictor.MOMENTUM, stash=True, penalty=True),
    "ga": AsyncAlgorithm(penalty=True),
    # PipeDream-2BW holds just two versions of the weights.
    "2bw": AsyncAlgorithm(stash=True, delayed=True),
}
"""The asynchronous algorithms by their `alg` name. docs/asynchronous.md defines them."""
