"""Calling several stages at once, and turning whatever goes wrong into one error with the first cause."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray

from raypipe.errors import ConfigError, PeerLostError, RaypipeError, RunError, StageLostError, StageMemoryError
from raypipe.messages import first_line
from raypipe.runtime.actor import CallThread, Failure, Line
from raypipe.runtime.watchdog import Watchdog

_log = logging.getLogger(__name__)

# Each look at the stages takes time from cores that they share with the driver, so a long call gets fewer.
_POLL_SECONDS, _LONG_POLL_SECONDS, _LONG_CALL_SECONDS = 0.25, 1.0, 4.0
_GRACE_SECONDS = 3.0  # how long a broken link may wait for its cause to be reported


class Calls:
    def __init__(self, lines: list[Line], freeze_timeout: float) -> None:
        self.lines, self.freeze_timeout = lines, freeze_timeout
        self._watchdogs = [Watchdog(stage, line) for stage, line in enumerate(lines)]

    def call(self, workers: Sequence[int], method: str, *args: Any, lane: CallThread = CallThread.MAIN) -> list[Any]:
        return self.results({worker: self.lines[worker](lane, method, *args) for worker in workers})

    def results(self, calls: dict[int, Any], meanwhile: Callable[[], None] = lambda: None) -> list[Any]:
        """Wait on all stages at once: when one fails, its peers stay blocked for good."""
        waiting, results = {call: worker for worker, call in calls.items()}, dict[int, Any]()
        symptom: tuple[float, PeerLostError] | None = None
        start = time.monotonic()
        while waiting:
            for each in self._watchdogs:
                each.check(self.freeze_timeout)
            is_long = time.monotonic() - start > _LONG_CALL_SECONDS
            done, _ = ray.wait(list(waiting), timeout=_LONG_POLL_SECONDS if is_long else _POLL_SECONDS)
            for call in done:
                stage = waiting.pop(call)
                try:
                    results[stage] = _get(stage, call)
                except PeerLostError as error:
                    symptom = symptom or (time.monotonic(), error)
            if symptom and (not waiting or time.monotonic() - symptom[0] > _GRACE_SECONDS):
                raise StageLostError(str(symptom[1]))
            if not done and not symptom:
                meanwhile()
        return [results[worker] for worker in calls]


def _get(stage: int, call: Any) -> Any:
    try:
        result = ray.get(call)
    except ray.exceptions.RayTaskError as error:
        _log.error("Stage %d:\n%s", stage, error)
        raise RunError(f"Stage {stage} failed: {type(error.cause).__name__}: {first_line(error.cause)}.") from None
    except ray.exceptions.RayError as error:
        _log.error("Stage %d:\n%s", stage, error)
        if getattr(error, "actor_init_failed", False) or isinstance(error, ray.exceptions.RuntimeEnvSetupError):
            cause = str(error).strip().splitlines()[-1]
            raise RunError(f"Stage {stage} could not start: {cause}. Is raypipe installed on every node?") from None
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            raise StageMemoryError(f"The node of stage {stage} ran out of memory.") from None
        is_node = "its node has died" in str(error) or getattr(error, "preempted", False)
        raise StageLostError(f"The {'node' if is_node else 'process'} of stage {stage} died.") from None
    if isinstance(result, Failure):
        _log.error("Stage %d:\n%s", stage, result.trace)
        raise _error(stage, result)
    return result


def _error(stage: int, failure: Failure) -> BaseException:
    if failure.kind is not None and issubclass(failure.kind, RaypipeError):
        return failure.kind(failure.message if failure.kind is ConfigError else f"Stage {stage}: {failure.message}")
    if failure.name in ("ActorDiedError", "ActorUnavailableError", "DistNetworkError", "DistBackendError"):
        return PeerLostError(f"Stage {stage} lost its peer: {failure.message.strip().partition(chr(10))[0]}")
    if failure.name in ("OutOfMemoryError", "MemoryError") or "can't allocate memory" in failure.message:
        return StageMemoryError(f"Stage {stage} ran out of {'GPU ' * ('CUDA' in failure.message)}memory.")
    error = RunError(f"Stage {stage} failed: {failure.name}: {failure.message.strip()}")
    error.add_note(failure.trace)
    return error
