"""Which trials of a sweep can share a pipeline, and why the others can't."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raypipe.config import Config, Trait, json_settings, keys_with
from raypipe.engine.job import Workload
from raypipe.sweep.trials import Trial

_MIN_TRIALS_AT_ONCE_LIMIT = 8
_MODEL_KEYS = (
    "model",
    "frozen_precision",
    "precision",
    "deterministic",
    "data.add_tokens",
    "data.image_size",
    "data.processor",
)
"""Beside the devices and the layout, the settings in which trials on the same stages can't differ."""
_COSTLESS_KEYS = ("steps", "epochs", "eval_every", "eval_at_start", "best", "patience", "label_smoothing", "out")
_COSTLESS_SECTIONS = ("optimizer", "checkpoint", "preference")


@dataclass
class SharingGroup:
    """Trials that can run on the same stages."""

    trials: list[Trial] = field(default_factory=list)
    workloads: list[Workload] = field(default_factory=list)
    """One for each kind of trial. Trials of one kind differ in nothing that changes their costs."""
    kinds: dict[str, int] = field(default_factory=dict)
    """For each trial's name, the index of its kind."""

    def limit_trials_at_once(self, stages: int, parallel: int | None) -> int:
        """Return the most trials that are worth running at once. Each takes a process, and a few fill all bubbles."""
        return min(len(self.trials), parallel or max(_MIN_TRIALS_AT_ONCE_LIMIT, 2 * stages))


def group_trials(
    trials: Sequence[Trial], get_workload: Callable[[Trial], Workload]
) -> tuple[list[SharingGroup], dict[str, str]]:
    """Return the groups of two or more trials that can share stages, and for each other trial's name the reason."""
    reasons = {}
    groups: dict[str, SharingGroup] = {}
    kinds: dict[str, int] = {}
    needs_by_group = {}
    for trial in trials:
        workload = get_workload(trial)
        obstacle = _find_obstacle(workload.config)
        if obstacle is not None:
            reasons[trial.name] = obstacle
            continue
        needs = _describe_needs(workload)
        group_key = json.dumps(needs)
        needs_by_group[group_key] = needs
        group = groups.setdefault(group_key, SharingGroup())
        kind_key = describe_costs(workload.config)
        if kind_key not in kinds:
            kinds[kind_key] = len(group.workloads)
            group.workloads.append(workload)
        group.trials.append(trial)
        group.kinds[trial.name] = kinds[kind_key]

    for group_key, group in groups.items():
        if len(group.trials) == 1:
            others = [needs for key, needs in needs_by_group.items() if key != group_key]
            reasons[group.trials[0].name] = _explain_difference(needs_by_group[group_key], others)
    return [group for group in groups.values() if len(group.trials) > 1], reasons


def _find_obstacle(config: Config) -> str | None:
    if config.lora is None:
        return "Only trials with lora can share a model."
    if config.is_asynchronous:
        return f"alg={config.alg} is asynchronous, and needs a schedule of its own."
    if config.step_timeout is not None:
        return "step_timeout is set, and a shared step also lasts through the work of other trials."
    return None


def _describe_needs(workload: Workload) -> dict[str, Any]:
    """Return what a trial must have in common with others on its stages, by the settings that decide it."""
    settings = json_settings(workload.config)
    keys = [*_MODEL_KEYS, *keys_with(Trait.DEVICES, Trait.LAYOUT)]
    needs = {key: settings[key] for key in keys if key != "schedule"}
    needs["alg"] = workload.config.alg == "ddp"
    graph = workload.graph
    needs["task"] = [[unit.name for unit in graph.units], sorted(graph.forbidden_cuts)]
    return needs


def _explain_difference(needs: dict[str, Any], others: list[dict[str, Any]]) -> str:
    if not others:
        return "No other trial is left that could share its model."
    differences = min(([key for key in needs if needs[key] != other[key]] for other in others), key=len)
    return f"Every other trial that could share a model differs from it, the nearest in {differences[0]}."


def describe_costs(config: Config) -> str:
    """Return a key that is equal for trials that have the same plan."""
    settings = json_settings(config)
    kept = ("optimizer.name",)
    costs: dict[str, Any] = {"has momentum": bool(config.optimizer.momentum)}
    for key, value in settings.items():
        is_costless = key in _COSTLESS_KEYS or key.partition(".")[0] in _COSTLESS_SECTIONS
        if key in kept or not is_costless:
            costs[key] = value
    if not config.data.eval_split:  # otherwise it chooses the rows
        del costs["seed"]
    if config.lora is not None:
        costs["lora"] = settings["lora"] | {"alpha": None, "merge": None, "dropout": bool(config.lora.dropout)}
    return json.dumps(costs)
