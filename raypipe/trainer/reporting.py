"""Passing each step and evaluation on to TensorBoard, the other trackers and the callbacks."""

from collections.abc import Sequence

from raypipe.config import Config
from raypipe.io.log_files import LogFiles
from raypipe.results.scalars import describe_evaluation, describe_step
from raypipe.results.tables import TableRow
from raypipe.results.tensorboard import TensorBoardLogger
from raypipe.trackers.sender import TrackerSender
from raypipe.trainer.callbacks import CallbackList


class Reporter:
    """Reports the rows of one attempt of a run, or of one `raypipe eval`. Call `close` at its end."""

    def __init__(
        self,
        config: Config,
        logs: LogFiles,
        events_folder: str,
        first_step: int,
        trackers: Sequence[TrackerSender] = (),
        callbacks: CallbackList | None = None,
    ) -> None:
        """`events_folder` and `first_step` are for `TensorBoardLogger`. The trackers and callbacks outlast it."""
        self._tensorboard = None
        if "tensorboard" in config.report_to:
            self._tensorboard = TensorBoardLogger(logs, events_folder, first_step)
        self._trackers = trackers
        self._callbacks = callbacks

    def add_step(self, step_row: TableRow, stage_rows: list[TableRow]) -> None:
        """Report a step's rows of the `steps` and `stages` tables."""
        if self._tensorboard is not None:
            self._tensorboard.add_step(step_row, stage_rows)
        for tracker in self._trackers:
            tracker.send(step_row["step"], describe_step(step_row, stage_rows))
        if self._callbacks is not None:
            self._callbacks.run.step = step_row["step"]
            self._callbacks.call("on_step", dict(step_row))

    def add_evaluation(self, row: TableRow) -> None:
        """Report a row of the `evals` table."""
        if self._tensorboard is not None:
            self._tensorboard.add_evaluation(row)
        for tracker in self._trackers:
            tracker.send(row["step"], describe_evaluation(row))
        if self._callbacks is not None:
            self._callbacks.call("on_evaluation", dict(row))

    def close(self) -> None:
        """Close TensorBoard's file."""
        if self._tensorboard is not None:
            self._tensorboard.close()
