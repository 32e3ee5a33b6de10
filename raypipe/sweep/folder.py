"""A sweep's folder, and which sweep it holds."""

import json
from typing import Any

from raypipe.errors import ConfigError
from raypipe.io.storage import Location
from raypipe.results.output_folder import OutputFolder
from raypipe.results.sweep_tables import SweepTables

SWEEP_FORMAT = 1


class SweepFolder(OutputFolder):
    kind, format = "sweep", SWEEP_FORMAT

    def __init__(self, path: Location) -> None:
        super().__init__(path)
        self.tables = SweepTables(path)
        self._contents: dict[str, dict[str, str]] = {}

    def check(self, shared: dict[str, Any]) -> None:
        """`shared` has the settings that are not swept. A sweep may gain or lose values and keys, and nothing else."""
        stored = self.record["shared"] if self.record else {}
        for key in sorted(key for key in shared.keys() & stored.keys() if shared[key] != stored[key]):
            was, now = (json.dumps(each[key]).strip('"') for each in (stored, shared))
            raise ConfigError(
                f"out={self.path} holds another sweep: its {key} is {was}, not {now}. Set that back to resume it, "
                f"sweep over {key} to add trials to it, or choose another out."
            )

    def check_contents(self, contents: dict[str, dict[str, str]]) -> None:
        """`contents` has the fingerprints of the model and the data, under one of the settings that name them."""
        stored = self.record["contents"] if self.record else {}
        for key in contents.keys() & stored.keys():
            for name in (name for name, each in contents[key].items() if stored[key].get(name) != each):
                raise ConfigError(
                    f"out={self.path} holds another sweep: the {name} has changed since. Choose another out."
                )
        self._contents = stored | contents

    def start(self, shared: dict[str, Any]) -> None:
        stored = self.record["shared"] if self.record else shared
        record = {"shared": {key: stored[key] for key in stored if key in shared}, "contents": self._contents}
        if {"format": SWEEP_FORMAT} | record != self.record:
            self.claim(record)
        self.lock.ensure_held()
