"""What the tasks share that give one output for a text, or for a pair of texts."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_text, is_missing
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.roles import Row, RowFormat
from raypipe.data.rows import Array, Example
from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource
from raypipe.tasks.hub_task import Columns, EncodeOptions
from raypipe.tasks.token_task import INPUTS, TokenTask, trimmed

_TEXT = "text|sentence|review|content|document|tweet|message|comment|utterance|question"
_PAIRS = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "question", "text", "sentence_", "text_")),
    *(("premise", "hypothesis"), ("text_a", "text_b"), ("#1 string", "#2 string")),
    *(("question", "sentence"), ("question", "passage")),
)


def sequence_forms(label: str) -> tuple[RowFormat, ...]:
    return (
        RowFormat.of("input_ids", label, may=INPUTS[1:]),
        *(RowFormat.of(f"text={first}", f"text_pair={second}", label) for first, second in _PAIRS),
        RowFormat.of(_TEXT, label, may=["text_pair"], by_elimination=True),
    )


class SequenceTask(TokenTask):
    model_classes = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    peft_type = "SEQ_CLS"

    def adopt(self, model: HubSource) -> None:
        """`model` has its head, and a config of its own."""
        self.model, text = model, model.config.get_text_config()
        if getattr(text, "pad_token_id", None) is None:  # a decoder finds each row's last token by the padding
            text.pad_token_id = self._end_token or 0

    @abstractmethod
    def label(self, row: Row) -> Array: ...

    def examples(self, row: Row, reading: EncodeOptions) -> Iterator[Example]:
        texts = {
            role: as_text(row.values[role], row.where, role) for role in ("text", "text_pair") if role in row.values
        }
        if is_missing(row.values["label"]) or (texts and not "".join(texts.values()).strip()):
            return
        label = self.label(row)
        whole, length = (
            self.encode(row.where, reading.tokenizer, reading.max_length, *texts.values())
            if texts
            else (self.read_aligned(row), 0)
        )
        columns, real, needed = trimmed(whole, reading.max_length)
        if self._needs_end_token and self._end_token not in columns["input_ids"]:
            if self._end_token not in whole["input_ids"]:
                raise ConfigError(
                    f"{row.where} has no end token ({self._end_token}), at which this model classifies. Tokenize "
                    "with the special tokens."
                )
            columns["input_ids"][-1] = self._end_token
        note: dict[str, Any] = texts | {
            key: row.values[key] for key in ("group", "candidate", "references") if key in row.values
        }
        length, counts = max(length, needed), label.dtype.kind == "f" or label[0] != IGNORE_INDEX
        measures = len(real), 1, real.sum(), counts, length > len(real), (length, 1)
        yield Example(columns | {"labels": label}, *measures, None if reading.is_training else note)

    def sample_ids(self, rows: int, length: int) -> Array:
        ids = super().sample_ids(rows, length)
        if self._needs_end_token:
            ids[:, -2] = self._end_token
        return ids

    def sample_labels(self, ids: Array, shape: BatchShape) -> Columns:
        return {"labels": (np.arange(shape.rows)[:, None] % 2).astype(self.columns["labels"])}

    @property
    def _end_token(self) -> int | None:
        end = getattr(self.model.config.get_text_config(), "eos_token_id", None)
        return end[0] if isinstance(end, list) else end

    @property
    def _needs_end_token(self) -> bool:
        return bool(self.model.config.is_encoder_decoder) and self._end_token is not None
