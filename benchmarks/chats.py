"""Measure how the time to prepare chats grows with their number, and with their turns."""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.rounds import format_spread, print_header, print_row, run_in_rounds
from benchmarks.tool_calls import MODEL, TEMPLATE
from benchmarks.workloads import PYTHON_MANUAL, write_jsonl
from raypipe.config import load_config
from raypipe.console.display import Display
from raypipe.trainer.preparation import Purpose, prepare
from raypipe.trainer.validation import validate_config

TOOLS = [{"name": "search", "parameters": {"type": "object", "properties": {"query": {"type": "string"}}}}]
SIZES = [(2000, 8), (20000, 8), (2000, 80), (200, 800)]
"""The number of chats, and of messages in each. The first is the usual size, and the others are ten times that."""


class _PhaseTimer(Display):
    """Notes when the preparation of the rows begins, and when its summary is printed."""

    start = 0.0
    seconds = 0.0

    def start_phase(self, text: str) -> None:
        self.start = time.perf_counter()

    def info(self, text: str) -> None:
        self.seconds = self.seconds or time.perf_counter() - self.start

    def warn(self, text: str) -> None:
        """Long chats are truncated, as expected."""


def main() -> None:
    """Print a row for each size."""
    parser = argparse.ArgumentParser("python -m benchmarks.chats", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    measurements = {f"{chats:,} | {turns}": partial(_time_preparation, chats, turns) for chats, turns in SIZES}
    results = run_in_rounds(measurements, args.rounds)
    usual = statistics.median(next(iter(results.values())))
    print_header("Chats", "Messages in each", "Seconds", "Times the first")
    for label, seconds in results.items():
        print_row(label, format_spread(seconds), f"{statistics.median(seconds) / usual:.1f}")


def _time_preparation(num_chats: int, num_turns: int) -> float:
    """Return the seconds in which one process prepares chats of questions, calls, results and answers."""
    sentences = cycle(sentence for sentence in " ".join(PYTHON_MANUAL.split()).split(". ") if 40 < len(sentence) < 200)
    rows = []
    for _ in range(num_chats):
        messages: list[dict[str, Any]] = []
        for _ in range(num_turns // 4):
            question, query, result, answer = islice(sentences, 4)
            messages += [
                {"role": "user", "content": question},
                {"role": "assistant", "tool_calls": [{"name": "search", "arguments": {"query": query}}]},
                {"role": "tool", "content": result},
                {"role": "assistant", "content": answer},
            ]
        rows.append({"messages": messages, "tools": TOOLS})

    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, RAYPIPE_CACHE=folder):
        write_jsonl(Path(folder, "chats.jsonl"), rows)
        data = {"train": f"{folder}/chats.jsonl", "chat_template": str(TEMPLATE), "workers": 1}
        timer = _PhaseTimer()
        prepare(
            validate_config(load_config({"model": MODEL, "task": "causal_lm", "data": data})), timer, Purpose.INSPECT
        )
    return timer.seconds


if __name__ == "__main__":
    main()
