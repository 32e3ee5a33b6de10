"""The process of one tracker: `python -m raypipe.trackers.process NAME`. It keeps what it can't send, and retries."""

import json
import os
import sys
import threading
import traceback
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

from raypipe.messages import first_line
from raypipe.trackers.clients import CLIENTS, Client
from raypipe.trackers.protocol import Ending, Entry, TrackedRun

_RETRY_SECONDS = 30
_NICENESS = 10


def serve(name: str, lines: IO[str], problems: IO[str]) -> None:
    """Send the entries in `lines` until the run has ended. Write a line to `problems` for each failure."""
    run = TrackedRun(*json.loads(lines.readline()))
    messages: SimpleQueue[Any] = SimpleQueue()
    has_ended = threading.Event()

    def read_messages() -> None:
        with suppress(ValueError):  # a driver that is killed may leave half a line
            for line in lines:
                messages.put(json.loads(line))
        messages.put("stopped")  # unless the driver has said how the run ended
        has_ended.set()

    threading.Thread(target=read_messages, daemon=True).start()
    client: Client | None = None
    unsent: list[Entry] = []
    ending: Ending | None = None
    while True:
        try:
            client = client or CLIENTS[name](run)
            ending = ending or _take_waiting(messages, unsent)
            client.log(unsent)
            unsent.clear()
            if ending is not None:
                client.finish(ending)
                return
        except Exception as error:
            traceback.print_exc()
            print(f"{type(error).__name__}: {first_line(error):.200}", file=problems, flush=True)
            if has_ended.is_set():
                return
            has_ended.wait(_RETRY_SECONDS)


def _take_waiting(messages: SimpleQueue[Any], entries: list[Entry]) -> Any:
    """Add all waiting entries to `entries`, and wait while that is empty. Return the ending, if it has come."""
    with suppress(Empty):
        while True:
            message = messages.get(block=not entries)
            if isinstance(message, str):
                return message
            entries.append(Entry(*message))
    return None


def main() -> None:
    """Serve the tracker that the command line names."""
    os.nice(_NICENESS)
    with os.fdopen(os.dup(1), "w") as problems:
        os.dup2(2, 1)  # what a client prints goes to the log
        serve(sys.argv[1], sys.stdin, problems)
        print(file=problems, flush=True)
    os._exit(0)  # the thread that reads standard input may still hold its lock


if __name__ == "__main__":
    main()
