"""The work that every contender does: a model, and tokenized examples in a fixed order."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import AutoTokenizer

LEARNING_RATE = 5e-5
MAX_GRAD_NORM = 1.0
NUM_DEVICES = 2
IGNORE_INDEX = -100
PYTHON_MANUAL = "\n".join(topics.values())
"""Python's reference manual, which is text that every machine has."""

_MAX_TEXT_CHARACTERS = 2**20
_MASKED_FRACTION = 0.15

Example = dict[str, Any]
TrainStep = Callable[[list[Example]], Tensor]
"""A function that trains on a batch, and returns this process's share of the batch's mean loss."""


class Timing(NamedTuple):
    """The measurements of one run of one contender."""

    seconds: list[float]
    """The duration of each step."""
    losses: list[float]
    """The loss of each step."""
    peak_bytes: list[int]
    """The peak memory of each process that trains."""
    forecast_seconds: float = 0.0
    """The duration of a step that raypipe's planner expected, or 0 for a peer."""
    forecast_bytes: Sequence[int] = ()
    """The peak memory of each stage that raypipe's planner expected."""


@dataclass(frozen=True)
class BenchmarkWorkload:
    """Steps of fused AdamW with global gradient clipping, over the examples of a file in their order."""

    model: str
    task: str
    data_path: Path
    batch: int
    steps: int
    device: str = "cpu"
    precision: str = "fp32"
    lora_rank: int | None = None
    """The rank of the adapters, under which the model's own weights are frozen and held in `precision`."""
    is_quantized: bool = False
    """Whether the frozen weights are held in 4 bits instead, as in QLoRA."""
    has_lean_heap: bool = False
    """Whether a peer's allocator gives large blocks back to the system, which takes less memory and more time."""

    def read_examples(self) -> list[Example]:
        """Return the examples of all steps."""
        return [json.loads(line) for line in self.data_path.read_text().splitlines()]


class Corpus(NamedTuple):
    """The source of the workloads' text."""

    folder: Path | None
    """The folder with gsm8k/, wikitext-2/ and glue/. With None, Python's manual replaces them."""
    block_length: int
    """The number of tokens in a block of running text."""

    def read_blocks(self, tokenizer: Any) -> Iterator[list[int]]:
        """Yield consecutive blocks of token ids from the running text."""
        text = self._read_file("wikitext-2/wiki.train*.raw") if self.folder else PYTHON_MANUAL
        tokens = tokenizer(text[:_MAX_TEXT_CHARACTERS], add_special_tokens=False, verbose=False)["input_ids"]
        for start in range(0, len(tokens) - self.block_length, self.block_length):
            yield tokens[start : start + self.block_length]

    def read_glue(self, name: str, label_column: int, text_columns: list[int]) -> Iterator[tuple[str, list[str]]]:
        """Yield the label and the texts of each training row of a GLUE task."""
        if self.folder:
            for line in self._read_file(f"glue/{name}/train.tsv").split("\n")[1:-1]:
                cells = line.split("\t")
                yield cells[label_column], [cells[column] for column in text_columns]
            return

        text = " ".join(PYTHON_MANUAL.split())
        sentences = [sentence for sentence in text.split(". ") if 40 < len(sentence) < 200]
        for start in range(0, len(sentences) - 2, 2):
            yield str(start % 2), sentences[start : start + len(text_columns)]

    def read_questions(self) -> Iterator[tuple[str, str]]:
        """Yield each of GSM8K's training questions with its answer."""
        if self.folder:
            for record in map(json.loads, self._read_file("gsm8k/train*.jsonl").splitlines()):
                yield record["question"], record["answer"]
            return

        paragraphs = [" ".join(paragraph.split()) for paragraph in PYTHON_MANUAL.split("\n\n")]
        paragraphs = [paragraph for paragraph in paragraphs if 200 < len(paragraph) < 900]
        yield from zip(paragraphs[::2], paragraphs[1::2], strict=False)

    def _read_file(self, pattern: str) -> str:
        assert self.folder is not None
        path = min(self.folder.glob(pattern), default=None)
        if path is None:
            raise SystemExit(f"--data {self.folder} has no {pattern}. Put that file there, or leave --data out.")
        return path.read_text(encoding="utf-8")


class Recipe(NamedTuple):
    """How to make one of the named workloads from a corpus."""

    model: str
    task: str
    make_examples: Callable[[Corpus, Any], Iterator[Example]]
    """A function of the corpus and the model's tokenizer."""
    batch: int
    precision: str = "fp32"
    lora_rank: int | None = None
    is_quantized: bool = False

    @property
    def is_chat(self) -> bool:
        """Whether its peers are those of chat_peers.py."""
        return self.make_examples is _make_chat_examples

    def make_workload(self, corpus: Corpus, steps: int, device: str, path: Path) -> BenchmarkWorkload:
        """Write the examples of `steps` steps to `path`, repeating them if need be, and return the workload."""
        examples = cycle(self.make_examples(corpus, AutoTokenizer.from_pretrained(self.model)))
        write_jsonl(path, islice(examples, self.batch * steps))
        return BenchmarkWorkload(
            self.model, self.task, path, self.batch, steps, device, self.precision, self.lora_rank, self.is_quantized
        )


def write_jsonl(path: Path, examples: Iterable[Example]) -> None:
    """Write one example on each line."""
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))


def _make_chat_examples(corpus: Corpus, tokenizer: Any) -> Iterator[Example]:
    for question, answer in corpus.read_questions():
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        input_ids = tokenizer.apply_chat_template(chat)["input_ids"]
        yield {"input_ids": input_ids, "labels": [IGNORE_INDEX] * len(prompt) + input_ids[len(prompt) :]}


def _make_causal_lm_examples(corpus: Corpus, tokenizer: Any) -> Iterator[Example]:
    for block in corpus.read_blocks(tokenizer):
        yield {"input_ids": block}


def _make_masked_lm_examples(corpus: Corpus, tokenizer: Any) -> Iterator[Example]:
    rng = np.random.default_rng(0)
    for block in corpus.read_blocks(tokenizer):
        is_masked = rng.permutation(len(block)) < round(_MASKED_FRACTION * len(block))
        input_ids = np.where(is_masked, tokenizer.mask_token_id, block)
        labels = np.where(is_masked, block, IGNORE_INDEX)
        yield {"input_ids": input_ids.tolist(), "labels": labels.tolist()}


def _make_mrpc_examples(corpus: Corpus, tokenizer: Any) -> Iterator[Example]:
    for label, texts in corpus.read_glue("MRPC", label_column=0, text_columns=[3, 4]):
        yield {"input_ids": tokenizer(*texts)["input_ids"], "label": int(label)}


def _make_sst2_examples(corpus: Corpus, tokenizer: Any) -> Iterator[Example]:
    for label, texts in corpus.read_glue("SST-2", label_column=1, text_columns=[0]):
        yield {"input_ids": tokenizer(*texts)["input_ids"], "label": int(label)}


def _make_rte_examples(corpus: Corpus, tokenizer: Any) -> Iterator[Example]:
    for label, (premise, hypothesis) in corpus.read_glue("RTE", label_column=3, text_columns=[1, 2]):
        source = tokenizer(f"rte sentence1: {premise} sentence2: {hypothesis}", truncation=True, max_length=256)
        yield {"input_ids": source["input_ids"], "labels": tokenizer(label)["input_ids"]}


_CHAT = Recipe("HuggingFaceTB/SmolLM2-135M-Instruct", "causal_lm", _make_chat_examples, batch=8, precision="bf16")
RECIPES = {
    "lora": _CHAT._replace(lora_rank=16),
    "qlora": _CHAT._replace(lora_rank=16, is_quantized=True),
    "full": _CHAT,
    "wikitext": Recipe("distilbert/distilgpt2", "causal_lm", _make_causal_lm_examples, batch=8),
    "mrpc": Recipe("distilbert/distilbert-base-uncased", "classification", _make_mrpc_examples, batch=32),
    "rte": Recipe("google-t5/t5-small", "seq2seq", _make_rte_examples, batch=8),
    "masked": Recipe("distilbert/distilbert-base-uncased", "masked_lm", _make_masked_lm_examples, batch=8),
    # This one is small, because torch takes up to a hundred times as long over bf16 on a CPU that lacks it.
    "bf16": Recipe(
        "sentence-transformers/all-MiniLM-L6-v2", "classification", _make_sst2_examples, batch=8, precision="bf16"
    ),
}
