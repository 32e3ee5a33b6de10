"""One class for each tokenized row."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from raypipe.config import Config
from raypipe.data.batching import Shape
from raypipe.data.records import Record
from raypipe.data.rows import Array, Example, Rows
from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource
from raypipe.tasks.base import MicroBatch
from raypipe.tasks.token_task import INPUTS, Columns, Reading, TokenTask, micro_batch, trimmed
from raypipe.tasks.tokenized import IGNORED

_MOST_INFERRED = 100_000


class Classification(TokenTask):
    model_classes = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    columns = roles = (*INPUTS, "label")
    lazy_logits = False
    peft_type = "SEQ_CLS"

    def __init__(self, config: Config, model: HubSource, files: list[Path]) -> None:
        super().__init__(config, model, files)
        settings = copy.deepcopy(model.config)
        has_head = model.model_class.__name__ in (settings.architectures or ())
        count = config.num_labels or settings.num_labels
        if not has_head and not config.num_labels:
            labels = (self._label(record, row, _MOST_INFERRED) for record, row in self.rows(files))
            count = max(count, max(labels, default=0) + 1)
        if count < 2:
            raise ConfigError(f"model={model.name} has a head with one output. Set num_labels to give it a new head.")
        if count != settings.num_labels:
            settings.num_labels = count
        settings.problem_type = "single_label_classification"
        text = settings.get_text_config()
        if getattr(text, "pad_token_id", None) is None:  # a decoder finds each row's last token by the padding
            text.pad_token_id = self._end_token or 0
        self.model = replace(model, config=settings, has_task_head=True)

    def assumed_targets(self, length: int) -> int:
        return 1

    def example(self, record: Record, row: Columns, reading: Reading) -> Example:
        label, whole = self._label(record, row, self.model.config.num_labels), self.read_aligned(record, row)
        columns, real, truncated = trimmed(whole, reading.max_length)
        if self._needs_end_token and self._end_token not in columns["input_ids"]:
            if not (truncated and self._end_token in whole["input_ids"]):
                raise ConfigError(
                    f"{record.where} has no end token ({self._end_token}), at which this model classifies. Tokenize "
                    "with the special tokens."
                )
            columns["input_ids"][-1] = self._end_token
        return Example(columns | {"label": np.array([label])}, len(real), 1, real.sum(), label != IGNORED, truncated)

    def collate(self, rows: Rows, indices: Array, labelled: bool) -> MicroBatch:
        labels = np.concatenate(rows.take("label", indices)).astype(np.int64) if labelled else None  # type: ignore[arg-type]
        return micro_batch(self.padded_inputs(rows, indices), labels, **self._options)

    def sample(self, shape: Shape, padded: bool) -> MicroBatch:
        inputs = self.sample_inputs(shape, padded)
        if self._needs_end_token:
            inputs["input_ids"][:, -2] = self._end_token
        return micro_batch(inputs, np.arange(shape.rows) % 2, **self._options)

    def own_labels(self, batch: MicroBatch) -> Tensor | None:
        return batch.labels["targets"]

    def prediction(self, output: Any) -> tuple[Tensor, None]:
        return output["logits"], None

    def metrics(self, loss: float) -> dict[str, float]:
        return {}

    @property
    def _options(self) -> dict[str, Any]:
        return {"use_cache": False} if hasattr(self.model.config.get_text_config(), "use_cache") else {}

    @property
    def _end_token(self) -> int | None:
        end = getattr(self.model.config.get_text_config(), "eos_token_id", None)
        return end[0] if isinstance(end, list) else end

    @property
    def _needs_end_token(self) -> bool:
        return bool(self.model.config.is_encoder_decoder) and self._end_token is not None

    def _label(self, record: Record, row: Columns, count: int) -> int:
        label = self.required(record, row, "label")
        if not isinstance(label, int | float) or label % 1 or not (0 <= label < count or label == IGNORED):
            raise ConfigError(
                f"{record.where}: label is {label!r:.40}, but should be a whole number from 0 to {count - 1}. "
                "Correct it, or set num_labels to give the model a new head."
            )
        return int(label)
