"""An encoder-decoder, on tokenized pairs of a source and a target."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

from raypipe.data.batching import Shape
from raypipe.data.records import Record
from raypipe.data.rows import Array, Example, Rows
from raypipe.errors import ConfigError, first_line
from raypipe.tasks.base import MicroBatch
from raypipe.tasks.token_task import Columns, Reading, TokenTask, micro_batch, padded, trimmed
from raypipe.tasks.tokenized import IGNORED, token_ids


class Seq2Seq(TokenTask):
    model_classes = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    columns = roles = ("input_ids", "attention_mask", "decoder_input_ids", "labels")
    causal_input = "decoder_input_ids"
    peft_type = "SEQ_2_SEQ_LM"

    def assumed_targets(self, length: int) -> int:
        return self.config.data.max_target_length or length

    def own_labels(self, batch: MicroBatch) -> Tensor | None:
        return batch.labels["targets"].view(batch.inputs["decoder_input_ids"].shape)

    def example(self, record: Record, row: Columns, reading: Reading) -> Example:
        where, vocabulary = record.where, self._target_vocabulary
        columns, real, truncated = trimmed(self.read_aligned(record, row), reading.max_length)
        labels = token_ids(self.required(record, row, "labels"), where, "labels", vocabulary, may_ignore=True)
        used = np.flatnonzero(labels != IGNORED)
        if not len(used):
            labels, decoder = np.full(1, IGNORED), np.full(1, self.pad_id)
        elif row["decoder_input_ids"] is None:
            decoder = self._shifted(labels[: used[-1] + 1], reading.skeleton)
        else:
            decoder = token_ids(row["decoder_input_ids"], where, "decoder_input_ids", vocabulary)
            if len(decoder) != len(labels):
                raise ConfigError(f"{where} has {len(labels)} labels but {len(decoder)} decoder_input_ids. Match them.")
        needed = int(used[-1]) + 1 if len(used) else 1
        width = min(needed, self.config.data.max_target_length or needed, self.model.positions or needed)
        columns |= {"labels": labels[:width], "decoder_input_ids": decoder[:width]}
        count = int((labels[:width] != IGNORED).sum())
        return Example(columns, len(real), width, real.sum() + count, count, truncated or needed > width)

    def collate(self, rows: Rows, indices: Array, labelled: bool) -> MicroBatch:
        inputs, shape = self.padded_inputs(rows, indices), (len(indices), rows.targets[indices].max())
        # The decoder is causal, so padding on its right needs no mask.
        inputs["decoder_input_ids"] = padded(rows.take("decoder_input_ids", indices), np.full(shape, self.pad_id))
        labels = padded(rows.take("labels", indices), np.full(shape, IGNORED)) if labelled else None
        return micro_batch(inputs, labels, use_cache=False)

    def sample(self, shape: Shape, padded: bool) -> MicroBatch:
        target = self.sample_ids(shape.rows, shape.targets) % self._target_vocabulary
        return micro_batch(self.sample_inputs(shape, padded) | {"decoder_input_ids": target}, target, use_cache=False)

    @property
    def _target_vocabulary(self) -> int:
        config = self.model.config
        apart = not getattr(config, "share_encoder_decoder_embeddings", True)
        return int(config.decoder_vocab_size) if apart else self.model.vocabulary

    def _shifted(self, labels: Array, skeleton: Any) -> Array:
        """The decoder's inputs, by the model's own rule: mBART, for one, starts with the target's last token."""
        try:
            if hasattr(skeleton, "prepare_decoder_input_ids_from_labels"):
                return skeleton.prepare_decoder_input_ids_from_labels(labels=torch.from_numpy(labels)[None])[0].numpy()
            start = int(self.model.config.decoder_start_token_id)
        except (ValueError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"model={self.model.name} does not say how its decoder starts: {first_line(error)}. Set "
                "decoder_start_token_id and pad_token_id in its config.json, or give each row decoder_input_ids."
            ) from None
        return np.array([start, *np.where(labels == IGNORED, self.pad_id, labels)[:-1]])
