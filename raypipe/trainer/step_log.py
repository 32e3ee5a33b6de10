"""Joining the stages' reports into a row per step, and noticing a run whose loss has stopped being a number."""

import math
import time
from collections import defaultdict

from raypipe.console.display import Display
from raypipe.engine.job import Job
from raypipe.engine.stage import StageProgress
from raypipe.errors import RunError, StageLostError
from raypipe.optim.lr_schedules import learning_rate
from raypipe.results.tables import RunTables, StageReport
from raypipe.results.tensorboard import TensorBoardLogger
from raypipe.results.trace import ChromeTrace
from raypipe.schedules.plan import Plan

_MOST_SKIPPED = 10
_RECENT = 10


class StepLog:
    def __init__(self, job: Job, plan: Plan, tables: RunTables, display: Display, board: TensorBoardLogger) -> None:
        self._job, self._plan, self._tables, self._display, self._board = job, plan, tables, display, board
        self._stages = job.config.workers // job.config.replicas
        self.trace = ChromeTrace(self._stages)
        self._partial: dict[int, list[StageReport]] = defaultdict(list)
        self._elapsed, self._heard = 0.0, time.monotonic()
        self._skipped: list[int] = []
        # A short run can't wait for ten.
        self._patience = min(_MOST_SKIPPED, max(2, job.steps // 2 + 1), job.steps)

    @property
    def in_trouble(self) -> bool:
        """Whether the latest step was skipped."""
        return bool(self._skipped)

    def begin_stretch(self) -> None:
        self._elapsed, self._heard = 0.0, time.monotonic()
        self._show()

    def add(self, progress: list[StageProgress]) -> None:
        for report in (report for stage in progress for report in stage.reports):
            self._partial[report.step].append(report)
        for step in sorted(step for step, reports in self._partial.items() if len(reports) == self._plan.workers):
            self._record(step, sorted(self._partial.pop(step)))
            self._heard = time.monotonic()
            self._show()
        if (limit := self._job.config.step_timeout) and time.monotonic() - self._heard > limit:
            raise StageLostError(f"Step {len(self._tables.steps) + 1} has not ended within step_timeout={limit:g} s.")

    def _record(self, step: int, reports: list[StageReport]) -> None:
        job, rows = self._job, self._job.order.rows_of(step)
        labels, end = int(job.train.label_counts[rows].sum()), max(report.elapsed for report in reports)
        loss = sum(report.loss for report in reports[: self._plan.stages])  # each replica has the sum over all
        norm = math.hypot(*(report.norm for report in reports[: self._plan.stages])) + 0 * loss
        self.trace.reports += [report for report in reports if report.spans]
        self._tables.steps.append(
            {
                "step": step,
                "epoch": job.order.epoch(step),
                "loss": loss / max(labels, 1),
                "lr": learning_rate(job.config.optimizer, step, job.steps),
                "grad_norm": norm,
                "tokens": int(job.train.token_counts[rows].sum()),
                "labels": labels,
                "seconds": end - self._elapsed,
                "loss_scale": reports[0].loss_scale,
            }
            | ({"acc": 100 * sum(each.correct for each in reports) / max(labels, 1)} if job.task.classifies else {})
        )
        self._elapsed = end
        self._tables.stages += [
            {
                "step": step,
                "stage": each.worker % self._stages,
                "replica": each.worker // self._stages,
                "grad_norm": each.norm,
                "gap": each.gap,
                "staleness": each.staleness,
                "idle": each.idle,
                "peak_memory": each.peak_memory,
            }
            | each.shares
            for each in reports
        ]
        self._board.add_step(self._tables.steps[-1], self._tables.stages[-len(reports) :])
        if not math.isfinite(norm):
            if reports[0].loss_scale == 1 or not math.isfinite(loss):  # or it is how fp16 finds its scale
                self._skip(step)
        elif labels:
            self._skipped.clear()

    def _skip(self, step: int) -> None:
        self._skipped.append(step)
        where = " by the segments that it reached" if self._job.config.is_asynchronous else ""
        if len(self._skipped) >= self._patience:
            raise RunError(
                f"The loss or its gradient has been NaN or infinite since step {self._skipped[0]}, so the run was "
                f"stopped. Each such step was skipped{where}. Check the model and the data, "
                "or start in a new out with a lower optimizer.lr."
            )
        if len(self._skipped) == 1:
            self._display.warn(f"Step {step} was skipped{where}: its loss or gradient is NaN or infinite.")

    def _show(self) -> None:
        recent, done = self._tables.steps[-_RECENT:], len(self._tables.steps)
        details, left = [], None
        if recent:
            seconds = sum(row["seconds"] for row in recent)
            left = (self._job.steps - done) * seconds / len(recent)
            if losses := [row["loss"] for row in recent if row["labels"] and math.isfinite(row["loss"])]:
                details.append(f"recent loss {sum(losses) / len(losses):.3f}")
            details.append(f"{sum(row['tokens'] for row in recent) / seconds:,.0f} tokens/s")
        self._display.advance("Training", done, self._job.steps, "  ".join(details), left)
