"""Ending a stretch of steps early, at a step on which all stages agree."""

import math
import threading
from collections.abc import Iterator

from raypipe.engine.batches import Batch


class StepGate:
    """The driver first holds every stage, and then lets all of them finish the latest step that any has begun."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_held, self._begun, self._last = False, 0, math.inf

    def admit(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            with self._changed:
                self._changed.wait_for(lambda: not self._is_held)
                if batch.number > self._last:
                    return
                self._begun = batch.number
            yield batch

    def hold(self) -> int:
        """Begin no further step. Returns the latest that was begun."""
        with self._changed:
            self._is_held = True
            return self._begun

    def release(self, last: float) -> None:
        """Go on, up to and including that step."""
        with self._changed:
            self._is_held, self._last = False, last
            self._changed.notify_all()
