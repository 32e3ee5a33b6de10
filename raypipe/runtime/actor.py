"""The Ray actor of one stage.

Importing torch is slow, and the actor must answer pings meanwhile. So this module does not import it, and everything
that needs it is in `StageHost`, which `start` imports.
"""

import os
import pickle
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TextIO

import ray

from raypipe.imports import gc_disabled
from raypipe.runtime.rpc import CallThread, StageFailure, StageProcess

_ACTOR_METHODS = ("ping", "start", "call_pickled")


class _LossyStream:
    """A standard stream that drops what it can't write. It leads to the stage's log, whose disk may be full."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class StageActor:
    """Serves the remote calls of one stage. It handles a few itself, and passes the rest to its `StageHost`."""

    def __init__(self) -> None:
        self._host: Any = None

    def call(self, method: str, *args: Any) -> Any:
        """Call a method by its name. Return its result, or a `StageFailure` if it raises."""
        target = self if method in _ACTOR_METHODS else self._host
        try:
            return getattr(target, method)(*args)
        except Exception as error:
            traceback.print_exc()
            error_class = type(error)
            is_ours = error_class.__module__.startswith("raypipe.")
            return StageFailure(
                error_class=error_class if is_ours else None,
                class_name=error_class.__name__,
                message=str(error),
                traceback=traceback.format_exc(),
            )

    def call_pickled(self, request: bytes) -> Any:
        """Unpickle a method's name and arguments, and call it."""
        method, args = pickle.loads(request)
        return self.call(method, *args)

    def ping(self) -> StageProcess:
        """Return where this process runs, and how far it has come with starting."""
        node_id = ray.get_runtime_context().get_node_id()
        return StageProcess(node_id, os.getpid(), imported_modules=len(sys.modules))

    def start(self, worker: int, device_type: str, threads: int, default_environment: dict[str, str]) -> None:
        """Import torch and create the `StageHost`."""
        sys.stdout = _LossyStream(sys.stdout)
        sys.stderr = _LossyStream(sys.stderr)
        for name, value in default_environment.items():
            os.environ.setdefault(name, value)
        with gc_disabled():
            from raypipe.runtime.stage_host import StageHost

        self._host = StageHost(worker, device_type, threads)


@dataclass(frozen=True)
class ActorClient:
    """The `StageClient` of a `StageActor` that runs as a Ray actor, with a concurrency group for each side thread."""

    handle: Any
    node_id: str | None

    def submit(self, thread: CallThread, method: str, *args: Any) -> Any:
        options = {}
        if thread is not CallThread.MAIN:
            options["concurrency_group"] = thread.value
        return self.handle.call.options(**options).remote(method, *args)
