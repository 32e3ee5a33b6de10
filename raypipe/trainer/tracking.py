"""The trackers of one run, from its first attempt to its end."""

import os
from typing import Self

from raypipe.config import Config, json_settings
from raypipe.console.display import Display
from raypipe.io.storage import is_local
from raypipe.results.run_folder import RunFolder
from raypipe.results.scalars import describe_best, describe_history
from raypipe.results.tables import RunTables
from raypipe.trackers.protocol import PACKAGES, Ending, TrackedRun
from raypipe.trackers.sender import TrackerGroup, TrackerSender, close_all


class RunTrackers:
    """Holds the trackers of `report_to` that have a process. Leaving the context tells them how the run ended."""

    def __init__(self, folder: RunFolder, display: Display, group: TrackerGroup | None) -> None:
        self._folder = folder
        self._display = display
        self._group = group
        self.senders: list[TrackerSender] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.senders:
            return
        ending: Ending = "finished"
        if error is not None:  # a trial that its scheduler stops ends with GeneratorExit
            ending = "failed" if isinstance(error, Exception) else "stopped"
        self._display.start_phase("Waiting for the trackers")
        close_all(self.senders, ending, is_hurried=isinstance(error, KeyboardInterrupt))

    def start(self, config: Config, tables: RunTables) -> None:
        """Start the trackers, unless an earlier attempt has, and give them what the tables hold already."""
        names = [name for name in PACKAGES if name in config.report_to]
        if self.senders or not names:
            return
        group_folder, directory = self._group or (None, None)
        for name in names:
            log = self._folder.logs.local_path(f"logs/{name}.log")
            run = TrackedRun(
                self._folder.tracker_id(),
                self._folder.path.name,
                json_settings(config),
                group_folder,
                str(self._folder.path) if is_local(self._folder.path) else os.curdir,
            )
            try:
                self.senders.append(TrackerSender(name, run, log, directory, self._display.warn))
            except OSError as error:
                self._display.warn(f"report_to={name} can't be started: {error}. Training is not affected.")
        for step, scalars in describe_history(tables):
            for sender in self.senders:
                sender.send(step, scalars, is_history=True)

    def send_best(self, last_step: int, tables: RunTables) -> None:
        """Send the scores of the exported step, if `best` has chosen it. A tracker shows each name's last value."""
        if tables.best_step is not None:
            for sender in self.senders:
                sender.send(last_step, describe_best(tables))
