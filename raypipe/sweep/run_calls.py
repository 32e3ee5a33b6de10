"""How Tune's actor of a shared trial calls its run, which is in the sweep's process on the same node."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, Protocol

from raypipe.errors import ConfigError, RunError, Terminated

_log = logging.getLogger(__name__)
_BACKLOG = 128
_POLL_SECONDS = 0.1


class ServedRuns(Protocol):
    """The runs, by their trials' names. `SharedTrials` implements this."""

    def advance(self, name: str) -> dict[str, Any]: ...

    def request_stop(self, name: str) -> bool: ...

    def end(self, name: str) -> None: ...


@dataclass(frozen=True)
class RunProxy:
    """Stands for the `TrialRun` of one trial in the sweep's process."""

    address: str
    name: str

    def advance(self) -> dict[str, Any]:
        result: dict[str, Any] = self._call("advance")
        return result

    def request_stop(self) -> bool:
        return bool(self._call("request_stop"))

    def save(self) -> None:
        """Do nothing: a sweep file has no scheduler that pauses a trial."""

    def close(self) -> None:
        """Do nothing: the sweep's process closes the run when Tune ends the trial, even if this actor has died."""

    def _call(self, method: str) -> Any:
        with Client(self.address) as connection:
            connection.send((method, self.name))
            answer = connection.recv()
        if isinstance(answer, BaseException):
            raise answer
        return answer


class RunServer:
    """Takes the calls of Tune's actors at a Unix socket, in a folder that only this user can open."""

    def __init__(self, trials: ServedRuns) -> None:
        self._trials = trials
        self._threads: list[threading.Thread] = []

    @contextmanager
    def listening(self) -> Iterator[str]:
        """Yield the socket's address. Each call runs in a thread of its own, which may outlast the block."""
        with Listener(family="AF_UNIX", backlog=_BACKLOG) as listener:
            address = str(listener.address)
            is_closing = threading.Event()

            def accept_calls() -> None:
                while True:
                    connection = listener.accept()
                    if is_closing.is_set():
                        connection.close()
                        return
                    self._start_thread(self._answer, connection)

            acceptor = threading.Thread(target=accept_calls, name="raypipe-trials", daemon=True)
            acceptor.start()
            try:
                yield address
            finally:
                is_closing.set()
                Client(address).close()
                acceptor.join()

    def end_in_background(self, name: str) -> None:
        """Begin to end a trial's run."""
        self._start_thread(self._trials.end, name)

    def join(self, while_waiting: Callable[[], None] = lambda: None) -> None:
        """Wait for all calls."""
        for thread in self._threads:
            while thread.is_alive():
                while_waiting()
                thread.join(_POLL_SECONDS)

    def _start_thread(self, function: Any, argument: Any) -> None:
        thread = threading.Thread(target=function, args=[argument], name="raypipe-trial", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _answer(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):  # the actor has died, which Tune notices
            method, name = connection.recv()
            connection.send(self._call(method, name))

    def _call(self, method: str, name: str) -> Any:
        """Return the result of a call, or its error in a form that can be pickled."""
        try:
            return self._trials.advance(name) if method == "advance" else self._trials.request_stop(name)
        except Terminated as stop:
            return stop
        except ConfigError as error:
            return ConfigError(str(error))
        except RunError as error:
            return RunError(str(error))
        except Exception as error:
            _log.exception("The trial %s has failed", name)
            return RunError(f"{type(error).__name__}: {error}")
