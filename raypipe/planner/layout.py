"""Checking `stages`, `cuts` and `placement` against the model."""

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.messages import format_list_setting
from raypipe.partition.graph import ModelGraph
from raypipe.planner.tying import parts_ties, reunited, tied_placement, tied_units
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS


def check_layout(config: Config, graph: ModelGraph, stages: int) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The cuts and the placement that the user fixed, or None if they are for the planner to choose."""
    if config.alg == "ddp":
        return (), (0,)
    most = len(graph.cut_points) + 1
    for key, count in (("stages", stages), ("segments", config.segments or 1)):
        if count > most:
            bound = min(graph.forbidden_cuts, default=None)
            reason = f", since {graph.units[bound].name} shares hidden state with earlier layers" if bound else ""
            raise ConfigError(
                f"{key}={count} is more than the {most} pieces that this model can be cut into{reason}. "
                f"Set {key} to {most} or less."
            )
    if config.segments and config.segments < stages:
        raise ConfigError(f"segments={config.segments} is too few for stages={stages}. Set it to {stages} or more.")
    if isinstance(config.recompute, list) and any(index > len(config.cuts or ()) for index in config.recompute):
        raise ConfigError(
            f"recompute={config.recompute} names a segment that cuts does not make. "
            "Give the cuts, or set recompute=auto."
        )
    if config.cuts is None:
        _check_delay(config, config.segments or stages)
        return None
    cuts = tuple(graph.find_cuts(config.cuts))
    segments = len(cuts) + 1
    if segments < stages:
        raise ConfigError(
            f"cuts makes {segments} segment{'s' * (segments > 1)}, too few for stages={stages}. "
            f"Give at least {stages - 1} cuts, or set cuts=auto."
        )
    placement = tuple(config.placement or (index % stages for index in range(segments)))
    if len(placement) != segments:
        raise ConfigError(
            f"placement has {len(placement)} entries, but cuts makes {segments} segments. Give one stage for each."
        )
    if set(placement) != set(range(stages)):
        raise ConfigError(
            f"placement={list(placement)} does not match stages={stages}: it should use each stage from 0 to "
            f"{stages - 1}, and no other. Correct it, or set cuts=auto placement=auto."
        )
    _check_delay(config, segments)
    if config.is_asynchronous:
        _check_ties(config, graph, cuts, placement)
    return cuts, placement


def _check_ties(config: Config, graph: ModelGraph, cuts: tuple[int, ...], placement: tuple[int, ...]) -> None:
    groups, stages = tied_units(graph), max(placement) + 1
    if not parts_ties(groups, cuts, placement):
        return
    parted = (name for tie in graph.ties(graph.segments(cuts, placement)) for name in tie.parameters)
    name = next(name for name in parted if graph.weights[name].trained)
    more_cuts, returning = reunited(graph, groups, cuts, placement)
    if working := tied_placement(groups, cuts, stages):
        fix = f"Set placement={format_list_setting(working)}, or cuts=auto"
    elif len(set(returning)) == stages:
        fix = f"Set cuts={format_list_setting(graph.units[cut].name for cut in more_cuts)} placement={format_list_setting(returning)}"
    else:
        fix = "Set cuts=auto"
    raise ConfigError(
        f"These cuts put the tied weight {name} on several stages, and alg={config.alg} has no moment at which copies "
        f"could agree. {fix}."
    )


def is_delayed(config: Config) -> bool:
    return config.is_asynchronous and ASYNC_ALGORITHMS[config.alg].delayed


def _check_delay(config: Config, segments: int) -> None:
    if is_delayed(config) and config.agg is not None and config.agg < segments - 1:
        raise ConfigError(
            f"alg={config.alg} keeps two versions of the weights, which for {segments} segments needs "
            f"agg={segments - 1} or more, not {config.agg}. Raise agg (and batch with it), or use fewer segments."
        )
