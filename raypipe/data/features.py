"""The classes of a data set from the hub, which stores their numbers and keeps their names apart."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple


class ClassValue(NamedTuple):
    number: int
    names: tuple[str, ...]


@dataclass(frozen=True)
class ClassNames:
    by_column: dict[str, tuple[str, ...]]

    @staticmethod
    def of_schema(schema: Any) -> "ClassNames":
        """`datasets` describes its features in the metadata of an Arrow schema, and so of its Parquet files."""
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        kinds = {name: each for name, each in described.items() if isinstance(each, dict)}
        return ClassNames(
            {name: tuple(each["names"]) for name, each in kinds.items() if each.get("_type") == "ClassLabel"}
        )

    def named(self, row: dict[str, Any]) -> dict[str, Any]:
        """A test set's label of -1 means none."""
        for column, names in self.by_column.items():
            number = row.get(column)
            row[column] = ClassValue(number, names) if number is not None and 0 <= number < len(names) else None
        return row
