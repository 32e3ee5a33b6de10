"""Measured costs, and the cache that makes the same command get the same plan."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from raypipe.disk import cache_folder, fingerprint, write_json

COSTS_FORMAT = 1


class UnitCost(NamedTuple):
    forward: float
    backward: float
    """Seconds."""
    kept: int
    """Bytes held from the forward pass to the backward pass."""
    scratch: int
    """Bytes held only while it runs."""
    outputs: list[int]
    """Bytes at each position of its output."""


@dataclass(frozen=True)
class Costs:
    """For one micro-batch of `tokens` tokens."""

    tokens: int
    units: list[UnitCost]
    update: float
    """Seconds per parameter for the gradient norm and the optimizer's step."""


def cached_costs(key: Any, measure: Callable[[], Costs]) -> Costs:
    path = cache_folder("costs") / f"{fingerprint(COSTS_FORMAT, key)}.json"

    def read() -> Costs | None:
        try:
            saved = json.loads(path.read_bytes())
            return Costs(saved["tokens"], [UnitCost(*unit) for unit in saved["units"]], saved["update"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    costs = read() or measure()
    if earlier := read():  # perhaps from a run that measured at the same time
        return earlier
    write_json(path, asdict(costs))
    return costs
