"""From several dry runs to a model's graph: which blocks are halved, and which units a forward pass may skip."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from raypipe.errors import SplitError
from raypipe.ops.randomness import FixedLayerDrop
from raypipe.partition.dry_run import DryRun
from raypipe.partition.graph import ModelGraph, Unit, WeightSpec
from raypipe.partition.image_paths import OtherInputs, add_text_path, runs_same_units
from raypipe.partition.units import UnitDispatcher, may_be_halved


def trace_model(
    dispatcher: UnitDispatcher,
    weights: dict[str, WeightSpec],
    inputs: dict[Any, Any],
    select_prediction: Callable[[Any], Any],
    large_inputs: Iterable[str] = (),
    other_inputs: OtherInputs | None = None,
) -> ModelGraph:
    """Return the graph of a model.

    If the model raises an error, the error gets a note that says where, such as "in layers.3".

    Args:
        dispatcher: The dispatcher of a model whose parameters are all ghosts.
        weights: The specs of those parameters.
        inputs: A small batch of arguments for the model.
        select_prediction: Picks the part of the model's output that the task uses.
        large_inputs: The names of the inputs for which each unit records whether it reads them.
        other_inputs: For a model that reads images beside text, arguments with other numbers of images.
    """
    dry_run = DryRun(dispatcher, weights, inputs, select_prediction, tuple(large_inputs), other_inputs is not None)
    keep_all_layers = FixedLayerDrop(keep=True)

    # Halve every large block, and then run again without the halves that turn out to be of no use.
    candidates = {name for name, module in dispatcher.model.named_modules() if may_be_halved(name, module)}
    graph = dry_run(keep_all_layers, candidates)
    halved = {unit.module for unit in graph.units if unit.ends_with}
    uncuttable = _find_uncuttable_blocks(graph)
    if keep_all_layers.has_drawn or graph.uses_python_rng:
        uncuttable = halved
    halved = halved - uncuttable
    if uncuttable:
        graph = dry_run(keep_all_layers, halved)

    if other_inputs is not None:
        dry_run, graph = _trace_other_inputs(dry_run, graph, halved, other_inputs)
    if keep_all_layers.has_drawn:
        graph_without_layers = dry_run(FixedLayerDrop(keep=False), set())
        graph = _mark_optional_units(graph, always_run={unit.module for unit in graph_without_layers.units})
    return _assign_unused_weights(graph)


def _trace_other_inputs(
    dry_run: DryRun, graph: ModelGraph, halved: set[str], other_inputs: OtherInputs
) -> tuple[DryRun, ModelGraph]:
    """Return a graph that holds for any number of images, and the dry run that gives its units."""
    run_options = (FixedLayerDrop(keep=True), halved)

    def holds_for_fewer_images() -> bool:
        return runs_same_units(graph, replace(dry_run, inputs=other_inputs.fewer_images)(*run_options))

    if not holds_for_fewer_images():  # it calls some layers once for each image, so the whole tower is to be one unit
        dry_run = replace(dry_run, opens_tower=False)
        graph = dry_run(*run_options)
        if not holds_for_fewer_images():
            raise SplitError("the layers that it runs depend on the number of images")
    if other_inputs.no_images is not None:
        graph = add_text_path(graph, replace(dry_run, inputs=other_inputs.no_images)(*run_options))
    return dry_run, graph


def _assign_unused_weights(graph: ModelGraph) -> ModelGraph:
    """Give the first unit the weights that no unit uses, since some stage has to load and save them."""
    unused = set(graph.weights).difference(*(unit.parameters for unit in graph.units))
    first, *others = graph.units
    return replace(graph, units=(replace(first, parameters=first.parameters | unused), *others))


def _find_uncuttable_blocks(graph: ModelGraph) -> set[str]:
    """Return the blocks whose halves share a weight or hidden state, or of which one half has no real work."""
    blocks = set()
    for cut, (first, second) in enumerate(pairwise(graph.units), start=1):
        if not first.ends_with:
            continue
        both_have_work = first.flops and second.flops and second.begins_with
        if cut in graph.forbidden_cuts or first.parameters & second.parameters or not both_have_work:
            blocks.add(first.module)
    return blocks


def _mark_optional_units(graph: ModelGraph, always_run: set[str]) -> ModelGraph:
    """Return `graph` with every unit marked as optional whose module is not in `always_run`."""
    units: list[Unit] = []
    for unit in graph.units:
        # In place of a dropped layer's output, a unit may get what the glue before that layer made of some parameters.
        parameters = unit.parameters
        for key in unit.reads:
            producer = units[key.unit]
            if producer.droppable:
                parameters |= producer.parameters & graph.glue_parameters
        units.append(replace(unit, droppable=unit.module not in always_run, parameters=parameters))
    return replace(graph, units=tuple(units))
