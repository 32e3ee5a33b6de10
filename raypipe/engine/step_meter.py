"""Timing steps and carrying their numbers to the host, without making the stage wait for its device."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypipe.engine.memory import peak_memory
from raypipe.results.tables import ACTIVITIES, Span, StageReport
from raypipe.schedules.program import Instruction, Op

_ACTIVITY = {Op.FORWARD: "forward", Op.BACKWARD: "backward", Op.WEIGHT_GRADS: "backward"}


class StepStats(NamedTuple):
    """A stage's numbers of one step, still on its device."""

    loss: Tensor
    norm: Tensor
    loss_scale: Tensor | None
    gap: Tensor | None = None
    staleness: float = 0.0


class _HostEvent:
    """On a CPU, what `torch.cuda.Event` is on a GPU."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later.time - self.time) * 1000


class _Step(NamedTuple):
    number: int
    values: Tensor
    has_gap: bool
    staleness: float
    previous: Any
    end: Any
    busy: list[tuple[Instruction, Any, Any]]
    peak_memory: int


class StepMeter:
    """The stage's thread records; another thread collects what the device has finished."""

    def __init__(self, worker: int, device: torch.device, traced_steps: int) -> None:
        self._worker, self._device, self._traced_steps = worker, device, traced_steps
        self._steps: deque[_Step] = deque()
        self._elapsed = 0.0
        self.start()

    def start(self) -> None:
        """Begin a stretch of steps. All earlier reports must have been collected."""
        self._previous, self._elapsed = self._event(), 0.0
        self._began = time.time()
        self._busy: list[tuple[Instruction, Any, Any]] = []

    @contextmanager
    def busy(self, instruction: Instruction, timed: bool) -> Iterator[None]:
        start = self._event() if timed else None
        yield
        if timed:
            self._busy.append((instruction, start, self._event()))

    def end_step(self, number: int, figures: StepStats, hits: Tensor | None) -> None:
        filled = [torch.ones_like(figures.loss) if each is None else each for each in figures[:4]]
        filled.append(torch.zeros_like(figures.loss) if hits is None else hits.to(figures.loss.dtype))
        values, end = torch.stack(filled).to("cpu", non_blocking=True), self._event()
        facts = figures.gap is not None, figures.staleness, self._previous, end, self._busy, peak_memory(self._device)
        self._steps.append(_Step(number, values, *facts))
        self._previous, self._busy = end, []

    def finish(self) -> None:
        """Wait until every recorded step can be collected."""
        self._previous.synchronize()

    def collect(self) -> list[StageReport]:
        reports = []
        while self._steps and self._steps[0].end.query():
            step = self._steps.popleft()
            seconds = step.previous.elapsed_time(step.end) / 1000
            shares = dict.fromkeys(ACTIVITIES, 0.0)
            for instruction, start, end in step.busy:
                shares[_ACTIVITY.get(instruction.op, "update")] += start.elapsed_time(end) / 1000 / seconds
            spans = self._spans(step) if self._traced_steps > 0 else []
            self._traced_steps -= 1
            self._elapsed += seconds
            loss, norm, scale, gap, hits = step.values.tolist()
            numbers = loss, norm, scale, gap if step.has_gap else None, step.staleness
            times = self._elapsed, max(0.0, 1 - sum(shares.values())), shares
            reports.append(StageReport(step.number, self._worker, *numbers, *times, step.peak_memory, spans, int(hits)))
        return reports

    def _event(self) -> Any:
        if self._device.type == "cpu":
            return _HostEvent()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _spans(self, step: _Step) -> list[Span]:
        origin = self._began + self._elapsed
        return [
            Span(
                each.op,
                each.segment,
                each.micro,
                origin + step.previous.elapsed_time(start) / 1000,
                start.elapsed_time(end) / 1000,
            )
            for each, start, end in step.busy
        ]
