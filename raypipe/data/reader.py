"""A split's records as the rows of one task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raypipe.config import Config
from raypipe.data.cells import as_number, decimal_mark, is_missing
from raypipe.data.nesting import flattened
from raypipe.data.preset_rows import preset_form, reworded
from raypipe.data.presets import PRESETS, Preset
from raypipe.data.records import Dialect
from raypipe.data.roles import Roles, Row, RowFormat
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean


@dataclass(frozen=True)
class RowReader:
    config: Config
    task_forms: Sequence[RowFormat]

    def __post_init__(self) -> None:
        known = dict.fromkeys(role for form in self._roles.forms for role in form.roles)
        if unknown := [role for role in self.config.data.columns if role not in known]:
            raise ConfigError(
                f"data.columns: {unknown[0]} is not a role.{did_you_mean(unknown[0], known)} Write "
                f"data.columns.ROLE=COLUMN, where the roles are: {', '.join(known)}."
            )

    def rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """`remarks` gets what the user should know of how they were read."""
        rows = self._plain_rows(source, remarks)
        if "regression" in (self.config.task, self._preset.task):
            mark = decimal_mark((where, values["label"]) for where, values in self._plain_rows(source, []))
            rows = (_with_number(row, mark) for row in rows)
        return reworded(self._preset, self.config.task, rows) if preset_form(self._preset, self.config.task) else rows

    def _plain_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        roles, preset = self._roles, self._preset
        dialect = Dialect(roles.names, tuple(self.config.data.header or preset.header), preset.unquoted, remarks)
        may_nest = preset.task == "question_answering" or preset.fields
        return roles.rows(flattened(source.records(dialect)) if may_nest else source.records(dialect), remarks)

    @property
    def _preset(self) -> Preset:
        return PRESETS.get(self.config.data.preset or "", Preset(self.config.task))

    @property
    def _roles(self) -> Roles:
        own = preset_form(self._preset, self.config.task)
        return Roles([own] if own else self.task_forms, self.config.data.columns, self.config.task)


def _with_number(row: Row, mark: str) -> Row:
    label = row.values["label"]
    return Row(
        row.where, row.values | {"label": None if is_missing(label) else as_number(label, row.where, "label", mark)}
    )
