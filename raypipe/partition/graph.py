"""A model as a list of units, with the values that pass between them and the parameters that each uses."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch

from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.schedules.plan import Segment, Tie


class WeightSpec(NamedTuple):
    names: tuple[str, ...]
    """More than one if it is tied."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    trained: bool

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class ActivationKey(NamedTuple):
    """The tensor at `position` in the flattened output of a unit."""

    unit: int
    position: int


@dataclass(frozen=True)
class Unit:
    """One call of a block, or half of one; or of a module with parameters outside the lists of blocks."""

    module: str
    call: int
    reads: frozenset[ActivationKey]
    parameters: frozenset[str]
    flops: int
    optional: bool = False
    """Whether LayerDrop may skip it. What would have read its output then gets its input."""
    inputs: frozenset[str] = frozenset()
    """Those of the task's bulky inputs whose data it needs."""
    ends_with: str | None = None
    """In the first half of a block, its last child."""
    begins_with: str | None = None
    """In the second half, its first."""

    @property
    def name(self) -> str:
        """Of the module at which it begins."""
        return self._named(self.begins_with)

    @property
    def last_name(self) -> str:
        """Of the module with which it ends."""
        return self._named(self.ends_with)

    def _named(self, child: str | None) -> str:
        return self.module + f".{child}" * bool(child) + f"#{self.call + 1}" * bool(self.call)


@dataclass(frozen=True)
class ModelGraph:
    units: tuple[Unit, ...]
    weights: dict[str, WeightSpec]
    """Tied parameters appear once, under their first name."""
    glue_parameters: frozenset[str]
    """Those that the code between units uses."""
    forbidden_cuts: frozenset[int]
    """Units at which no segment can begin, because state reaches them by some other way than a unit's output."""
    uses_python_rng: bool = False
    """Whether it uses the generators of Python or NumPy, which are slow to seed."""

    @property
    def cut_points(self) -> list[int]:
        return [index for index in range(1, len(self.units)) if index not in self.forbidden_cuts]

    @cached_property
    def units_needing_grad(self) -> frozenset[int]:
        """The units whose outputs depend on a trained weight. No backward pass has to reach the others."""
        found: set[int] = set()
        for index, unit in enumerate(self.units):
            earlier = {value.unit for value in self.inputs(index, index + 1)} | (
                {index - 1} if index in self.forbidden_cuts else set()
            )
            if found & earlier or any(self.weights[name].trained for name in unit.parameters):
                found.add(index)
        return frozenset(found)

    def inputs(self, first: int, end: int, ran: Collection[int] = ()) -> set[ActivationKey]:
        """The values that units `first` to `end - 1` may need from earlier units, of which `ran` were not skipped."""
        found = {value for unit in self.units[first:end] for value in unit.reads}
        for index in reversed(range(end)) if self.drops_layers else ():
            if self.units[index].optional and index not in ran and any(value.unit == index for value in found):
                found |= self.units[index].reads
        return {value for value in found if value.unit < first}

    @cached_property
    def drops_layers(self) -> bool:
        return any(unit.optional for unit in self.units)

    def parameters(self, segments: Iterable[Segment]) -> set[str]:
        return {name for each in segments for unit in self.units[each.first : each.end] for name in unit.parameters}

    def inputs_read(self, segments: Iterable[Segment]) -> set[str]:
        return {name for each in segments for unit in self.units[each.first : each.end] for name in unit.inputs}

    def frozen(self) -> "ModelGraph":
        """The same with nothing to train."""
        return replace(self, weights={name: each._replace(trained=False) for name, each in self.weights.items()})

    def segments(self, cuts: Sequence[int], placement: Sequence[int]) -> tuple[Segment, ...]:
        """The segments that begin at unit 0 and at each of `cuts`."""
        spans = list(pairwise([0, *cuts, len(self.units)]))
        segment_of = [index for index, (first, end) in enumerate(spans) for _ in range(first, end)]
        segments = []
        for index, ((first, end), stage) in enumerate(zip(spans, placement, strict=True)):
            sources = {segment_of[value.unit] for value in self.inputs(first, end)} | ({index - 1} if index else set())
            segments.append(Segment(first, end, self.units[first].name, stage, tuple(sorted(sources))))
        return tuple(segments)

    def ties(self, segments: Sequence[Segment]) -> tuple[Tie, ...]:
        """The parameters that `segments` put on more than one stage."""
        holders: dict[str, set[int]] = {}
        for segment in segments:
            for name in self.parameters([segment]):
                holders.setdefault(name, set()).add(segment.stage)
        groups: dict[tuple[int, ...], list[str]] = {}
        for name, stages in sorted(holders.items()):
            if len(stages) > 1:
                groups.setdefault(tuple(sorted(stages)), []).append(name)
        return tuple(Tie(stages, tuple(names)) for stages, names in groups.items())

    def param_groups(self, segments: Sequence[Segment]) -> dict[tuple[int, ...], list[str]]:
        """The trained parameters, by the segments that use them."""
        users: dict[str, list[int]] = {name: [] for name, weight in self.weights.items() if weight.trained}
        for index, segment in enumerate(segments):
            for name in self.parameters([segment]) & users.keys():
                users[name].append(index)
        groups: dict[tuple[int, ...], list[str]] = {}
        for name, indices in users.items():
            groups.setdefault(tuple(indices), []).append(name)
        return groups

    def find_cuts(self, names: Sequence[str]) -> list[int]:
        """The units that a user's `cuts` name. A module that holds units stands for the first of them."""
        cuts = [self._find_cut(name) for name in names]
        for (earlier, first), (later, second) in pairwise(zip(names, cuts, strict=True)):
            if first >= second:
                raise ConfigError(f"cuts: {later} does not run after {earlier}. List each cut once, in running order.")
        return cuts

    def _find_cut(self, name: str) -> int:
        matches = (i for i, unit in enumerate(self.units) if unit.name == name or unit.name.startswith(f"{name}."))
        index = next(matches, None)
        if index is not None and index in self.cut_points:
            return index
        allowed = [self.units[point].name for point in self.cut_points]
        listed = ", ".join(allowed if len(allowed) <= 12 else [*allowed[:4], "...", *allowed[-4:]]) or "none"
        if index is None:
            problem = f"the model has no layer {name} to cut at.{did_you_mean(name, allowed)}"
        elif index == 0:
            problem = f"{name} is where the model starts, so the first segment would be empty."
        else:
            problem = f"{name} shares hidden state with the layer before it, so they must stay together."
        raise ConfigError(f"cuts: {problem} The possible cuts are: {listed}.")
