"""Tracing a model that reads images, whose path through its units depends on what a micro-batch holds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from raypipe.errors import SplitError
from raypipe.partition.graph import ActivationKey, ModelGraph, Unit


class OtherInputs(NamedTuple):
    """Further arguments for the model, on which it may run other units than in its first dry run."""

    fewer_images: dict[Any, Any]
    no_images: dict[Any, Any] | None
    """None if the model's processor takes no text without images."""


def runs_same_units(graph: ModelGraph, other: ModelGraph) -> bool:
    """Return whether two dry runs made the same calls."""
    return [unit.name for unit in graph.units] == [unit.name for unit in other.units]


def add_text_path(graph: ModelGraph, text_graph: ModelGraph) -> ModelGraph:
    """Return `graph` with the units marked that text does not reach, and with all that the others need on text."""
    indices = _match_units(text_graph.units, graph.units)
    units = [replace(unit, needs_images=True) for unit in graph.units]
    for index, text_unit in zip(indices, text_graph.units, strict=True):
        unit = graph.units[index]
        reads = {ActivationKey(indices[key.unit], key.position) for key in text_unit.reads}
        units[index] = replace(unit, reads=unit.reads | reads, parameters=unit.parameters | text_unit.parameters)

    forbidden_cuts = set(graph.forbidden_cuts)
    for cut in text_graph.forbidden_cuts:
        forbidden_cuts.update(range(indices[cut - 1] + 1, indices[cut] + 1))
    return replace(
        graph,
        units=tuple(units),
        glue_parameters=graph.glue_parameters | text_graph.glue_parameters,
        forbidden_cuts=frozenset(forbidden_cuts),
        written_weights=graph.written_weights | text_graph.written_weights,
        borrowed_weights=graph.borrowed_weights | text_graph.borrowed_weights,
    )


def _match_units(some_units: Sequence[Unit], all_units: Sequence[Unit]) -> list[int]:
    """Return the index of each of `some_units` among `all_units`: the earliest that fits, as a segment finds it."""
    candidates = iter(enumerate(all_units))
    indices = []
    for unit in some_units:
        index = next((index for index, other in candidates if other.module == unit.module), None)
        if index is None:
            raise SplitError(f"it runs {unit.name} on text alone, and not at that point beside images")
        indices.append(index)
    return indices
