"""Timing steps and carrying their statistics to the host, without making the stage wait for its device."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypipe.engine.memory import peak_memory
from raypipe.results.stage_reports import ACTIVITIES, StageReport, TraceSpan
from raypipe.schedules.program import Instruction, Op

_ACTIVITY_OF_OP = {Op.FORWARD: "forward", Op.BACKWARD: "backward", Op.WEIGHT_GRADS: "backward"}
"""The activity under which an instruction's time is reported. All other instructions count as "update"."""

_Event = Any
"""A `torch.cuda.Event` or a `_HostEvent`."""
_Timing = tuple[Instruction, _Event, _Event]
"""An instruction, with the events at its start and its end."""


class Period(NamedTuple):
    """The time between two events on a device."""

    start: _Event
    end: _Event


class StepStats(NamedTuple):
    """One stage's statistics of one step. The tensors are float scalars that are still on its device."""

    loss: Tensor
    """The loss, summed over the step's labels. Zero on a stage that computes no loss."""
    grad_norm: Tensor
    """The norm of this stage's gradients."""
    loss_scale: Tensor | None = None
    """The loss scale of fp16."""
    gap: Tensor | None = None
    """The mean distance from a forward pass's weights to the current ones at its backward pass, if it is measured."""
    staleness: float = 0.0
    """The mean number of optimizer steps by which a forward pass's weights were out of date."""


class _HostEvent:
    """A point in time on a CPU, with the interface of `torch.cuda.Event`."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later.time - self.time) * 1000


class _RecordedStep(NamedTuple):
    """A step that the stage has issued, and that its device may not have finished yet."""

    number: int
    scalars: Tensor
    """The loss, gradient norm, loss scale, gap, correct predictions and task statistics. Valid once `end` is past."""
    has_gap: bool
    staleness: float
    start: _Event
    end: _Event
    timings: list[_Timing]
    other_work: list[Period]
    peak_memory: int


class StepMeter:
    """Records steps on the stage's thread, for another thread to collect once the device has finished them.

    The reports of the first `steps_to_trace` steps also list every instruction with its time.

    On a stage that several trials share, each has a meter. A step's seconds are then the time that the stage worked on
    it, plus a share of the stage's idle time in proportion to that. So the seconds of all trials add up to the clock's.
    """

    def __init__(self, worker: int, device: torch.device, steps_to_trace: int) -> None:
        self._worker = worker
        self._device = device
        self._steps_to_trace = steps_to_trace
        self._recorded_steps: deque[_RecordedStep] = deque()
        self.on_work: Callable[[Period], None] | None = None
        """Is told of each period that is measured."""
        self.begin_stretch()

    def begin_stretch(self) -> None:
        """Begin a stretch of steps. All earlier reports must have been collected."""
        self._step_start = record_event(self._device)
        self._collected_until = time.time()
        self._collected_seconds = 0.0
        self._timings: list[_Timing] = []
        self._other_work: list[Period] = []

    @contextmanager
    def measure(self, instruction: Instruction, enabled: bool) -> Iterator[None]:
        """Time the enclosed work as `instruction`, if `enabled`."""
        if not enabled:
            yield
            return
        start = record_event(self._device)
        yield
        end = record_event(self._device)
        self._timings.append((instruction, start, end))
        if self.on_work is not None:
            self.on_work(Period(start, end))

    def add_other_work(self, period: Period) -> None:
        """Note a period of this step in which the stage worked for another trial."""
        self._other_work.append(period)

    def end_step(self, number: int, stats: StepStats, correct: Tensor | None, statistics: Tensor | None = None) -> None:
        """Record the end of a step, and start to copy its statistics to the host."""
        loss_scale = torch.ones_like(stats.loss) if stats.loss_scale is None else stats.loss_scale
        gap = torch.zeros_like(stats.loss) if stats.gap is None else stats.gap
        correct = torch.zeros_like(stats.loss) if correct is None else correct.to(stats.loss.dtype)
        scalars = torch.stack([stats.loss, stats.grad_norm, loss_scale, gap, correct])
        if statistics is not None:
            scalars = torch.cat([scalars, statistics.to(scalars.dtype)])
        scalars = scalars.to("cpu", non_blocking=True)
        end = record_event(self._device)  # after the copy, so that the scalars have arrived once this event has passed
        step = _RecordedStep(
            number=number,
            scalars=scalars,
            has_gap=stats.gap is not None,
            staleness=stats.staleness,
            start=self._step_start,
            end=end,
            timings=self._timings,
            other_work=self._other_work,
            peak_memory=peak_memory(self._device),
        )
        self._recorded_steps.append(step)
        self._step_start = end
        self._timings = []
        self._other_work = []

    def end_stretch(self) -> None:
        """Wait until every recorded step can be collected."""
        self._step_start.synchronize()

    def collect_reports(self) -> list[StageReport]:
        """Return a report for each step that the device has finished since the last call."""
        reports = []
        while self._recorded_steps and self._recorded_steps[0].end.query():
            reports.append(self._build_report(self._recorded_steps.popleft()))
        return reports

    def _build_report(self, step: _RecordedStep) -> StageReport:
        own_seconds = dict.fromkeys(ACTIVITIES, 0.0)
        for instruction, start, end in step.timings:
            own_seconds[_ACTIVITY_OF_OP.get(instruction.op, "update")] += _seconds_between(start, end)
        step_seconds = clock_seconds = _seconds_between(step.start, step.end)
        if step.other_work:
            other_seconds = sum(_seconds_between(*period) for period in step.other_work)
            step_seconds *= 1 - other_seconds / (other_seconds + sum(own_seconds.values()))
        time_shares = {activity: seconds / step_seconds for activity, seconds in own_seconds.items()}
        spans = self._build_spans(step) if self._steps_to_trace > 0 else []
        self._steps_to_trace -= 1
        self._collected_seconds += step_seconds
        self._collected_until += clock_seconds

        loss, grad_norm, loss_scale, gap, correct, *statistics = step.scalars.tolist()
        return StageReport(
            step=step.number,
            worker=self._worker,
            loss=loss,
            grad_norm=grad_norm,
            loss_scale=loss_scale,
            gap=gap if step.has_gap else None,
            staleness=step.staleness,
            elapsed_seconds=self._collected_seconds,
            idle=max(0.0, 1 - sum(time_shares.values())),
            activity_shares=time_shares,
            peak_memory=step.peak_memory,
            spans=spans,
            correct_labels=int(correct),
            statistics=statistics,
        )

    def _build_spans(self, step: _RecordedStep) -> list[TraceSpan]:
        """Return the wall-clock time of each instruction of the step that is being collected."""
        spans = []
        for instruction, start, end in step.timings:
            start_time = self._collected_until + _seconds_between(step.start, start)
            seconds = _seconds_between(start, end)
            spans.append(TraceSpan(instruction.op, instruction.segment, instruction.micro, start_time, seconds))
        return spans


def record_event(device: torch.device) -> _Event:
    """Return an event at the end of all that has been issued to `device`."""
    if device.type == "cpu":
        return _HostEvent()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def _seconds_between(start: _Event, end: _Event) -> float:
    return start.elapsed_time(end) / 1000
