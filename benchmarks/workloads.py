"""The work that every contender does: a model, and tokenized rows in a fixed order."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoTokenizer

LEARNING_RATE = 5e-5
CLIP = 1.0
DEVICES = 2
IGNORED = -100
MANUAL = "\n".join(topics.values())
"""Python's reference manual, which is text that every machine has."""

Row = dict[str, Any]


class Timing(NamedTuple):
    seconds: list[float]
    losses: list[float]
    """These two by step."""
    memory: list[int]
    """The peak bytes of each process that trains."""
    forecast: float = 0.0
    """The seconds a step that raypipe's planner expected."""


@dataclass(frozen=True)
class Workload:
    """Steps of fused AdamW with global clipping, over the rows of a file in their order."""

    model: str
    task: str
    rows: Path
    batch: int
    steps: int
    device: str = "cpu"
    precision: str = "fp32"

    def read(self) -> list[Row]:
        return [json.loads(line) for line in self.rows.read_text().splitlines()]


class Corpus(NamedTuple):
    """Public data in a folder. With no folder, the manual stands in for all of it."""

    folder: Path | None
    length: int
    """Of a block of running text."""

    def blocks(self, tokenizer: Any) -> Iterator[list[int]]:
        text = self._read("wikitext-2/wiki.train*.raw") if self.folder else MANUAL
        tokens = tokenizer(text[: 1 << 20], add_special_tokens=False, verbose=False)["input_ids"]
        return (tokens[start : start + self.length] for start in range(0, len(tokens) - self.length, self.length))

    def glue(self, name: str, *columns: int) -> Iterator[list[str]]:
        """The first of `columns` is the label."""
        if self.folder:
            lines = self._read(f"glue/{name}/train.tsv").split("\n")[1:-1]
            return ([line.split("\t")[column] for column in columns] for line in lines)
        sentences = [each for each in " ".join(MANUAL.split()).split(". ") if 40 < len(each) < 200]
        return ([str(at % 2), *sentences[at : at + len(columns) - 1]] for at in range(0, len(sentences) - 2, 2))

    def _read(self, pattern: str) -> str:
        assert self.folder is not None
        if (path := min(self.folder.glob(pattern), default=None)) is None:
            raise SystemExit(f"--data {self.folder} has no {pattern}. Put that file there, or leave --data out.")
        return path.read_text(encoding="utf-8")


def _wikitext(corpus: Corpus, tokenizer: Any) -> Iterator[Row]:
    return ({"input_ids": block} for block in corpus.blocks(tokenizer))


def _masked(corpus: Corpus, tokenizer: Any) -> Iterator[Row]:
    random = np.random.default_rng(0)
    for block in corpus.blocks(tokenizer):
        chosen = random.permutation(len(block)) < round(0.15 * len(block))
        ids, labels = np.where(chosen, tokenizer.mask_token_id, block), np.where(chosen, block, IGNORED)
        yield {"input_ids": ids.tolist(), "labels": labels.tolist()}


def _mrpc(corpus: Corpus, tokenizer: Any) -> Iterator[Row]:
    return _classified(corpus.glue("MRPC", 0, 3, 4), tokenizer)


def _sst2(corpus: Corpus, tokenizer: Any) -> Iterator[Row]:
    return _classified(corpus.glue("SST-2", 1, 0), tokenizer)


def _classified(examples: Iterator[list[str]], tokenizer: Any) -> Iterator[Row]:
    return ({"input_ids": tokenizer(*texts)["input_ids"], "label": int(label)} for label, *texts in examples)


def _rte(corpus: Corpus, tokenizer: Any) -> Iterator[Row]:
    for label, first, second in corpus.glue("RTE", 3, 1, 2):
        source = tokenizer(f"rte sentence1: {first} sentence2: {second}", truncation=True, max_length=256)
        yield {"input_ids": source["input_ids"], "labels": tokenizer(label)["input_ids"]}


class Recipe(NamedTuple):
    model: str
    task: str
    rows: Callable[[Corpus, Any], Iterator[Row]]
    batch: int
    precision: str = "fp32"

    def write(self, corpus: Corpus, steps: int, device: str, path: Path) -> Workload:
        rows = cycle(self.rows(corpus, AutoTokenizer.from_pretrained(self.model)))
        path.write_text("".join(json.dumps(row) + "\n" for row in islice(rows, self.batch * steps)))
        return Workload(self.model, self.task, path, self.batch, steps, device, self.precision)


RECIPES = {
    "wikitext": Recipe("distilbert/distilgpt2", "causal_lm", _wikitext, 8),
    "mrpc": Recipe("distilbert/distilbert-base-uncased", "classification", _mrpc, 32),
    "rte": Recipe("google-t5/t5-small", "seq2seq", _rte, 8),
    "masked": Recipe("distilbert/distilbert-base-uncased", "masked_lm", _masked, 8),
    # Small, because torch takes up to a hundred times as long over bf16 on a CPU that lacks it.
    "bf16": Recipe("sentence-transformers/all-MiniLM-L6-v2", "classification", _sst2, 8, "bf16"),
}
