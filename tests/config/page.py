"""The table in docs/settings.md, from the schema. `python -m tests.config.page` rewrites it."""

from pathlib import Path

from raypipe.config.keys import KEYS, describe_key

PAGE = Path(__file__).parents[2] / "docs/settings.md"
HEADER = "| Key | Default | Meaning |\n"


def page():
    rows = [
        f"| `{key}` | {f'`{default}`' if default else ''} | {meaning} |\n"
        for key, default, meaning in map(describe_key, KEYS)
    ]
    return "".join([PAGE.read_text().partition(HEADER)[0], HEADER, "| --- | --- | --- |\n", *rows])


if __name__ == "__main__":
    PAGE.write_text(page())
