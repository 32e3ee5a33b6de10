"""Noticing that a stage is frozen, while it starts and afterwards."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import psutil
import ray

from raypipe.errors import StageLostError
from raypipe.runtime.rpc import CallThread, StageClient, StageProcess, submit_on_node

_PING_INTERVAL_SECONDS = 1.0
_MIN_NODE_TIMEOUT_SECONDS = 60.0  # a probe may have to start a Ray worker on a busy node
_KILL_WAIT_SECONDS = 5.0
_PROBE_SAMPLES = 10
_PROBE_SAMPLE_SECONDS = 0.05

# A stage may make no progress with starting for this many times `freeze_timeout`, and at least for these seconds.
_START_TIMEOUTS = 3
_MIN_START_SECONDS = 20.0
_NODE_PROBE_DELAY_SECONDS = 5.0  # a process usually answers sooner, and a probe would only take cores from it
_INSTALL_TIMEOUT_SECONDS = 900.0  # for a node that has to install the job's runtime environment first


class Watchdog:
    """Tells a frozen stage from a slow one.

    A stage answers pings from a side thread, however long its step takes. One that has gone silent may merely be
    holding the GIL, so a task on its node probes the process from outside. It is frozen only if it does no work either.

    A stage that is starting must make progress: import more modules, or take more memory. Being busy is not enough,
    since a GPU's driver that hangs may spin. Before its first answer, its time counts from when a task has shown that
    its node can start a process.
    """

    def __init__(self, worker: int, client: StageClient) -> None:
        self._worker = worker
        self._client = client
        self._process: StageProcess | None = None
        """The stage's latest answer to a ping."""
        self._probed_memory = 0
        self._ping_ref: Any = None
        self._probe_ref: Any = None
        self._probe_started_at = 0.0
        self._last_alive_at = time.monotonic()  # when the stage last answered, or was seen at work
        self._last_start_progress_at = time.monotonic()
        self._is_node_ready = client.node_id is None
        self.is_starting = True
        """Whether the stage has yet to import torch or to open its device."""

    def check(self, timeout: float) -> None:
        """Raise `StageLostError` if the stage is frozen. Call this often. It never waits for the stage."""
        now = time.monotonic()
        if self._ping_ref is not None and _is_ready(self._ping_ref):
            self._take_answer(now)

        silent_seconds = now - self._last_alive_at
        if self._ping_ref is None:
            if self._process is None or silent_seconds > _PING_INTERVAL_SECONDS:
                self._ping_ref = self._client.submit(CallThread.CONTROL, "ping")
                self._last_alive_at = now  # silence counts only from when the stage was asked
        elif self._process is None:
            if not self._is_node_ready and silent_seconds > _NODE_PROBE_DELAY_SECONDS:
                self._probe_node(now)
        elif silent_seconds > timeout / 4:
            self._probe_process(self._process, now, timeout)

        if self.is_starting and self._is_node_ready:
            self._check_start(now, max(_START_TIMEOUTS * timeout, _MIN_START_SECONDS))

    def _take_answer(self, now: float) -> None:
        with suppress(ray.exceptions.RayError):  # a death is reported by the call that waits for this stage
            answer = ray.get(self._ping_ref)
            if answer != self._process:
                self._last_start_progress_at = now
            self._process = answer
            self._is_node_ready = True
        self._ping_ref = None
        self._probe_ref = None
        self._last_alive_at = now

    def _check_start(self, now: float, timeout: float) -> None:
        if now - self._last_start_progress_at <= timeout:
            return
        if self._process is not None:
            self._kill(self._process)
        raise StageLostError(
            f"Stage {self._worker} is frozen: for {timeout:g} s it has made no progress with starting."
        )

    def _probe_node(self, now: float) -> None:
        """Start a task on the node of a stage that has never answered, or act on the task that is under way."""
        assert self._client.node_id is not None
        if self._probe_ref is None:
            self._probe_ref = submit_on_node(self._client.node_id, _do_nothing)
            self._probe_started_at = now
        elif _is_ready(self._probe_ref):
            if not any(node["Alive"] and node["NodeID"] == self._client.node_id for node in ray.nodes()):
                raise StageLostError(f"The node of stage {self._worker} died.")
            self._probe_ref = None
            self._is_node_ready = True
            self._last_start_progress_at = now
        elif now - self._probe_started_at > _INSTALL_TIMEOUT_SECONDS:
            raise StageLostError(
                f"The node of stage {self._worker} has started no process in {_INSTALL_TIMEOUT_SECONDS:g} s."
            )

    def _probe_process(self, process: StageProcess, now: float, timeout: float) -> None:
        """Start a probe of a silent stage, or act on the probe that is under way."""
        if self._probe_ref is None:
            self._probe_ref = submit_on_node(process.node_id, _inspect_process, process.pid)
            self._probe_started_at = now
            return
        if not _is_ready(self._probe_ref):
            if now - self._probe_started_at > max(timeout, _MIN_NODE_TIMEOUT_SECONDS):
                raise StageLostError(f"The node of stage {self._worker} has stopped answering.")
            return

        try:
            is_busy, memory = ray.get(self._probe_ref)
        except ray.exceptions.RayError:
            is_busy, memory = False, 0
        self._probe_ref = None
        if memory > self._probed_memory:  # it may be reading a large library from a slow disk
            self._probed_memory = memory
            self._last_start_progress_at = now
        if is_busy:
            self._last_alive_at = now
        elif self._probe_started_at - self._last_alive_at > timeout:
            self._kill(process)
            raise StageLostError(f"Stage {self._worker} is frozen: for {timeout:g} s it has not answered or computed.")

    def _kill(self, process: StageProcess) -> None:
        """End a frozen process, which would not act on Ray's request to exit."""
        ray.wait([submit_on_node(process.node_id, _kill_process, process.pid)], timeout=_KILL_WAIT_SECONDS)


def _is_ready(ref: Any) -> bool:
    ready, _ = ray.wait([ref], timeout=0)
    return bool(ready)


def _do_nothing() -> None:
    pass


def _inspect_process(pid: int) -> tuple[bool, int]:
    """Return whether a process is busy, and its resident memory in MiB."""
    return _is_process_busy(pid), psutil.Process(pid).memory_info().rss >> 20


def _is_process_busy(pid: int) -> bool:
    """Return whether some thread mostly runs, waits for a core or waits for the disk. Ray's own threads seldom do."""
    busy_samples: Counter[int] = Counter()
    for _ in range(_PROBE_SAMPLES):
        for thread in psutil.Process(pid).threads():
            with suppress(psutil.Error):
                if psutil.Process(thread.id).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                    busy_samples[thread.id] += 1
        time.sleep(_PROBE_SAMPLE_SECONDS)
    return max(busy_samples.values(), default=0) > _PROBE_SAMPLES / 2


def _kill_process(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
