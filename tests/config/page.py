"""The table in docs/settings.md, from the schema. `python -m tests.config.page` rewrites it."""

import json
from pathlib import Path

from pydantic import BaseModel

from raypipe.config.reading import KEYS

PAGE = Path(__file__).parents[2] / "docs/settings.md"
HEADER = "| Key | Default | Meaning |\n"


def page():
    def default(field):
        hidden = field.is_required() or field.default is None or isinstance(field.default, BaseModel)
        return "" if hidden else "`" + json.dumps(field.default).strip('"') + "`"

    rows = [f"| `{key}` | {default(field)} | {' '.join(field.description.split())} |\n" for key, field in KEYS.items()]
    return "".join([PAGE.read_text().partition(HEADER)[0], HEADER, "| --- | --- | --- |\n", *rows])


if __name__ == "__main__":
    PAGE.write_text(page())
