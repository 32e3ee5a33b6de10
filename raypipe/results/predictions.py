"""Writing the predictions of an evaluation into the run folder."""

import json
from collections.abc import Iterable
from typing import Any

from raypipe.io.atomic import write_text
from raypipe.io.storage import Location

PREDICTIONS_FORMAT = 1


def write_predictions(run_folder: Location, step: int, set_name: str, contents: dict[str, Any]) -> None:
    """Write one evaluation set's prediction files under predictions/step-N.

    `contents` maps the suffix of each file's name to its content: a list of records for ".jsonl", or else one JSON
    value. Other tools read these files, so the format version is in a file of its own.
    """
    if not contents:
        return
    folder = run_folder / "predictions" / f"step-{step}"
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, content in contents.items():
        write_text(folder / f"{set_name}{suffix}", format_lines(content if suffix == ".jsonl" else [content]))
    write_text(folder.parent / "FORMAT", f"{PREDICTIONS_FORMAT}\n")


def format_lines(records: Iterable[Any]) -> str:
    """Return records as JSON Lines."""
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return text.encode(errors="replace").decode()  # a record may quote a file's name, which need not be valid Unicode


def read_first_prediction(run_folder: Location, step: int, set_name: str) -> dict[str, Any] | None:
    """Return the first line of a set's predictions at a step, or None if there is none that can be read."""
    try:
        with (run_folder / "predictions" / f"step-{step}" / f"{set_name}.jsonl").open("rb") as file:
            return dict(json.loads(file.readline()))
    except (OSError, ValueError):
        return None
