"""A model as a list of units, with the values that pass between them and the parameters that each uses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from raypipe.errors import ConfigError, suggestion
from raypipe.plan import Segment, Tie


class Value(NamedTuple):
    """The tensor at `position` in the flattened output of a unit."""

    unit: int
    position: int


@dataclass(frozen=True)
class Unit:
    """One call of a block, or of a module with parameters outside the lists of blocks."""

    module: str
    call: int
    reads: frozenset[Value]
    parameters: frozenset[str]
    flops: int

    @property
    def name(self) -> str:
        return self.module if self.call == 0 else f"{self.module}#{self.call + 1}"


@dataclass(frozen=True)
class ModelGraph:
    units: tuple[Unit, ...]
    sizes: dict[str, int]
    """The elements of each parameter. Tied parameters appear once, under their first name."""
    glue_parameters: frozenset[str]
    """Those that the code between units uses."""
    bonds: frozenset[int]
    """Units at which no segment can begin, because state reaches them by some other way than a unit's output."""

    @property
    def cut_points(self) -> list[int]:
        return [index for index in range(1, len(self.units)) if index not in self.bonds]

    def inputs(self, first: int, end: int) -> set[Value]:
        """The values that units `first` to `end - 1` need from earlier units."""
        return {value for unit in self.units[first:end] for value in unit.reads if value.unit < first}

    def parameters(self, segments: Iterable[Segment]) -> set[str]:
        return {name for each in segments for unit in self.units[each.first : each.end] for name in unit.parameters}

    def segments(self, cuts: Sequence[int], placement: Sequence[int], recompute: bool = False) -> tuple[Segment, ...]:
        """The segments that begin at unit 0 and at each of `cuts`."""
        spans = list(pairwise([0, *cuts, len(self.units)]))
        segment_of = [index for index, (first, end) in enumerate(spans) for _ in range(first, end)]
        segments = []
        for index, ((first, end), stage) in enumerate(zip(spans, placement, strict=True)):
            sources = {segment_of[value.unit] for value in self.inputs(first, end)} | ({index - 1} if index else set())
            work = float(sum(unit.flops for unit in self.units[first:end]))
            segments.append(Segment(first, end, self.units[first].name, stage, tuple(sorted(sources)), work, recompute))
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
            problem = f"the model has no layer {name} to cut at.{suggestion(name, allowed)}"
        elif index == 0:
            problem = f"{name} is where the model starts, so the first segment would be empty."
        else:
            problem = f"{name} shares hidden state with the layer before it, so they must stay together."
        raise ConfigError(f"cuts: {problem} The possible cuts are: {listed}.")
