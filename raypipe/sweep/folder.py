"""A sweep's folder, and which sweep it holds."""

import json
from typing import Any

from raypipe.errors import ConfigError
from raypipe.results.claim import ClaimedFolder
from raypipe.results.sweep_tables import SweepTables
from raypipe.storage import Location

SWEEP_FORMAT = 1


class SweepFolder(ClaimedFolder):
    kind, format = "sweep", SWEEP_FORMAT

    def __init__(self, path: Location) -> None:
        super().__init__(path)
        self.tables = SweepTables(path)

    def check(self, shared: dict[str, Any]) -> None:
        """`shared` has the settings that are not swept. A sweep may gain or lose values and keys, and nothing else."""
        stored = self.record["shared"] if self.record else {}
        for key in sorted(key for key in shared.keys() & stored.keys() if shared[key] != stored[key]):
            was, now = (json.dumps(each[key]).strip('"') for each in (stored, shared))
            raise ConfigError(
                f"out={self.path} holds another sweep: its {key} is {was}, not {now}. Set that back to resume it, "
                f"sweep over {key} to add trials to it, or choose another out."
            )

    def start(self, shared: dict[str, Any]) -> None:
        stored = self.record["shared"] if self.record else shared
        if (
            record := {"format": SWEEP_FORMAT, "shared": {key: stored[key] for key in stored if key in shared}}
        ) != self.record:
            self.claim(record)
        self.lock.hold()
