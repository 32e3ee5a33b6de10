"""Putting off Ctrl-C and SIGTERM for as long as it takes to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from raypipe.errors import Terminated


class DeferredSignals:
    """Notes the first Ctrl-C or SIGTERM, so that the run can stop at a safe moment. A second one is raised at once."""

    def __init__(self) -> None:
        self.caught: KeyboardInterrupt | None = None
        """The interrupt to raise as soon as the run is saved."""

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Handle the signals within this block, and raise the one that was caught at its end."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # only that thread may set handlers
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous_handler = signal.getsignal(number)
                    if previous_handler not in (None, signal.SIG_IGN):
                        signal.signal(number, self._handle)
                        stack.callback(signal.signal, number, previous_handler)
            try:
                yield
            except Exception as error:
                if self.caught is None:
                    raise
                self.caught.add_note(f"It could not save first. {error}")  # the signal may have reached the stages too
        if self.caught is not None:
            raise self.caught

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.caught is not None:
            raise self.caught
        self.caught = KeyboardInterrupt() if number == signal.SIGINT else Terminated()
