"""What both ends of a remote call to a stage share. Importing this does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class CallThread(StrEnum):
    """The threads on which a stage's process serves calls."""

    MAIN = "main"
    """Loads, trains, evaluates and saves, one call at a time."""
    CONTROL = "control"
    """Answers pings and queries, even during a stretch of steps."""
    DELIVERY = "delivery"
    """Takes in the messages of `transport=ray`, even during a stretch of steps."""


SIDE_THREAD_COUNTS = {CallThread.CONTROL: 3, CallThread.DELIVERY: 1}


class StageClient(Protocol):
    """A handle through which the driver, or another stage, calls one stage's process. It can be pickled."""

    @property
    def node_id(self) -> str | None:
        """The node on which Ray is to start the process. None if the process was running already."""

    def submit(self, thread: CallThread, method: str, *args: Any) -> Any:
        """Start a call to a method of `StageActor` or `StageHost`, and return an object ref.

        The ref resolves to the method's result, or to a `StageFailure` if the method raises.
        """


class StageProcess(NamedTuple):
    """Where a stage runs, and how far it has come with starting. This is its answer to a ping."""

    node_id: str
    pid: int
    imported_modules: int
    """The number of modules that it has imported, which grows while it starts."""


@dataclass(frozen=True)
class StageFailure:
    """An exception in a stage. It is returned, not raised, so that Ray adds nothing to it and prints nothing."""

    error_class: type[BaseException] | None
    """The exception's class if raypipe defines it, and otherwise None."""
    class_name: str
    message: str
    traceback: str


def submit_on_node(node_id: str, function: Callable[..., Any], *args: Any) -> Any:
    """Start `function` as a Ray task on one node, without reserving a core. Return an object ref."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*args)
