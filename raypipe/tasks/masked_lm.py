"""Predicting masked tokens, on rows that are tokenized and masked already."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from raypipe.config import Config
from raypipe.data.batching import Shape
from raypipe.data.records import Record
from raypipe.data.rows import Array, Example, Rows
from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource
from raypipe.tasks.base import MicroBatch
from raypipe.tasks.token_task import INPUTS, Columns, Reading, TokenTask, micro_batch, padded, trimmed
from raypipe.tasks.tokenized import IGNORED


class MaskedLM(TokenTask):
    model_classes = MODEL_FOR_MASKED_LM_MAPPING
    columns = roles = (*INPUTS, "labels")

    def __init__(self, config: Config, model: HubSource, files: list[Path]) -> None:
        if model.config.is_encoder_decoder:
            raise ConfigError(
                f"model={model.name} is an encoder-decoder, which learns from whole targets. Use task=seq2seq."
            )
        super().__init__(config, model, files)

    def own_labels(self, batch: MicroBatch) -> Tensor | None:
        labels = torch.full_like(batch.inputs["input_ids"], IGNORED)
        labels.view(-1)[batch.labels["positions"]] = batch.labels["targets"]
        return labels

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
