"""Which column plays which role: inferred where that is plain, and else asked for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raypipe.data.records import Record, column_name
from raypipe.errors import ConfigError

_BOOKKEEPING = {"id", "idx", "index", "uid", "uuid", "no", "#", "unnamed: 0", "__index_level_0__"}


class Row(NamedTuple):
    where: str
    values: dict[str, Any]
    """By role. An optional role that the row lacks is left out."""


@dataclass(frozen=True)
class RowFormat:
    """One way for a task's rows to look. Each role comes with the names that its column may have."""

    needs: Mapping[str, Sequence[str]]
    may: Mapping[str, Sequence[str]]
    by_elimination: bool = False
    """Whether one role may go to the only column that is left."""

    @staticmethod
    def of(*needs: str, may: Iterable[str] = (), by_elimination: bool = False) -> "RowFormat":
        """Each role is given as "role", "role|synonym|synonym", or "role=name" if its own name does not count."""

        def parsed(roles: Iterable[str]) -> dict[str, list[str]]:
            return {each.split("|")[0].partition("=")[0]: each.rpartition("=")[2].split("|") for each in roles}

        return RowFormat(parsed(needs), parsed(may), by_elimination)

    @property
    def roles(self) -> dict[str, Sequence[str]]:
        return {**self.needs, **self.may}


@dataclass(frozen=True)
class Roles:
    forms: Sequence[RowFormat]
    given: Mapping[str, str]
    """The user's `data.columns`."""
    task: str

    @property
    def names(self) -> set[str]:
        """All that a column of these roles may be called."""
        known = {name for form in self.forms for names in form.roles.values() for name in names}
        return known | set(map(column_name, self.given.values()))

    def rows(self, records: Iterable[Record], remarks: list[str]) -> Iterator[Row]:
        matched: dict[tuple[str, ...], dict[str, str]] = {}
        guessed: dict[str, str] = {}
        for record in records:
            if (key := tuple(record.columns)) not in matched:
                found = self._match(record, dict(self.given) | guessed) or (not matched and self._eliminate(record))
                if not found:
                    raise self._unmatched(record)
                if not matched:
                    guessed = {role: name for role, name in found.items() if name not in self.names}
                    if renamed := [f"{role} from the column {name}" for role, name in found.items() if role != name]:
                        remarks.append(f"Reading {', '.join(renamed)}.")
                matched[key] = found
            values = {role: record.columns[name] for role, name in matched[key].items()}
            yield Row(record.where, values | ({"folder": record.folder} if "image" in values else {}))

    def _usable(self, given: Mapping[str, str]) -> list[RowFormat]:
        """A form that knows a role by other names alone is a guess, which has no say against the user."""
        return [form for form in self.forms if all(role in form.roles.get(role, ()) for role in given)]

    def _match(self, record: Record, given: Mapping[str, str]) -> dict[str, str] | None:
        for form in self._usable(given):
            found = self._named(form, record, given)
            if found.keys() >= form.needs.keys():
                return found
        return None

    def _named(self, form: RowFormat, record: Record, given: Mapping[str, str]) -> dict[str, str]:
        found = {role: column_name(name) for role, name in given.items()}
        for role, name in found.items():
            if name not in record.columns:
                raise ConfigError(
                    f"{record.where} has no column {given[role]}. Set data.columns.{role} to one of: {_header(record)}."
                )
        for role, names in form.roles.items():
            present = [name for name in names if name in record.columns and name not in found.values()]
            # Between two synonyms it is for the user to choose.
            if role not in found and present and (len(present) == 1 or present[0] == names[0]):
                found[role] = present[0]
        return found

    def _eliminate(self, record: Record) -> dict[str, str] | None:
        for form in self._usable(self.given):
            found = self._named(form, record, self.given)
            open_roles = form.needs.keys() - found.keys()
            left = record.columns.keys() - found.values() - _BOOKKEEPING
            if form.by_elimination and found and len(open_roles) == len(left) == 1:
                return found | {open_roles.pop(): left.pop()}
        return None

    def _unmatched(self, record: Record) -> ConfigError:
        forms = [form for form in self._usable(self.given) if all(role in names for role, names in form.needs.items())]
        if not forms:
            return ConfigError(
                f"data.columns names {' and '.join(self.given)}, which task={self.task} does not take together. "
                "Leave some out."
            )
        found = [self._named(form, record, self.given) for form in forms]
        best = max(reversed(range(len(forms))), key=lambda at: len(found[at]))  # the last form is the plainest
        missing = [role for role in forms[best].needs if role not in found[best]]
        settings = " ".join(f"data.columns.{role}=NAME" for role in missing)
        unlabelled = " To predict for rows with no label, load the model in transformers." * (missing == ["label"])
        return ConfigError(
            f"{record.where} has no {' and no '.join(missing)}, which task={self.task} needs. Its columns are: "
            f"{_header(record)}. Add what is missing, or set {settings}; for a CSV or TSV file with no header, set "
            f"data.header.{unlabelled}"
        )


def _header(record: Record) -> str:
    return f"{', '.join(name[:40] for name in record.columns) or 'none':.400}"
