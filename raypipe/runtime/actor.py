"""The Ray actor that hosts one stage. It imports torch only once it can be pinged."""

import os
import pickle
import traceback
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

import ray

from raypipe.imports import quick_imports


class CallThread(StrEnum):
    """The threads of a stage. The last two let questions and messages through during a stretch of steps."""

    MAIN = "main"
    CONTROL = "control"
    MAIL = "mail"


SIDE_THREADS = {CallThread.CONTROL: 3, CallThread.MAIL: 1}


class Line(Protocol):
    def __call__(self, lane: CallThread, method: str, *args: Any) -> Any:
        """Call a method of a stage's `Host`. Returns an object ref."""


class Whereabouts(NamedTuple):
    node: str
    pid: int


@dataclass(frozen=True)
class Failure:
    """An exception in a stage. It is returned, not raised, so that Ray adds nothing to it and prints nothing."""

    kind: type[BaseException] | None
    """Its class, if that is one of raypipe's own."""
    name: str
    message: str
    trace: str


class StageActor:
    def __init__(self) -> None:
        self._host: Any = None

    def attempt(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self if method in ("ping", "start", "relayed") else self._host, method)(*args)
        except Exception as error:
            traceback.print_exc()
            kind = type(error) if type(error).__module__.startswith("raypipe.") else None
            return Failure(kind, type(error).__name__, str(error), traceback.format_exc())

    def relayed(self, request: bytes) -> Any:
        method, args = pickle.loads(request)
        return self.attempt(method, *args)

    def ping(self) -> Whereabouts:
        return Whereabouts(ray.get_runtime_context().get_node_id(), os.getpid())

    def start(self, *args: Any) -> Any:
        with quick_imports():
            from raypipe.runtime.stage_host import StageHost

        self._host = StageHost(*args)
        return self._host.describe()


@dataclass(frozen=True)
class ActorLine:
    actor: Any

    def __call__(self, lane: CallThread, method: str, *args: Any) -> Any:
        options = {} if lane is CallThread.MAIN else {"concurrency_group": lane.value}
        return self.actor.attempt.options(**options).remote(method, *args)
