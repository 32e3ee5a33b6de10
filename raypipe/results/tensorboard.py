"""Scalars for TensorBoard."""

import math
import struct
import time
import uuid
from collections.abc import Mapping
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from raypipe.io.log_files import LogFiles
from raypipe.results.tables import TableRow, metrics_of


class TensorBoardLogger:
    """One file of events. It is written as the rows come, with no thread, so it is current whenever the run dies."""

    def __init__(self, spool: LogFiles, folder: str, first_step: int) -> None:
        """TensorBoard drops what earlier files have from `first_step` on."""
        self._path = spool.local_path(f"{folder}/events.out.tfevents.{time.time_ns()}.{uuid.uuid4().hex[:6]}")
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add_step(self, row: TableRow, stages: list[TableRow]) -> None:
        scalars = {f"train/{key}": row[key] for key in ("loss", "acc", "lr", "grad_norm", "seconds") if key in row}
        for each in (each for each in stages if not each["replica"]):
            scalars |= {
                f"{key}/stage_{each['stage']}": each[key] for key in ("grad_norm", "gap", "idle", "peak_memory")
            }
        self._add(row["step"], scalars)

    def add_evaluation(self, row: TableRow) -> None:
        self._add(row["step"], {f"{row['set']}/{key}": value for key, value in metrics_of(row).items()})

    def _add(self, step: int, scalars: Mapping[str, float | None]) -> None:
        known = {tag: value for tag, value in scalars.items() if value is not None and math.isfinite(value)}
        self._write(
            step=step, summary=Summary(value=[Summary.Value(tag=tag, simple_value=known[tag]) for tag in known])
        )

    def _write(self, **content: Any) -> None:
        event = Event(wall_time=time.time(), **content).SerializeToString()
        with self._path.open("ab") as file:
            file.writelines(
                each + struct.pack("<I", masked_crc32c(each)) for each in (struct.pack("<Q", len(event)), event)
            )
