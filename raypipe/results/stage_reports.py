"""What a worker reports about each step, and the trace that is drawn from those reports."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raypipe.io.atomic import write_text
from raypipe.io.storage import Location

TRACE_FORMAT = 1
ACTIVITIES = ("forward", "backward", "update")
"""What a stage spends its time on when it is not idle."""


class TraceSpan(NamedTuple):
    """When one instruction ran."""

    op: str
    """The instruction's operation, such as "forward"."""
    segment: int | None
    """The segment that the instruction ran, if it concerns one."""
    micro_batch: int | None
    """The micro-batch that the instruction ran, if it concerns one."""
    start: float
    """The time at which it began, in seconds since 1970."""
    seconds: float
    """How long it took."""


class StageReport(NamedTuple):
    """What one worker measured during one optimizer step."""

    step: int
    worker: int
    loss: float
    """The loss summed over the step's labels. It is zero on a stage that computes no loss."""
    grad_norm: float
    """The norm of the gradients that this stage counts towards the model's."""
    loss_scale: float
    """The factor by which the loss was scaled, which is 1 unless the precision is fp16."""
    gap: float | None
    """How far the weights moved between a forward pass and its backward pass, or None if that was not measured."""
    staleness: float
    """The staleness of the stage's stalest segment, in optimizer steps, averaged over the step's micro-batches."""
    elapsed_seconds: float
    """The seconds from the start of the stretch to the end of this step."""
    idle: float
    """The share of the step that was spent waiting."""
    activity_shares: dict[str, float]
    """The share of the step that was spent on each of the `ACTIVITIES`."""
    peak_memory: int
    """The most memory used so far, in bytes."""
    spans: list[TraceSpan]
    """The instructions that ran. The list is empty unless the step is traced."""
    correct_labels: int
    """The number of labels that were predicted correctly on this worker, if the task counts them."""
    statistics: list[float]
    """The sums from which the task makes its own metrics. It is empty if the task or this worker has none."""


@dataclass
class ChromeTrace:
    """Collects the reports of traced steps, and writes them in the format that Perfetto and chrome://tracing open."""

    stages: int
    """The number of stages in one replica."""
    reports: list[StageReport] = field(default_factory=list)

    def write(self, path: Location) -> None:
        """Write the trace, with a track for each worker. Write nothing if no step was traced."""
        if not self.reports:
            return
        events = self._make_track_events() + self._make_span_events()
        write_text(path, json.dumps({"format": TRACE_FORMAT, "displayTimeUnit": "ms", "traceEvents": events}))

    def _make_track_events(self) -> list[dict[str, Any]]:
        """Return the events that name each worker's track."""
        workers = sorted({report.worker for report in self.reports})
        has_replicas = len(workers) > self.stages
        events = []
        for worker in workers:
            replica, stage = divmod(worker, self.stages)
            name = f"stage {stage}"
            if has_replicas:
                name += f", replica {replica}"
            events.append({"ph": "M", "name": "thread_name", "pid": 0, "tid": worker, "args": {"name": name}})
        return events

    def _make_span_events(self) -> list[dict[str, Any]]:
        """Return an event for each instruction, timed in microseconds since the first began."""
        first_start = min(span.start for report in self.reports for span in report.spans)
        events = []
        for report in self.reports:
            for span in report.spans:
                events.append(
                    {
                        "ph": "X",
                        "name": str(span.op),
                        "pid": 0,
                        "tid": report.worker,
                        "args": {"step": report.step, "segment": span.segment, "micro_batch": span.micro_batch},
                        "ts": round((span.start - first_start) * 1e6, 1),
                        "dur": round(span.seconds * 1e6, 1),
                    }
                )
        return events
