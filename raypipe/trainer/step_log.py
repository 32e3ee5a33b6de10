"""Joining the stages' reports into a row for each step, and stopping a run whose loss is no longer finite."""

import math
import time
from collections import defaultdict

from raypipe.console.display import Display
from raypipe.engine.job import Job
from raypipe.engine.stage import StageProgress
from raypipe.errors import RunError, StageLostError
from raypipe.optim.lr_schedules import compute_lr
from raypipe.results.stage_reports import ChromeTrace, StageReport
from raypipe.results.tables import STEP_SECONDS_COLUMN, RunTables, TableRow
from raypipe.schedules.plan import Plan
from raypipe.trainer.reporting import Reporter

_MAX_SKIPPED_STEPS = 10
_RECENT_STEPS = 10
"""The progress bar shows the mean loss and speed of this many steps."""


class StepLog:
    """Records each step in the tables, with the reporter and on the progress bar, once every worker has reported it."""

    def __init__(self, job: Job, plan: Plan, tables: RunTables, display: Display, reporter: Reporter) -> None:
        self._job = job
        self._plan = plan
        self._tables = tables
        self._display = display
        self._reporter = reporter
        self.trace = ChromeTrace(job.config.stages)

        self._pending_reports: dict[int, list[StageReport]] = defaultdict(list)
        self._stretch_seconds = 0.0
        """From the start of the stretch to the end of the latest recorded step."""
        self._last_step_time = time.monotonic()
        self._skipped_steps: list[int] = []
        """The steps that were skipped since the last good one."""
        over_half_of_run = max(2, job.steps // 2 + 1)
        self._max_skipped = min(_MAX_SKIPPED_STEPS, over_half_of_run, job.steps)

    @property
    def last_step_was_skipped(self) -> bool:
        """Whether the latest step made no update, because its loss or gradient was not finite."""
        return bool(self._skipped_steps)

    def begin_stretch(self) -> None:
        """Restart the clocks before a stretch of steps."""
        self._stretch_seconds = 0.0
        self._last_step_time = time.monotonic()
        self._show_progress()

    def add(self, progress: list[StageProgress]) -> None:
        """Take the workers' latest reports. Raise `StageLostError` if no step has ended within `step_timeout`."""
        for stage_progress in progress:
            for report in stage_progress.reports:
                self._pending_reports[report.step].append(report)

        for step in sorted(self._pending_reports):
            if len(self._pending_reports[step]) == self._plan.workers:
                reports = sorted(self._pending_reports.pop(step), key=lambda report: report.worker)
                self._record(step, reports)
                self._last_step_time = time.monotonic()
                self._show_progress()

        timeout = self._job.config.step_timeout
        if timeout is not None and time.monotonic() - self._last_step_time > timeout:
            step = self._tables.position["step"] + 1
            raise StageLostError(f"Step {step} has not ended within step_timeout={timeout:g} s.")

    def _record(self, step: int, reports: list[StageReport]) -> None:
        step_row = self._step_row(step, reports)
        stage_rows = [self._stage_row(report) | {STEP_SECONDS_COLUMN: step_row["seconds"]} for report in reports]
        self._stretch_seconds = max(report.elapsed_seconds for report in reports)
        self._tables.steps.append(step_row)
        self._tables.stages += stage_rows
        self._reporter.add_step(step_row, stage_rows)
        self.trace.reports += [report for report in reports if report.spans]

        if math.isfinite(step_row["grad_norm"]):
            if step_row["labels"]:
                self._skipped_steps.clear()
        elif step_row["loss_scale"] == 1 or not math.isfinite(step_row["loss"]):
            # With a higher loss scale, a gradient that overflows is only how fp16 finds its scale.
            self._note_skipped(step)

    def _step_row(self, step: int, reports: list[StageReport]) -> TableRow:
        job = self._job
        examples = job.order.get_step_indices(step)
        label_count = int(job.train.label_counts[examples].sum())
        first_replica = reports[: self._plan.stages]  # each replica has the sums over all of them
        loss = sum(report.loss for report in first_replica)
        grad_norm = math.hypot(*(report.grad_norm for report in first_replica))
        if not math.isfinite(loss):
            grad_norm = math.nan

        seconds = max(report.elapsed_seconds for report in reports) - self._stretch_seconds
        tokens = int(job.train.token_counts[examples].sum())
        flops = self._plan.flops_per_token * int(job.train.lengths[examples].sum())
        possible_flops = self._plan.matrix_flops_per_second * seconds
        row = {
            "step": step,
            "epoch": job.order.epoch(step),
            "loss": loss / max(label_count, 1),
            "lr": compute_lr(job.config.optimizer, step, job.steps),
            "grad_norm": grad_norm,
            "tokens": tokens,
            "labels": label_count,
            "seconds": seconds,
            "loss_scale": reports[0].loss_scale,
            "tokens_per_second": tokens / seconds if seconds > 0 else None,
            "mfu": flops / possible_flops if flops and possible_flops > 0 else None,
        }
        if job.task.classifies:
            row["acc"] = 100 * sum(report.correct_labels for report in reports) / max(label_count, 1)
        statistics = [report.statistics for report in reports if report.statistics]
        if statistics:
            row |= job.task.compute_step_metrics([sum(values) for values in zip(*statistics, strict=True)])
        return row

    def _stage_row(self, report: StageReport) -> TableRow:
        replica, stage = divmod(report.worker, self._job.config.stages)
        return {
            "step": report.step,
            "stage": stage,
            "replica": replica,
            "grad_norm": report.grad_norm,
            "gap": report.gap,
            "staleness": report.staleness,
            "idle": report.idle,
            "peak_memory": report.peak_memory,
            **report.activity_shares,
        }

    def _note_skipped(self, step: int) -> None:
        self._skipped_steps.append(step)
        where = " by the segments that it reached" if self._job.config.is_asynchronous else ""
        if len(self._skipped_steps) >= self._max_skipped:
            raise RunError(
                f"The loss or its gradient has been NaN or infinite since step {self._skipped_steps[0]}, so the run "
                f"was stopped. Each such step was skipped{where}. Check the model and the data, "
                "or start in a new out with a lower optimizer.lr."
            )
        if len(self._skipped_steps) == 1:
            self._display.warn(f"Step {step} was skipped{where}: its loss or gradient is NaN or infinite.")

    def _show_progress(self) -> None:
        done = self._tables.position["step"]
        recent = self._tables.steps[-_RECENT_STEPS:]
        details = []
        seconds_left = None
        if recent:
            seconds = sum(row["seconds"] for row in recent)
            tokens = sum(row["tokens"] for row in recent)
            losses = [row["loss"] for row in recent if row["labels"] and math.isfinite(row["loss"])]
            seconds_left = (self._job.steps - done) * seconds / len(recent)
            if losses:
                details.append(f"recent loss {sum(losses) / len(losses):.3f}")
            details.append(f"{tokens / seconds:,.0f} tokens/s")
        self._display.show_progress("Training", done, self._job.steps, "  ".join(details), seconds_left)
