"""Writing a run's scalars for TensorBoard."""

import time
import uuid
from contextlib import suppress
from typing import Any

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from raypipe.io.log_files import LogFiles
from raypipe.results.scalars import Scalars, describe_evaluation, describe_step
from raypipe.results.tables import TableRow


class _NoSyncRecordWriter(RecordWriter):
    """A writer whose `flush` does not wait for the disk, which at every step would hold up the driver."""

    def flush(self) -> None:
        self._writer.flush()


class TensorBoardLogger:
    """Writes one file of events. Call `close` at the end of the run.

    Each event is flushed as it comes, so the file is current whenever the process dies. That rules out `SummaryWriter`,
    which queues events for a thread of its own.
    """

    def __init__(self, logs: LogFiles, folder: str, first_step: int) -> None:
        """Start a new file in `folder` of the run. TensorBoard drops what earlier files hold from `first_step` on."""
        path = logs.local_path(f"{folder}/events.out.tfevents.{time.time_ns()}.{uuid.uuid4().hex[:6]}")
        self._writer = _NoSyncRecordWriter(str(path))
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add_step(self, step_row: TableRow, stage_rows: list[TableRow]) -> None:
        """Log a step's row of the `steps` table, and the first replica's rows of the `stages` table."""
        self._write_scalars(step_row["step"], describe_step(step_row, stage_rows))

    def add_evaluation(self, row: TableRow) -> None:
        """Log a row of the `evals` table, under the name of its evaluation set."""
        self._write_scalars(row["step"], describe_evaluation(row))

    def close(self) -> None:
        """Close the file. Closing it again does nothing."""
        with suppress(OSError):  # Only an event whose write has already raised can still be in the buffer.
            self._writer.close()

    def _write_scalars(self, step: int, scalars: Scalars) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write_event(step=step, summary=Summary(value=values))

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
