"""Telling a frozen stage from a slow one.

A stage answers pings from a thread of its own, however long its step takes. One that has gone silent may merely be
holding Python's lock, so its process is looked at from outside, and is frozen only if it does no work either.
"""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.errors import StageLostError
from raypipe.runtime.actor import CallThread, Line, Whereabouts

_PING_SECONDS = 1.0
_SAMPLES = 10
_START_PATIENCE = 900.0  # its node may have to install a runtime environment first
_NODE_PATIENCE = 60.0  # at least; a look at a process may have to start a worker on a busy node


@dataclass
class Watchdog:
    stage: int
    line: Line
    _where: Whereabouts | None = None
    _ping: Any = None
    _look: Any = None
    _looked: float = 0.0
    _alive: float = field(default_factory=time.monotonic)
    """When it last answered, or was seen at work."""

    def check(self, timeout: float) -> None:
        """Call this often. It never waits for the stage."""
        now = time.monotonic()
        if self._ping is not None and _is_ready(self._ping):
            with suppress(ray.exceptions.RayError):  # a death is reported by the call that waits for this stage
                self._where = ray.get(self._ping)
            self._ping, self._look, self._alive = None, None, now
        if self._ping is None:
            if self._where is None or now - self._alive > _PING_SECONDS:
                self._ping, self._alive = self.line(CallThread.CONTROL, "ping"), now
        elif self._where is None:
            if now - self._alive > _START_PATIENCE:
                raise StageLostError(f"The process of stage {self.stage} has not started in {_START_PATIENCE:g} s.")
        elif now - self._alive > timeout / 4:
            self._examine(self._where, now, timeout)

    def _examine(self, where: Whereabouts, now: float, timeout: float) -> None:
        if self._look is None:
            self._look, self._looked = on_node(where.node, _is_at_work, where.pid), now
        elif _is_ready(self._look):
            look, self._look = self._look, None
            try:
                is_at_work = ray.get(look)
            except ray.exceptions.RayError:
                is_at_work = False
            if is_at_work:
                self._alive = now
            elif self._looked - self._alive > timeout:
                ray.wait([on_node(where.node, _kill, where.pid)], timeout=5)  # it would not heed Ray's request
                raise StageLostError(
                    f"Stage {self.stage} is frozen: for {timeout:g} s it has not answered or computed."
                )
        elif now - self._looked > max(timeout, _NODE_PATIENCE):
            raise StageLostError(f"The node of stage {self.stage} has stopped answering.")


def on_node(node: str, function: Any, *args: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*args)


def _is_ready(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])


def _is_at_work(pid: int) -> bool:
    """Whether one of its threads mostly runs, waits for a core or waits for the disk. Ray's own seldom do."""
    busy = dict[int, int]()
    for _ in range(_SAMPLES):
        for thread in psutil.Process(pid).threads():
            with suppress(psutil.Error):
                is_busy = psutil.Process(thread.id).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
                busy[thread.id] = busy.get(thread.id, 0) + is_busy
        time.sleep(0.05)
    return max(busy.values(), default=0) > _SAMPLES / 2


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
