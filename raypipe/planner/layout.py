"""Checking `stages`, `cuts` and `placement` against the model."""

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.models.graph import ModelGraph


def given_layout(config: Config, graph: ModelGraph, stages: int) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The cuts and the placement that the user fixed, or None if they are for the planner to choose."""
    if config.alg == "ddp":
        return (), (0,)
    most = len(graph.cut_points) + 1
    for key, count in (("stages", stages), ("segments", config.segments or 1)):
        if count > most:
            bound = min(graph.bonds, default=None)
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
    return cuts, placement
