"""Reading a source as the rows of one task: records, then roles, then whatever a preset adds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raypipe.config import Config
from raypipe.data.cells import as_number, find_decimal_mark, is_missing
from raypipe.data.preset_rows import convert_preset_rows, flatten_records, get_preset_format
from raypipe.data.presets import PRESETS, Preset
from raypipe.data.records import ReadOptions, Record
from raypipe.data.roles import ColumnMatcher, Row, RowFormat
from raypipe.data.sources import DataSource, is_read_by_line
from raypipe.errors import ConfigError
from raypipe.io.cache import fetch_local_copy
from raypipe.messages import did_you_mean

_NO_LABELS: dict[str, Any] = {"label": None, "answers": []}
"""What a preset's conversion is given in the place of a row's labels."""
_LABEL_ROLES = {"label", "tags", "target", "answers", "answer_start", "start_positions", "end_positions"}
_ANSWER_ROLES = {"answer", "completion", "chosen", "rejected", "labels", "completion_ids", "chosen_ids", "rejected_ids"}
"""These are labels too, except to a reward model, which scores them."""


@dataclass(frozen=True)
class RowReader:
    """Reads any source as rows with the roles of a task. Making one checks `data.columns`."""

    config: Config
    task_formats: Sequence[RowFormat]
    """The formats that the task accepts, in order of preference."""
    is_labelled: bool = True
    """False for rows to predict for. `data.columns` may then name columns of labels, which the rows need not have."""

    def __post_init__(self) -> None:
        roles: dict[str, Sequence[str]] = {}
        for row_format in self._formats:
            roles |= row_format.roles
        for role in self._user_columns:
            if role not in roles:
                raise ConfigError(
                    f"data.columns: {role} is not a role.{did_you_mean(role, roles)} Write "
                    f"data.columns.ROLE=COLUMN, where the roles are: {', '.join(roles)}."
                )

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Return the rows of a source, lazily. Reading them adds to `remarks` what the user should know."""
        rows = self._read_rows_by_role(source, remarks)
        if not self.is_labelled:
            rows = (
                Row(where, values | _NO_LABELS) if self._preset_format else Row(where, values) for where, values in rows
            )
        elif "regression" in (self.config.task, self._preset.task):
            # The decimal mark belongs to the whole column, so finding it takes a pass of its own.
            labels = ((row.where, row.values["label"]) for row in self._read_rows_by_role(source, remarks=[]))
            rows = _parse_numeric_labels(rows, find_decimal_mark(labels))
        if self._preset_format is not None:
            rows = convert_preset_rows(self._preset, self.config.task, rows)
        return rows

    def get_options(self, remarks: list[str]) -> ReadOptions:
        """Return what the settings and the task say about the files."""
        options = ReadOptions.from_config(self.config.data, remarks)
        return replace(
            options,
            known_columns=self.matcher.known_columns,
            header=options.header or self._preset.header,
            unquoted=self._preset.unquoted,
            is_labelled=self.is_labelled,
        )

    def read_records(self, source: DataSource, options: ReadOptions) -> Iterator[Record]:
        """Return the records whose columns are to be matched with the roles."""
        return source.read_records(options)

    def _read_rows_by_role(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        matcher = self.matcher
        preset = self._preset
        options = self.get_options(remarks)
        if is_read_by_line(source.kind, options):
            matcher = replace(matcher, user_columns={})
        records = self.read_records(source, options)
        image_folder = self.config.data.image_folder
        if image_folder is not None:
            folder = Path(fetch_local_copy(image_folder))
            records = (record._replace(folder=folder) for record in records)
        if preset.task == "question_answering" or preset.text_roles:
            records = flatten_records(records, self.is_labelled)
        return matcher.make_rows(records, remarks)

    @property
    def _preset(self) -> Preset:
        """The run's preset or, if it has none, an empty one for its task."""
        return PRESETS.get(self.config.data.preset or "", Preset(self.config.task))

    @property
    def _preset_format(self) -> RowFormat | None:
        preset_format = get_preset_format(self._preset, self.config.task)
        if preset_format is None or self.is_labelled:
            return preset_format
        return preset_format.with_optional(_NO_LABELS)

    @property
    def _user_columns(self) -> dict[str, str | None]:
        columns = self.config.data.columns
        if self.is_labelled:
            return columns
        roles = {role for row_format in self._formats for role in row_format.roles}
        unused = _LABEL_ROLES | (_ANSWER_ROLES - roles)
        if self.config.task == "multi_label":
            unused.add("labels")
        return {role: column for role, column in columns.items() if role not in unused}

    @property
    def _formats(self) -> Sequence[RowFormat]:
        preset_format = self._preset_format
        return self.task_formats if preset_format is None else [preset_format]

    @property
    def matcher(self) -> ColumnMatcher:
        """What finds the column of each role."""
        columns = {role: column for role, column in self._user_columns.items() if column is not None}
        unused = self._user_columns.keys() - columns.keys()
        formats = [each.without(unused) for each in self._formats if not unused & each.required_roles.keys()]
        if not formats:
            raise ConfigError(f"data.columns.{min(unused)} is null, but task={self.config.task} needs that column.")
        return ColumnMatcher(formats, columns, self.config.task)


def _parse_numeric_labels(rows: Iterator[Row], decimal_mark: str) -> Iterator[Row]:
    """Yield the rows with each label as a float, or as None where it is missing."""
    for where, values in rows:
        number = None
        if not is_missing(values["label"]):
            number = as_number(values["label"], where, "label", decimal_mark)
        yield Row(where, values | {"label": number})
