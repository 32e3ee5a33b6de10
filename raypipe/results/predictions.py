"""The prediction files of an evaluation."""

import json
from typing import Any

from raypipe.io.atomic import write_text
from raypipe.io.storage import Location

PREDICTIONS_FORMAT = 1


def write_predictions(run: Location, step: int, name: str, files: dict[str, Any]) -> None:
    """`files` has the contents by the ending of their names. Other tools read them, so their version lies beside."""
    folder = run / "predictions" / f"step-{step}"
    for ending, content in files.items():
        folder.mkdir(parents=True, exist_ok=True)
        parts = content if ending == ".jsonl" else [content]
        text = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in parts)
        write_text(folder / f"{name}{ending}", text.encode(errors="replace").decode())  # a file's name may be any bytes
    if files:
        write_text(folder.parent / "FORMAT", f"{PREDICTIONS_FORMAT}\n")
