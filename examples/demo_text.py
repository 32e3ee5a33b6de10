"""Write the demo's data: Python's reference manual, which comes with the standard library."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

HELD_OUT = 16_000  # The number of characters that go into the evaluation file.


def main(folder: Path) -> None:
    # The topics quote each other, so drop repeated paragraphs to keep any from being in both files.
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    text = "\n\n".join(paragraphs)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.txt").write_text(text[:-HELD_OUT], encoding="utf-8")
    (folder / "eval.txt").write_text(text[-HELD_OUT:], encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
