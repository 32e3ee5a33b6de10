"""Next-token prediction: on running text, on rows of text, on the answers of dialogues, or on tokenized rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_text
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.roles import Row, RowFormat
from raypipe.data.rows import Array, Example, ExampleTable
from raypipe.tasks.base import CollateOptions, EvalOutput, Scores
from raypipe.tasks.dialogue import dialogue, with_end
from raypipe.tasks.generated import generation_scores
from raypipe.tasks.hub_task import Columns, EncodeOptions
from raypipe.tasks.language_model import TEXT_ROLE, LanguageModel, positions_within
from raypipe.tasks.token_task import trimmed


class CausalLM(LanguageModel):
    model_classes = MODEL_FOR_CAUSAL_LM_MAPPING
    row_formats = (
        RowFormat.of("input_ids", may=["attention_mask", "labels"]),
        RowFormat.of("messages|conversations|conversation", may=["tools"]),
        RowFormat.of("prompt|instruction|question", "completion|response|output|answer", may=["input|context"]),
        RowFormat.of(TEXT_ROLE),
    )
    columns = dict.fromkeys(("input_ids", "attention_mask", "labels"), np.int32)
    task_settings = (*LanguageModel.task_settings, "generate")
    causal_input = "input_ids"
    peft_type = "CAUSAL_LM"
    reports_accuracy = False
    longest_default_block = 1024

    def assumed_targets(self, length: int) -> int:
        return length - 1

    def examples(self, row: Row, reading: EncodeOptions) -> Iterator[Example]:
        values, note = row.values, None
        if "text" in values:
            text = as_text(values["text"], row.where, "text")
            tokenizer = self.require_tokenizer(reading.tokenizer)
            values = {
                "input_ids": with_end(tokenizer(text, verbose=False)["input_ids"], tokenizer) if text.strip() else []
            }
        elif "input_ids" not in values:
            if (found := dialogue(row, self.require_tokenizer(reading.tokenizer))) is None:
                return
            values, prompt, answer = found
            # If truncation takes the last answer, an earlier one is generated, and its tokens are the reference.
            is_kept = _last_answer(values["labels"] != IGNORE_INDEX) < (reading.max_length or np.inf)
            note = None if reading.is_training or not is_kept else {"input": prompt, "references": [answer.strip()]}
        yield _example(self.read_aligned(Row(row.where, values), with_labels=True), reading.max_length)._replace(
            note=note
        )

    def block(self, tokens: Array, reading: EncodeOptions) -> Example | None:
        count = len(tokens) - 1
        return Example({"input_ids": tokens}, len(tokens), count, len(tokens), count) if count else None

    def sequence(self, rows: ExampleTable, index: int, request: CollateOptions) -> Columns:
        found = super().sequence(rows, index, request)
        return found | {"labels": np.append(_labels(found)[1:], IGNORE_INDEX)} if request.labelled else found

    def sample_labels(self, ids: Array, shape: BatchShape) -> Columns:
        labels = np.where(np.arange(shape.length) <= shape.targets, ids, IGNORE_INDEX)
        return {"labels": np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE_INDEX)}

    def partitions(self, owners: Array, target_owners: Array) -> dict[str, Array]:
        """Where the positions start again, transformers begins a new sequence, and keeps any sliding window."""
        return {"position_ids": positions_within(owners)}

    @property
    def arguments(self) -> dict[str, Any]:
        return {"use_cache": False}

    def generates(self, rows: ExampleTable) -> bool:
        return bool(self.config.generate)

    def prompts(self, rows: ExampleTable, indices: Array) -> list[Array]:
        return [self._parted(rows, index)[0] for index in indices]

    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores:
        scores = super().score(rows, outcome, tokenizer)
        if not outcome.generated:
            return scores
        pairs = [self._parted(rows, index) for index in range(len(rows))]
        metrics, files = generation_scores(self.config, rows, outcome, pairs, tokenizer)
        return Scores(scores.metrics | metrics, files)

    def _parted(self, rows: ExampleTable, index: int) -> tuple[Array, Array]:
        """The prompt and the last answer. A row that is labelled throughout is all prompt."""
        found = rows.row(index, self.columns)
        real = found.get("attention_mask", np.ones(len(found["input_ids"]))) == 1
        ids, labelled = found["input_ids"][real], _labels(found)[real] != IGNORE_INDEX
        start = _last_answer(labelled)
        return ids[:start], ids[start:][labelled[start:]]


def _last_answer(labelled: Array) -> int:
    return int(max(np.flatnonzero(labelled[1:] & ~labelled[:-1]) + 1, default=len(labelled)))


def _labels(columns: Columns) -> Array:
    return columns.get("labels", np.where(columns.get("attention_mask", True), columns["input_ids"], IGNORE_INDEX))


def _example(whole: Columns, limit: int | None) -> Example:
    columns, real, length = trimmed(whole, limit)
    labels, all_labels = (int((_labels(each)[1:] != IGNORE_INDEX).sum()) for each in (columns, whole))
    return Example(columns, len(real), labels, real.sum(), labels, length > len(real), (length, all_labels))
