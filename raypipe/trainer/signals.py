"""Putting off Ctrl-C and SIGTERM for as long as it takes to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from raypipe.errors import Terminated


class Signals:
    def __init__(self) -> None:
        self.caught: KeyboardInterrupt | None = None
        """To be raised as soon as the run is safe."""

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """The first signal is only noted. A second is raised at once."""
        with ExitStack() as stack:
            for number in (
                (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
            ):
                if (before := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    signal.signal(number, self._note)
                    stack.callback(signal.signal, number, before)
            try:
                yield
            except Exception as error:
                if self.caught is None:
                    raise
                self.caught.add_note(f"It could not save first. {error}")  # the signal may have reached the stages too
        if self.caught is not None:
            raise self.caught

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.caught is not None:
            raise self.caught
        self.caught = KeyboardInterrupt() if number == signal.SIGINT else Terminated()
