"""Asking a sweep's trials to save and stop. A trial takes no call from Tune while it trains, so this uses files."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

from raypipe.io.atomic import write_json

_POLL_SECONDS = 0.2
_ANSWER_SUFFIX = ".stopped"


@dataclass(frozen=True)
class StopRequest:
    """The request and its answers, in a temporary folder on the node where the sweep and its trials' drivers run."""

    folder: Path

    @property
    def is_made(self) -> bool:
        """Whether the trials have been asked to stop."""
        return (self.folder / "stop").exists()

    def make(self) -> None:
        """Ask every trial to stop."""
        (self.folder / "stop").touch()

    def wait(self) -> None:
        """Return once the request is made."""
        while not self.is_made:
            time.sleep(_POLL_SECONDS)

    def answer(self, trial_name: str, notes: list[str]) -> None:
        """Say that a trial may now be ended. `notes` says why it could not save, if it could not."""
        write_json(self.folder / f"{trial_name}{_ANSWER_SUFFIX}", notes)

    def read_answers(self) -> dict[str, list[str]]:
        """Return the notes of each trial that has answered, by its name."""
        return {path.stem: json.loads(path.read_bytes()) for path in self.folder.glob(f"*{_ANSWER_SUFFIX}")}
