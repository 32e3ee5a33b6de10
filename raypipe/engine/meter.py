"""Timing steps and carrying their numbers to the host, without making the stage wait for its device."""

import resource
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypipe.results.tables import StageReport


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
    previous: Any
    end: Any
    busy: list[tuple[Any, Any]]
    peak_memory: int


class Meter:
    """The stage's thread records; another thread collects what the device has finished."""

    def __init__(self, stage: int, device: torch.device) -> None:
        self._stage, self._device = stage, device
        self._steps: deque[_Step] = deque()
        self._elapsed = 0.0
        self.start()

    def start(self) -> None:
        """Begin a stretch of steps. All earlier reports must have been collected."""
        self._previous, self._elapsed = self._event(), 0.0
        self._busy: list[tuple[Any, Any]] = []

    @contextmanager
    def busy(self, timed: bool) -> Iterator[None]:
        start = self._event() if timed else None
        yield
        if timed:
            self._busy.append((start, self._event()))

    def end_step(self, number: int, loss: Tensor, norm: Tensor, own_norm: Tensor) -> None:
        values = torch.stack([loss, norm, own_norm]).to("cpu", non_blocking=True)
        end = self._event()
        self._steps.append(_Step(number, values, self._previous, end, self._busy, self._peak_memory()))
        self._previous, self._busy = end, []

    def finish(self) -> None:
        """Wait until every recorded step can be collected."""
        self._previous.synchronize()

    def collect(self) -> list[StageReport]:
        reports = []
        while self._steps and self._steps[0].end.query():
            step = self._steps.popleft()
            seconds = step.previous.elapsed_time(step.end) / 1000
            busy = sum(start.elapsed_time(end) for start, end in step.busy) / 1000
            self._elapsed += seconds
            loss, norm, own_norm = step.values.tolist()
            idle = max(0.0, 1 - busy / seconds)
            reports.append(
                StageReport(step.number, self._stage, loss, norm, own_norm, self._elapsed, idle, step.peak_memory)
            )
        return reports

    def _event(self) -> Any:
        if self._device.type == "cpu":
            return _HostEvent()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
