"""Finding the answer to a question in a context. A long context becomes overlapping windows, each an example."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MODEL_FOR_QUESTION_ANSWERING_MAPPING

from raypipe.config import Config
from raypipe.data.answers import QUESTION_FORMAT, answers_of, span_of
from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_number, as_text
from raypipe.data.roles import Row, RowFormat
from raypipe.data.rows import Array, Example, ExampleTable
from raypipe.errors import ConfigError
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import EvalOutput, Scores
from raypipe.tasks.hub_task import Columns, EncodeOptions, TaskInputs
from raypipe.tasks.spans import span_scores
from raypipe.tasks.token_task import INPUTS, TokenTask, trimmed
from raypipe.tasks.tokenized import require_offsets

_LENGTH, _OVERLAP, _QUESTION = 384, 128, 64
_ENDS = ("start_positions", "end_positions")


class QuestionAnswering(TokenTask):
    model_classes = MODEL_FOR_QUESTION_ANSWERING_MAPPING
    row_formats = (RowFormat.of("input_ids", *_ENDS, may=INPUTS[1:]), QUESTION_FORMAT)
    columns = dict.fromkeys((*INPUTS, "labels"), np.int32)
    task_settings = ("doc_stride", "max_query_length", "n_best", "max_answer_length", "null_threshold")
    peft_type = "QUESTION_ANS"

    def __init__(self, config: Config, materials: TaskInputs) -> None:
        super().__init__(config, materials)
        self.model = replace(self.model, has_task_head=True)
        if self.model.config.num_labels != 2:  # a start and an end
            self.model = self.model.with_settings(num_labels=2)

    def default_length(self, positions: int | None, is_running_text: bool) -> int | None:
        return min(positions or _LENGTH, _LENGTH)

    def cache_key(self) -> Any:
        return [super().cache_key(), self.config.doc_stride, self.config.max_query_length]

    def examples(self, row: Row, reading: EncodeOptions) -> Iterator[Example]:
        if "input_ids" in row.values:
            yield self._tokenized(row, reading)
            return
        question, context = (as_text(row.values[role], row.where, role) for role in ("question", "context"))
        if not question.strip() or not context.strip():
            return
        require_offsets(self.require_tokenizer(reading.tokenizer), row.where)
        answers, limit = answers_of(row), reading.max_length or _LENGTH
        encoded = self.require_tokenizer(reading.tokenizer)(
            question.strip(), context, return_offsets_mapping=True, verbose=False
        )
        whole = self.read_aligned(Row(row.where, {name: np.array(encoded[name]) for name in INPUTS if name in encoded}))
        sides, offsets = (
            np.array([-1 if each is None else each for each in encoded.sequence_ids()]),
            np.array(encoded["offset_mapping"]),
        )
        asked, told = np.flatnonzero(sides == 0), np.flatnonzero(sides == 1)
        if not len(told):
            return
        cut = asked[self.config.max_query_length or min(_QUESTION, limit // 3) :]
        frame = np.setdiff1d(np.flatnonzero(sides != 1), cut)
        answer = _tokens_of(span_of(answers[0], context, row.where), told, offsets) if answers else None
        note = {"id": as_text(row.values.get("id"), row.where, "id"), "question": question, "context": context}
        for number, window in enumerate(self._windows(told, limit - len(frame), limit)):
            kept = np.union1d(frame, window)
            columns = {name: each[kept] for name, each in whole.items() if name != "attention_mask"}
            null = int(np.argmax(columns["input_ids"] == getattr(reading.tokenizer, "cls_token_id", None)))
            holds = answer is not None and window[0] <= answer[0] and answer[1] <= window[-1]
            labels = np.searchsorted(kept, answer) if answer and holds else np.array([null, null])
            place = {"null": null, "first": int(np.searchsorted(kept, window[0])), "offsets": offsets[window].tolist()}
            place |= {} if number else note | {"answers": [each.text for each in answers]}
            measures = len(kept), 1, len(kept), 1, bool(len(cut)) and not number, (len(sides), 1)
            yield Example(columns | {"labels": labels}, *measures, None if reading.is_training else place)

    def sample_labels(self, ids: Array, shape: BatchShape) -> Columns:
        return {"labels": np.zeros((shape.rows, 2), np.int64)}

    def label_tensors(self, table: dict[str, Array]) -> dict[Any, Tensor]:
        return {"targets": torch.from_numpy(table["labels"]), "real": torch.from_numpy(table["attention_mask"] == 1)}

    def prediction(self, output: Any) -> Any:
        return output["start_logits"], output["end_logits"]

    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: LossWeight) -> LossOutput:
        """The mean of the two ends' losses. Padding is no candidate, or the loss would depend on its amount."""
        logits = torch.stack(prediction, dim=1).float().masked_fill(~labels["real"][:, None], -torch.inf)
        total = F.cross_entropy(logits.flatten(0, 1), labels["targets"].flatten(), reduction="sum") / 2
        return LossOutput(total, None, outputs=logits) if scale is None else LossOutput(total.detach(), total * scale)

    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores:
        return span_scores(self.config, rows.notes(), outcome.outputs) if rows.has_notes else Scores({}, {})

    def _windows(self, tokens: Array, room: int, limit: int) -> list[Array]:
        overlap = min(_OVERLAP, limit // 3) if self.config.doc_stride is None else self.config.doc_stride
        if len(tokens) <= room:
            return [tokens]
        if room <= overlap:
            raise ConfigError(
                f"Beside a question, a row of {limit} tokens has room for {max(room, 0)} of the context, and windows "
                f"overlap by {overlap}. Raise data.max_length, or lower doc_stride or max_query_length."
            )
        return [tokens[start : start + room] for start in range(0, len(tokens) - overlap, room - overlap)]

    def _tokenized(self, row: Row, reading: EncodeOptions) -> Example:
        columns, real, length = trimmed(self.read_aligned(row), reading.max_length)
        ends = [as_number(row.values[role], row.where, role) for role in _ENDS]
        if any(each % 1 or not 0 <= each < length for each in ends):
            raise ConfigError(f"{row.where}: {' and '.join(_ENDS)} should be places from 0 to {length - 1}.")
        labels = np.array(ends if max(ends) < len(real) else [real.argmax()] * 2)
        return Example(columns | {"labels": labels}, len(real), 1, real.sum(), 1, length > len(real), (length, 1))


def _tokens_of(span: tuple[int, int], tokens: Array, offsets: Array) -> tuple[int, int] | None:
    """The first and the last of `tokens` that hold some of these characters."""
    touching = tokens[(offsets[tokens, 1] > span[0]) & (offsets[tokens, 0] < span[1])]
    return (touching[0], touching[-1]) if len(touching) else None
