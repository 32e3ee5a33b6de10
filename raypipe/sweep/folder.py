"""A sweep's folder, and whether a sweep file continues the sweep that it holds."""

from typing import Any

from pydantic import BaseModel

from raypipe.errors import ConfigError
from raypipe.io.storage import Location
from raypipe.messages import format_json_value
from raypipe.results.changes import describe_change
from raypipe.results.output_folder import OutputFolder
from raypipe.results.sweep_tables import SweepTables

SWEEP_FORMAT = 2
_IMPLIED_BY_FORMAT_1 = {"data.as_chat": False}


class _SweepRecord(BaseModel):
    shared: dict[str, Any]
    contents: dict[str, dict[str, str]]


class SweepFolder(OutputFolder):
    """The output of `raypipe sweep`: sweep.json, the two tables, and a run folder for each trial."""

    kind = "sweep"
    format = SWEEP_FORMAT
    record_schema = _SweepRecord

    def __init__(self, path: Location) -> None:
        super().__init__(path)
        self.tables = SweepTables(path)
        self._fingerprints: dict[str, dict[str, str]] = {}

    @property
    def implied_settings(self) -> dict[str, Any]:
        """What held, when the sweep began, in the place of settings that came later. Its trials keep to that."""
        if self.record is None:
            return {}
        return dict(self.record.get("implied", _IMPLIED_BY_FORMAT_1))

    @property
    def _stored_shared(self) -> dict[str, Any]:
        assert self.record is not None
        if self.record["format"] == 1:
            return {**_IMPLIED_BY_FORMAT_1, **self.record["shared"]}
        return dict(self.record["shared"])

    def check_settings(self, shared: dict[str, Any]) -> None:
        """Refuse a change to a setting that is not swept. A sweep may gain or lose swept keys and values."""
        if self.record is None:
            return
        stored = self._stored_shared
        for key in sorted(shared.keys() & stored.keys()):
            if shared[key] != stored[key]:
                old_text = format_json_value(stored[key])
                new_text = format_json_value(shared[key])
                raise ConfigError(
                    f"out={self.path} holds another sweep: its {key} is {old_text}, not {new_text}. Set that back to "
                    f"resume it, sweep over {key} to add trials to it, or choose another out."
                )

    def check_fingerprints(self, fingerprints: dict[str, dict[str, str]]) -> None:
        """Refuse a model or data that have changed. `fingerprints` is `TrialChecker.fingerprints`."""
        stored = self.record["contents"] if self.record else {}
        for inputs in fingerprints.keys() & stored.keys():
            change = describe_change(stored[inputs], fingerprints[inputs])
            if change is not None:
                raise ConfigError(f"out={self.path} holds another sweep: {change}. Restore it, or choose another out.")
        self._fingerprints = fingerprints | stored

    def start(self, shared: dict[str, Any]) -> None:
        """Claim the folder, and record the settings that all its trials, old and new, still share."""
        if self.record is not None:
            shared = {key: value for key, value in self._stored_shared.items() if key in shared}
        record = {"shared": shared, "implied": self.implied_settings, "contents": self._fingerprints}
        if {"format": SWEEP_FORMAT, **record} != self.record:
            self.claim(record)
        self.lock.ensure_held()
