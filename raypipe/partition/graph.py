"""A model as a list of units, with the activations that pass between them and the parameters that each unit uses."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch

from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.ops.weight_formats import WeightFormat
from raypipe.partition.units import is_block_name
from raypipe.schedules.plan import Segment, Tie

_MAX_CUTS_LISTED = 12


class WeightSpec(NamedTuple):
    """A parameter of the model and how a stage holds it, without its data."""

    names: tuple[str, ...]
    """Its names in the model. A tied parameter has more than one."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    """The dtype of the parameter on a stage, and of its gradient."""
    trained: bool
    packing: WeightFormat | None = None
    """The format of its data, if it is a `PackedWeight`."""
    follows_precision: bool = False
    """Whether it takes the dtype of the arithmetic if that has 16 bits, as the head beside quantized weights does."""
    may_stay_on_host: bool = False
    """Whether it is the embedding of the tokens, and nothing but that."""

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it takes on its device."""
        if self.packing is None:
            return self.numel * self.dtype.itemsize
        return self.packing.count_bytes(math.prod(self.shape[:-1]), self.shape[-1])

    @property
    def is_quantized(self) -> bool:
        """Whether it is held in fewer than 16 bits."""
        return self.packing is not None and self.packing.is_quantized


class ActivationKey(NamedTuple):
    """Names one tensor that a unit returns."""

    unit: int
    """The index of the unit."""
    position: int
    """The index of the tensor in the unit's flattened output."""


@dataclass(frozen=True)
class Unit:
    """The smallest piece between cuts: one call of a block, of half a block, or of another module with parameters."""

    module: str
    """The name of the module. Both halves of a block have the block's name."""
    call_index: int
    """How many times the model has called that module before."""
    reads: frozenset[ActivationKey]
    """The outputs of earlier units that it needs, directly or through the glue."""
    parameters: frozenset[str]
    """The parameters that it needs, directly or through the glue."""
    flops: int
    """The floating-point operations of its forward pass in the dry run."""
    droppable: bool = False
    """Whether LayerDrop may skip it. What would have read its output then gets its input."""
    needs_images: bool = False
    """Whether the model skips it on a micro-batch that has no image, as it does the units of its vision tower."""
    large_inputs: frozenset[str] = frozenset()
    """The task's large inputs, such as images, whose data it needs."""
    ends_with: str | None = None
    """For the first half of a block, the name of its last child."""
    begins_with: str | None = None
    """For the second half of a block, the name of its first child."""
    is_repeatable: bool = False
    """Whether transformers vouches that it gives the same again on the same arguments, whatever state it shares."""
    has_overwritten_input: bool = False
    """Whether the model changes one of its arguments in place, during the call or after it."""

    @property
    def is_optional(self) -> bool:
        """Whether some forward passes leave it out."""
        return self.droppable or self.needs_images

    @property
    def name(self) -> str:
        """The name of the module at which the unit begins. A second call of a module adds "#2", and so on."""
        return self._format_name(self.begins_with)

    @property
    def last_name(self) -> str:
        """The name of the module with which the unit ends, in the same format."""
        return self._format_name(self.ends_with)

    @property
    def block_name(self) -> str:
        """The name of the whole call, which both halves of a block share."""
        return self._format_name(None)

    def _format_name(self, child: str | None) -> str:
        name = self.module
        if child:
            name += f".{child}"
        if self.call_index > 0:
            name += f"#{self.call_index + 1}"
        return name


@dataclass(frozen=True)
class ModelGraph:
    """What the dry run learned about a model. A cut is given by the index of the first unit after it."""

    units: tuple[Unit, ...]
    """The units, in the order in which they run."""
    weights: dict[str, WeightSpec]
    """The parameters by name. A tied parameter appears once, under its first name."""
    glue_parameters: frozenset[str]
    """The parameters that the code between units uses."""
    forbidden_cuts: frozenset[int]
    """The units at which no segment can begin, because state reaches them by some other way than a unit's output."""
    uses_python_rng: bool = False
    """Whether the model draws from the generators of Python or NumPy, which are slow to seed."""
    written_weights: frozenset[str] = frozenset()
    """The parameters that the model changes in place."""
    borrowed_weights: frozenset[str] = frozenset()
    """The parameters that go into a product outside their own layers, and so are not cast first."""
    tower_end: int | None = None
    """The unit that returns the features of the images, if the tower before it is made of units of its own."""

    @property
    def cut_points(self) -> list[int]:
        """The units, other than the first, at which a segment can begin."""
        excluded = {self.tower_end, *self.forbidden_cuts}
        return [index for index in range(1, len(self.units)) if index not in excluded]

    @cached_property
    def drops_layers(self) -> bool:
        """Whether LayerDrop may skip any unit."""
        return any(unit.droppable for unit in self.units)

    @cached_property
    def units_needing_grad(self) -> frozenset[int]:
        """The units whose outputs depend on a trained weight. No backward pass has to reach the others."""
        needing_grad: set[int] = set()
        for index, unit in enumerate(self.units):
            producers = {key.unit for key in self.activations_needed(index, index + 1)}
            if index in self.forbidden_cuts:
                producers.add(index - 1)
            if needing_grad & producers or any(self.weights[name].trained for name in unit.parameters):
                needing_grad.add(index)
        return frozenset(needing_grad)

    @cached_property
    def recomputable_units(self) -> frozenset[int]:
        """The units that save something for a backward pass, and can run again instead. The last one has the loss."""
        excluded = {self.units[-1].block_name}
        for index in self.forbidden_cuts:  # these may read hidden state, which may have changed by then
            if not self.units[index].is_repeatable:
                excluded.add(self.units[index].block_name)
        return frozenset(
            index
            for index in self.units_needing_grad
            if is_block_name(self.units[index].module) and self.units[index].block_name not in excluded
        )

    def find_blocks(self, first: int, end: int) -> list[str]:
        """Return the names of the blocks among units `first` to `end - 1` that can be recomputed, in order."""
        indices = filter(self.recomputable_units.__contains__, range(first, end))
        return list(dict.fromkeys(self.units[index].block_name for index in indices))

    def activations_needed(self, first: int, end: int, ran: Collection[int] = ()) -> set[ActivationKey]:
        """Return the activations that units `first` to `end - 1` may need from earlier units.

        LayerDrop may skip a unit, whose inputs are then needed in place of its outputs. `ran` holds the units that
        are known not to have been skipped.
        """
        needed = set()
        for unit in self.units[first:end]:
            for key in unit.reads:
                needed.add(key)
        if self.drops_layers:
            for index in reversed(range(end)):
                may_be_skipped = self.units[index].droppable and index not in ran
                if may_be_skipped and any(key.unit == index for key in needed):
                    needed |= self.units[index].reads
        return {key for key in needed if key.unit < first}

    def parameter_names(self, segments: Iterable[Segment]) -> set[str]:
        """Return the names of the parameters that `segments` use."""
        names: set[str] = set()
        for segment in segments:
            for unit in self.units[segment.first : segment.end]:
                names |= unit.parameters
        return names

    def large_inputs_read(self, segments: Iterable[Segment]) -> set[str]:
        """Return the names of the task's large inputs whose data `segments` need."""
        names: set[str] = set()
        for segment in segments:
            for unit in self.units[segment.first : segment.end]:
                names |= unit.large_inputs
        return names

    def with_frozen_weights(self) -> "ModelGraph":
        """Return a copy of the graph in which no weight is trained."""
        weights = {name: weight._replace(trained=False) for name, weight in self.weights.items()}
        return replace(self, weights=weights)

    def build_segments(self, cuts: Sequence[int], placement: Sequence[int]) -> tuple[Segment, ...]:
        """Return the segments that begin at unit 0 and at each of `cuts`. `placement` gives each one's stage."""
        bounds = list(pairwise([0, *cuts, len(self.units)]))
        segment_of_unit = []
        for index, (first, end) in enumerate(bounds):
            segment_of_unit += [index] * (end - first)

        segments = []
        for index, ((first, end), stage) in enumerate(zip(bounds, placement, strict=True)):
            sources = {segment_of_unit[key.unit] for key in self.activations_needed(first, end)}
            if index > 0:
                sources.add(index - 1)  # the previous segment always sends the output specs
            segments.append(Segment(first, end, self.units[first].name, stage, tuple(sorted(sources))))
        return tuple(segments)

    def find_ties(self, segments: Sequence[Segment]) -> tuple[Tie, ...]:
        """Return the parameters that `segments` put on more than one stage, grouped by those stages."""
        stages_by_name: dict[str, set[int]] = defaultdict(set)
        for segment in segments:
            for name in self.parameter_names([segment]):
                stages_by_name[name].add(segment.stage)

        names_by_stages: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, stages in sorted(stages_by_name.items()):
            if len(stages) > 1:
                names_by_stages[tuple(sorted(stages))].append(name)
        return tuple(Tie(stages, tuple(names)) for stages, names in names_by_stages.items())

    def param_groups(self, segments: Sequence[Segment]) -> dict[tuple[int, ...], list[str]]:
        """Return the names of the trained parameters, grouped by the indices of the segments that use them."""
        users_by_name: dict[str, list[int]] = {name: [] for name, weight in self.weights.items() if weight.trained}
        for index, segment in enumerate(segments):
            for name in self.parameter_names([segment]) & users_by_name.keys():
                users_by_name[name].append(index)

        groups: dict[tuple[int, ...], list[str]] = {}
        for name, users in users_by_name.items():
            groups.setdefault(tuple(users), []).append(name)
        return groups

    def find_cuts(self, names: Sequence[str]) -> list[int]:
        """Return the units that the `cuts` setting names. A module that holds several units stands for the first."""
        cuts = [self._find_cut(name) for name in names]
        for index in range(1, len(cuts)):
            if cuts[index] <= cuts[index - 1]:
                raise ConfigError(
                    f"cuts: {names[index]} does not run after {names[index - 1]}. List each cut once, in running order."
                )
        return cuts

    def _find_cut(self, name: str) -> int:
        index = self._find_unit(name)
        if index is not None and index in self.cut_points:
            return index

        allowed = [self.units[cut].name for cut in self.cut_points]
        if index is None:
            problem = f"the model has no layer {name} to cut at.{did_you_mean(name, allowed)}"
        elif index == 0:
            problem = f"{name} is where the model starts, so the first segment would be empty."
        else:
            problem = f"{name} shares hidden state with the layer before it, so they must stay together."
        if len(allowed) > _MAX_CUTS_LISTED:
            allowed = [*allowed[:4], "...", *allowed[-4:]]
        raise ConfigError(f"cuts: {problem} The possible cuts are: {', '.join(allowed) or 'none'}.")

    def _find_unit(self, name: str) -> int | None:
        """Return the index of the first unit that is the module `name` or lies inside it."""
        for index, unit in enumerate(self.units):
            if unit.name == name or unit.name.startswith(f"{name}."):
                return index
        return None
