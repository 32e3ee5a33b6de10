"""What a run does after a fault: whether it restarts, and what it changes first."""

from typing import Any

from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.errors import LinkSetupError, RunError, StageLostError, StageMemoryError
from raypipe.messages import format_list_setting
from raypipe.schedules.plan import Plan

RESTART_NOTICE = "Restarting from the last checkpoint"
"""These words are in the warning of every restart."""
_LEANEST_SCHEDULE = "1f1b"


class RestartPolicy:
    """Counts a run's restarts, and remembers the leaner plan that running out of memory has led to."""

    def __init__(self, config: Config, store: CheckpointStore, display: Display) -> None:
        self._config = config
        self._store = store
        self._display = display
        self.restarts = 0
        self._saved_steps_at_last_oom: list[int] | None = None
        self._lean_layouts: dict[int, dict[str, Any]] = {}
        """The settings of the leaner plan, by the number of workers that it is for."""

    def apply_lean_layout(self, config: Config, workers: int) -> Config:
        """Return `config` with the leaner plan for this many workers, if there is one."""
        return config.with_changes(**self._lean_layouts.get(workers, {}))

    def announce_restart(self, error: StageLostError | LinkSetupError, plan: Plan | None) -> None:
        """Warn of a restart, or raise `RunError` if there is to be none. `plan` is what was training, if any."""
        fix = f"Resume out={self._config.out}"
        changes = ""
        if isinstance(error, StageMemoryError):
            fix += " with more stages, or start in a new out with a higher agg"
            if self.restarts < self._config.retries and plan is not None:
                changes = self._make_leaner(plan, error.worker)
            elif plan is not None and len(plan.recomputed) < len(plan.segments):
                fix = fix.replace("with more stages", "with recompute=true or more stages")

            saved_steps = self._store.complete_steps()
            failed_here_before = saved_steps == self._saved_steps_at_last_oom
            self._saved_steps_at_last_oom = saved_steps
            if failed_here_before and not changes:
                raise RunError(f"{error} That has happened twice in a row. {fix}.") from None

        if self.restarts == self._config.retries:
            raise RunError(f"{error} It has had its {self.restarts} retries. {fix}.") from None
        self.restarts += 1
        self._display.warn(f"{error} {RESTART_NOTICE} ({self.restarts} of {self._config.retries}){changes}.")

    def _make_leaner(self, plan: Plan, worker: int | None) -> str:
        """Choose a plan that holds fewer activations, and return a phrase that says how. Return "" if there is none.

        First the stage that was full recomputes. Then all do, under the schedule with the fewest micro-batches in
        flight. The cuts and the micro-batches stay, and so does the result.
        """
        recomputed = set(plan.recomputed)
        schedule = plan.schedule
        if worker is not None and not recomputed.issuperset(plan.segments_on(worker % plan.stages)):
            recomputed.update(plan.segments_on(worker % plan.stages))
        else:
            recomputed.update(range(len(plan.segments)))
            if self._config.alg == "sync" and schedule != "seq":
                schedule = _LEANEST_SCHEDULE

        changes = []
        if recomputed != set(plan.recomputed):
            is_all = len(recomputed) == len(plan.segments)
            changes.append(f"recompute={'true' if is_all else format_list_setting(sorted(recomputed))}")
        if schedule != plan.schedule:
            changes.append(f"schedule={schedule}")
        if not changes:
            return ""
        self._lean_layouts[plan.workers] = {
            "cuts": plan.cuts,
            "placement": plan.placement,
            "recompute": sorted(recomputed),
            "schedule": schedule,
        }
        return f" with {' '.join(changes)}, which needs less memory and gives the same result"
