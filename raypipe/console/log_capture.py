"""Sending the log messages and warnings of Ray and transformers to the run's log, instead of the terminal."""

import io
import logging
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_LOGGERS = ("raypipe", "ray", "ray.tune", "transformers", "huggingface_hub", "py.warnings")
_thread_handler: ContextVar[logging.Handler | None] = ContextVar("thread_handler", default=None)


class _LogHandler(logging.StreamHandler[Any]):
    """Drops a message that can't be written, as on a full disk. `logging` would print a traceback for each."""

    def handle(self, record: logging.LogRecord) -> bool:
        handler = _thread_handler.get() or self
        return super().handle(record) if handler is self else handler.handle(record)

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()


class LogCapture(ExitStack):
    """Captures log messages, in memory until the run has a folder. On exit, logging is as it was before."""

    def __init__(self) -> None:
        super().__init__()
        self._buffer = io.StringIO()
        self._handler = _LogHandler(self._buffer)
        self._handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))

    def capture(self, level: int = logging.NOTSET) -> None:
        """Start capturing. Call this after importing the libraries, which install their handlers at import."""
        self._handler.setLevel(level)
        for logger in map(logging.getLogger, _LOGGERS):
            self.callback(vars(logger).update, {"handlers": logger.handlers, "propagate": logger.propagate})
            logger.handlers = [self._handler]
            logger.propagate = False
        self.enter_context(warnings.catch_warnings())
        warnings.showwarning = _log_warning
        transformers_logging = sys.modules["transformers"].utils.logging
        if transformers_logging.is_progress_bar_enabled():
            transformers_logging.disable_progress_bar()
            self.callback(transformers_logging.enable_progress_bar)

    @contextmanager
    def taking_this_thread(self) -> Iterator[None]:
        """In the place of `capture`: take this thread's messages from the `LogCapture` that captures the process."""
        token = _thread_handler.set(self._handler)
        try:
            yield
        finally:
            _thread_handler.reset(token)

    @property
    def unwritten_text(self) -> str:
        """What was captured before `write_to` was called."""
        return self._buffer.getvalue()

    def write_to(self, path: Path) -> None:
        """Append what has been captured to `path`, and send all later messages there."""
        if self._handler.stream is self._buffer:
            file = path.open("a", encoding="utf-8")
            self.callback(_close_quietly, file)
            self.callback(self._handler.setStream, self._buffer)
            self._buffer.seek(0)
            with suppress(OSError):
                shutil.copyfileobj(self._buffer, file)
            self._handler.setStream(file)


def _close_quietly(file: io.TextIOBase) -> None:
    """Close a log. Its failure to write the last lines must not take the place of the error that ends the run."""
    with suppress(OSError):
        file.close()


def _log_warning(
    message: Any, category: type[Warning], filename: str, lineno: int, file: Any = None, line: Any = None
) -> None:
    logging.getLogger("py.warnings").warning("%s:%d: %s: %s", filename, lineno, category.__name__, message)
