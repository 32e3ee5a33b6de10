"""Predicting masked tokens, on rows that are tokenized and masked already."""

import numpy as np
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from raypipe.data.batching import Shape
from raypipe.data.records import Record
from raypipe.data.rows import Array, Example, Rows
from raypipe.tasks.base import MicroBatch
from raypipe.tasks.token_task import INPUTS, Columns, Reading, TokenTask, micro_batch, padded, trimmed
from raypipe.tasks.tokenized import IGNORED


class MaskedLM(TokenTask):
    model_classes = MODEL_FOR_MASKED_LM_MAPPING
    columns = roles = (*INPUTS, "labels")

    def assumed_targets(self, length: int) -> int:
        return max(1, round(0.15 * length))

    def example(self, record: Record, row: Columns, reading: Reading) -> Example:
        self.required(record, row, "labels")
        columns, real, truncated = trimmed(self.read_aligned(record, row, with_labels=True), reading.max_length)
        labels = int((columns["labels"] != IGNORED).sum())
        return Example(columns, len(real), labels, real.sum(), labels, truncated)

    def collate(self, rows: Rows, indices: Array, labelled: bool) -> MicroBatch:
        inputs = self.padded_inputs(rows, indices)
        labels = padded(rows.take("labels", indices), np.full_like(inputs["input_ids"], IGNORED)) if labelled else None
        return micro_batch(inputs, labels)

    def sample(self, shape: Shape, padded: bool) -> MicroBatch:
        inputs = self.sample_inputs(shape, padded)
        return micro_batch(inputs, np.where(np.arange(shape.length) < shape.targets, inputs["input_ids"], IGNORED))
