"""The driver's side of a tracker. Nothing here raises or waits, except for a bounded time at the end of a run."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from raypipe.trackers.protocol import Ending, Entry, TrackedRun

FINAL_WAIT_SECONDS = 30.0
_INTERRUPTED_WAIT_SECONDS = 5.0


class TrackerGroup(NamedTuple):
    """The sweep that a run is a trial of."""

    folder: str
    working_directory: str
    """Where the sweep was started, and so where a tracker's relative paths begin."""


class TrackerSender:
    """Starts the process of one tracker, and feeds it. Whatever goes wrong, `warn` is called at most once."""

    def __init__(
        self, name: str, run: TrackedRun, log: Path, directory: str | None, warn: Callable[[str], None]
    ) -> None:
        self._name = name
        self._log = log
        self._warn = warn
        self._has_warned = False
        self._problem: str | None = None
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self._put(run)
        with log.open("ab") as log_file:
            # In a session of its own, so that Ctrl-C leaves it the time to send what it has.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "raypipe.trackers.process", name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                cwd=directory,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                text=True,
                start_new_session=True,
            )
        threading.Thread(target=self._write_lines, name="raypipe-tracker", daemon=True).start()
        self._listener = threading.Thread(target=self._listen, name="raypipe-tracker", daemon=True)
        self._listener.start()

    def send(self, step: int, scalars: dict[str, float], is_history: bool = False) -> None:
        """Queue some numbers of a step."""
        if self._listener.is_alive():
            self._put(Entry(step, scalars, is_history))
        self._warn_once(self._problem)

    def end(self, ending: Ending) -> None:
        """Tell the tracker how the run has ended."""
        self._put(ending)
        self._lines.put(None)

    def wait(self, deadline: float) -> None:
        """After `end`, wait until all is sent, or until this time of the monotonic clock, and then end the process."""
        try:
            self._listener.join(max(0.0, deadline - time.monotonic()))
        finally:
            is_late = self._listener.is_alive()
            problem = self._problem or ("it has not answered in time" if is_late else None)
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any service that the client has started
            self._process.wait()
        self._warn_once(problem)

    def _put(self, message: Any) -> None:
        self._lines.put(json.dumps(message) + "\n")

    def _write_lines(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:  # `_listen` notices that the process has gone
            for line in iter(self._lines.get, None):
                pipe.write(line)
                pipe.flush()

    def _listen(self) -> None:
        """Note the first problem. The process prints a line for each, and an empty one once it is done."""
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for line in pipe:
                if not line.strip():
                    return
                self._problem = self._problem or line.strip()
        self._problem = self._problem or "its process has ended"

    def _warn_once(self, problem: str | None) -> None:
        if problem is not None and not self._has_warned:
            self._has_warned = True
            self._warn(
                f"report_to={self._name} has failed: {problem.rstrip('.')}. Training is not affected, and the run's "
                f"tables have every number. See logs/{self._log.name} in the run folder."
            )


def close_all(trackers: Sequence[TrackerSender], ending: Ending, is_hurried: bool) -> None:
    """End the trackers, and give them some time to send what they still have."""
    for tracker in trackers:
        tracker.end(ending)
    deadline = time.monotonic() + (_INTERRUPTED_WAIT_SECONDS if is_hurried else FINAL_WAIT_SECONDS)
    for tracker in trackers:
        tracker.wait(deadline)
