"""Write the demo's data: made-up orders at a café, each answered with a ticket in JSON."""

import json
import random
import sys
from itertools import product
from pathlib import Path

DRINKS = ["latte", "mocha", "espresso", "cappuccino", "tea", "lemonade", "smoothie", "americano"]
SIZES = ["small", "medium", "large"]
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6}
PHRASES = ["Could I get {}?", "We'd like {}, please.", "Good morning! Can you make us {}?", "Just {}, thanks."]
EVAL_ROWS = 16


def main(folder: Path) -> None:
    """Write train.jsonl and dev.jsonl to `folder`. No order is in both."""
    rng = random.Random(0)
    lines = []
    for drink, size, (word, count) in product(DRINKS, SIZES, COUNTS.items()):
        order = rng.choice(PHRASES).format(f"{word} {size} {drink}s")
        ticket = json.dumps({"drink": drink, "size": size, "count": count})
        messages = [{"role": "user", "content": order}, {"role": "assistant", "content": ticket}]
        lines.append(json.dumps({"messages": messages}) + "\n")
    rng.shuffle(lines)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(lines[EVAL_ROWS:]), encoding="utf-8")
    (folder / "dev.jsonl").write_text("".join(lines[:EVAL_ROWS]), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
