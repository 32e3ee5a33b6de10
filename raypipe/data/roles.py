"""Turning records into rows, by finding which column plays which role, such as `text` or `label`.

A role is inferred where the column names make it plain. Anything else the user is asked to set in `data.columns`.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raypipe.data.records import Record, normalize_column_name
from raypipe.errors import ConfigError
from raypipe.messages import first_few

IGNORED = "Ignored"
"""The first word of the remark that names the columns which play no role."""
_MAX_IGNORED_NAMED = 100
ID_COLUMNS = {"id", "idx", "index", "uid", "uuid", "no", "#", "unnamed: 0", "__index_level_0__"}

_ColumnByRole = dict[str, str]


class Row(NamedTuple):
    """A record's values by role."""

    where: str
    """The file and the line or row, for messages and prediction files."""
    values: dict[str, Any]
    """The cells by role. An optional role that the record lacks is left out."""


@dataclass(frozen=True)
class RowFormat:
    """One way for a task's rows to look, such as a prompt with its completion."""

    required_roles: Mapping[str, Sequence[str]]
    """For each role that a row must have, the names that its column may have. The first is preferred."""
    optional_roles: Mapping[str, Sequence[str]]
    """The same, for the roles that a row may lack."""
    by_elimination: bool = False
    """Whether the last open role may go to the last column that is left, whatever its name."""
    is_suggested: bool = True
    """Whether a message about missing columns may ask for those of this format."""

    @staticmethod
    def parse(*required: str, optional: Iterable[str] = (), by_elimination: bool = False) -> "RowFormat":
        """Build a format from a short text for each role, which has one of three forms:

        - "label": the role `label`, in a column of that name.
        - "text|sentence|review": the role `text`, in a column with any of those names.
        - "text=premise": the role `text`, in a column named `premise`, and not in one named `text`.
        """
        return RowFormat(_parse_roles(required), _parse_roles(optional), by_elimination)

    @property
    def roles(self) -> dict[str, Sequence[str]]:
        """The column names for every role, required or optional."""
        return {**self.required_roles, **self.optional_roles}

    def with_optional(self, roles: Collection[str]) -> "RowFormat":
        """Return this format with some of its required roles as optional ones."""
        required = {role: names for role, names in self.required_roles.items() if role not in roles}
        moved = {role: names for role, names in self.required_roles.items() if role in roles}
        return replace(self, required_roles=required, optional_roles={**self.optional_roles, **moved})

    def without(self, roles: Collection[str]) -> "RowFormat":
        """Return this format without some of its optional roles."""
        kept = {role: names for role, names in self.optional_roles.items() if role not in roles}
        return replace(self, optional_roles=kept)


def _parse_roles(specs: Iterable[str]) -> dict[str, list[str]]:
    names_by_role = {}
    for spec in specs:
        if "=" in spec:
            role, _, names = spec.partition("=")
        else:
            role = spec.partition("|")[0]
            names = spec
        names_by_role[role] = names.split("|")
    return names_by_role


@dataclass(frozen=True)
class ColumnMatcher:
    """Matches the columns of records with the first of a task's row formats that they fit."""

    formats: Sequence[RowFormat]
    user_columns: Mapping[str, str]
    """The column for each role that the user has set in `data.columns`."""
    task: str
    """The task's name, for messages."""

    @property
    def known_columns(self) -> set[str]:
        """Every name that a column of one of the roles may have."""
        known = set(map(normalize_column_name, self.user_columns.values()))
        for row_format in self.formats:
            for names in row_format.roles.values():
                known.update(names)
        return known

    def make_rows(self, records: Iterable[Record], remarks: list[str]) -> Iterator[Row]:
        """Yield a row for each record, and add to `remarks` which columns were inferred, and which ignored.

        The records of a JSON file may differ in their columns, so each new set of columns is matched anew. Only the
        first record is matched by elimination, and that guess then holds for all.
        """
        matches: dict[tuple[str, ...], _ColumnByRole] = {}
        fixed_columns = dict(self.user_columns)
        ignored: dict[str, None] = {}
        for record in records:
            header = tuple(record.columns)
            if header not in matches:
                is_first = not matches
                matches[header] = self._match(record, fixed_columns, may_eliminate=is_first)
                if is_first:
                    fixed_columns |= self._get_guesses(matches[header])
                    remarks += _describe_inferred_columns(matches[header])
                ignored |= dict.fromkeys(column for column in header if column not in matches[header].values())
            values = {role: record.columns[column] for role, column in matches[header].items()}
            yield Row(record.where, values | _describe_origin(record, matches[header]))
        if ignored:
            names = first_few([repr(name[:40]) for name in ignored], _MAX_IGNORED_NAMED)
            remarks.append(f"{IGNORED} the column{'s' * (len(ignored) > 1)} {names}.")

    def _match(self, record: Record, fixed_columns: Mapping[str, str], may_eliminate: bool) -> _ColumnByRole:
        """Return the column for each role of the first format that the record fits."""
        formats = self._get_usable_formats(fixed_columns)
        for row_format in formats:
            match = _match_by_name(row_format, record, fixed_columns)
            if match.keys() >= row_format.required_roles.keys():
                return match
        if may_eliminate:
            for row_format in formats:
                if completed_match := _match_by_elimination(row_format, record, fixed_columns):
                    return completed_match
        raise self._missing_roles_error(record)

    def _get_usable_formats(self, fixed_columns: Mapping[str, str]) -> list[RowFormat]:
        """Return the formats that have all the fixed roles.

        A format that knows a role only by other names, like "text=premise", is a guess, and the user's word beats it.
        """
        usable = []
        for row_format in self.formats:
            if all(role in row_format.roles.get(role, ()) for role in fixed_columns):
                usable.append(row_format)
        return usable

    def _get_guesses(self, match: _ColumnByRole) -> _ColumnByRole:
        """Return the part of a match that was found by elimination."""
        known = self.known_columns
        return {role: column for role, column in match.items() if column not in known}

    def _missing_roles_error(self, record: Record) -> ConfigError:
        """Return an error that says what the record lacks for the format that it comes closest to."""
        formats = list(filter(_may_be_suggested, self._get_usable_formats(self.user_columns)))
        if not formats:
            return ConfigError(
                f"data.columns names {' and '.join(self.user_columns)}, which task={self.task} does not take "
                "together. Leave some out."
            )
        most_matched = -1
        missing = []
        for row_format in formats:
            match = _match_by_name(row_format, record, self.user_columns)
            if len(match) >= most_matched:  # of equals the last, which is the plainest
                most_matched = len(match)
                missing = [role for role in row_format.required_roles if role not in match]

        settings = " ".join(f"data.columns.{role}=NAME" for role in missing)
        message = (
            f"{record.where} has no {' and no '.join(missing)}, which task={self.task} needs. Its columns are: "
            f"{_list_columns(record)}. Add what is missing, or set {settings}; for a CSV or TSV file with no header, "
            "set data.header, and for one that is split in the wrong places, data.delimiter."
        )
        if self.task == "kto" and {"chosen", "rejected"} <= set(record.columns):
            return ConfigError(
                f"{record.where} is a pair of answers, but task=kto needs one answer and a label in each row. "
                "For pairs, use task=dpo, orpo or reward."
            )
        if missing in (["label"], ["labels"], ["tags"]):
            message += " To predict for rows with no label, use raypipe predict."
        return ConfigError(message)


def _describe_origin(record: Record, match: _ColumnByRole) -> dict[str, Any]:
    """Return what some roles need to know of the record besides their cells. It joins the row's values."""
    origin: dict[str, Any] = {}
    if match.keys() & {"image", "prompt", "question", "messages", "chosen"}:
        origin["folder"] = record.folder
    if match.keys() & {"prompt", "messages", "chosen"}:
        origin |= {"prompt_column": match.get("prompt"), "is_from_arrow": record.is_from_arrow}
    return origin


def _match_by_name(row_format: RowFormat, record: Record, fixed_columns: Mapping[str, str]) -> _ColumnByRole:
    """Return the fixed columns, and the column of every other role whose name leaves no doubt."""
    match = {}
    for role, column in fixed_columns.items():
        match[role] = normalize_column_name(column)
        if match[role] not in record.columns:
            raise ConfigError(
                f"{record.where} has no column {column}. Set data.columns.{role} to one of: {_list_columns(record)}."
            )
    for role, names in row_format.roles.items():
        present = [name for name in names if name in record.columns and name not in match.values()]
        if role in match or not present:
            continue
        if len(present) == 1 or present[0] == names[0]:  # between two synonyms it is for the user to choose
            match[role] = present[0]
    return match


def _match_by_elimination(
    row_format: RowFormat, record: Record, fixed_columns: Mapping[str, str]
) -> _ColumnByRole | None:
    """Return a match in which the one open role goes to the one column that is left, ids aside; or None."""
    match = _match_by_name(row_format, record, fixed_columns)
    open_roles = row_format.required_roles.keys() - match.keys()
    free_columns = record.columns.keys() - match.values() - ID_COLUMNS
    is_anchored = bool(match) or len(row_format.required_roles) == 1
    if row_format.by_elimination and is_anchored and len(open_roles) == 1 and len(free_columns) == 1:
        return match | {open_roles.pop(): free_columns.pop()}
    return None


def _may_be_suggested(row_format: RowFormat) -> bool:
    """Return whether the format is suggested, and each required role's column may have the role's own name."""
    return row_format.is_suggested and all(role in names for role, names in row_format.required_roles.items())


def _describe_inferred_columns(match: _ColumnByRole) -> list[str]:
    """Return a remark on the roles whose columns have other names, or no remark if there are none."""
    inferred = [f"{role} from the column {column}" for role, column in match.items() if role != column]
    if not inferred:
        return []
    return [f"Reading {', '.join(inferred)}."]


def _list_columns(record: Record) -> str:
    listed = ", ".join(name[:40] for name in record.columns)
    return listed[:400] or "none"
