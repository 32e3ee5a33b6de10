"""What a run does after a fault: whether it restarts, and what it changes first."""

from typing import Any, NamedTuple

from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.engine.job import Job
from raypipe.errors import LinkSetupError, RunError, StageLostError, StageMemoryError
from raypipe.messages import format_list_setting, format_setting
from raypipe.planner.leaner import find_leaner_layout
from raypipe.schedules.plan import Plan

RESTART_NOTICE = "Restarting from the last checkpoint"
"""These words are in the warning of every restart."""


class FailedStep(NamedTuple):
    """The job and the plan of a training step during which a stage was lost."""

    job: Job
    plan: Plan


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
        self._links_have_worked = False
        self._links_failed_last = False

    def apply_lean_layout(self, config: Config, workers: int) -> Config:
        """Return `config` with the leaner plan for this many workers, if there is one."""
        return config.with_changes(**self._lean_layouts.get(workers, {}))

    def note_open_links(self) -> None:
        """Note that an attempt has opened all its links."""
        self._links_have_worked = True
        self._links_failed_last = False

    def retry_links(self, error: LinkSetupError) -> bool:
        """Announce a restart and return True, if the failure may pass and is not the second in a row.

        It may if the links have worked before, or if a stage died, which can have any cause.
        """
        may_pass = (self._links_have_worked or error.is_crash) and not self._links_failed_last
        self._links_failed_last = True
        if not may_pass or self.restarts == self._config.retries:
            return False
        self._announce(error.problem)
        return True

    def retry_lost_stage(self, error: StageLostError, step: FailedStep | None) -> None:
        """Announce a restart, or raise `RunError` if there is to be none."""
        has_retries = self.restarts < self._config.retries
        fix = f"Resume out={self._config.out}"
        changes = ""
        if isinstance(error, StageMemoryError):
            if step is not None and has_retries:
                changes = self._make_leaner(step, error.worker)
            elif step is not None and len(step.plan.recomputed) < len(step.plan.segments):
                fix += " with recompute=true, or"
            fix += " with more stages, or start in a new out with a higher agg"

            saved_steps = self._store.complete_steps()
            failed_here_before = saved_steps == self._saved_steps_at_last_oom
            self._saved_steps_at_last_oom = saved_steps
            if failed_here_before and not changes:
                raise RunError(f"{error} That has happened twice in a row. {fix}.") from None

        if not has_retries:
            raise RunError(f"{error} It has had its {self.restarts} retries. {fix}.") from None
        self._announce(str(error), changes)

    def _announce(self, fault: str, changes: str = "") -> None:
        self.restarts += 1
        self._display.warn(f"{fault} {RESTART_NOTICE} ({self.restarts} of {self._config.retries}){changes}.")

    def _make_leaner(self, step: FailedStep, worker: int | None) -> str:
        """Choose a leaner plan for the next attempts, and return a phrase that says how. Return "" if there is none."""
        plan = step.plan
        layout = find_leaner_layout(step.job, plan, None if worker is None else worker % plan.stages)
        if layout is None:
            return ""
        self._lean_layouts[plan.workers] = layout

        recompute = layout["recompute"]
        changes = [
            f"recompute={format_list_setting(recompute) if isinstance(recompute, list) else format_setting(recompute)}"
        ]
        if layout["schedule"] != plan.schedule:
            changes.append(f"schedule={layout['schedule']}")
        if layout["offload_embedding"] and not plan.host_weights:
            changes.append("offload_embedding=true")
        return f" with {' '.join(changes)}, which needs less memory and gives the same result"
