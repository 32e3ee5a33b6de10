"""Write the demo's data: Python's reference manual, which comes with the standard library."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

EVAL_CHARACTERS = 16_000


def main(folder: Path) -> None:
    """Write train.txt and eval.txt to `folder`."""
    # The topics quote each other, so drop repeated paragraphs to keep any from being in both files.
    paragraphs = []
    for topic in topics.values():
        paragraphs.extend(topic.split("\n\n"))
    text = "\n\n".join(dict.fromkeys(paragraphs))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.txt").write_text(text[:-EVAL_CHARACTERS], encoding="utf-8")
    (folder / "eval.txt").write_text(text[-EVAL_CHARACTERS:], encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
