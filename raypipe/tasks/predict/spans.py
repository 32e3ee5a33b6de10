"""Predicting within a text: the tokens behind its masks, or the span that answers a question."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raypipe.data.answers import QUESTION_FORMAT
from raypipe.data.cells import as_text
from raypipe.data.examples import Array, Example
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.notes import Note
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.ops.lazy_logits import LazyLogits
from raypipe.tasks.builtin.masked_lm import MaskedLMTask
from raypipe.tasks.builtin.question_answering import QuestionAnsweringTask, choose_answer
from raypipe.tasks.common.language_model import TEXT_ROLE
from raypipe.tasks.common.token_task import OPTIONAL_INPUTS, pad_and_stack
from raypipe.tasks.hub_task import EncodeOptions
from raypipe.tasks.predict.base import ExampleResult, PredictionLine, RowPredictor

_TOKENIZED_FORMAT = replace(RowFormat.parse("input_ids", optional=OPTIONAL_INPUTS), is_suggested=False)


class MaskPredictor(RowPredictor, MaskedLMTask):
    """Fills each mask token of a text with the likeliest token."""

    row_formats = (_TOKENIZED_FORMAT, RowFormat.parse(TEXT_ROLE, by_elimination=True))

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the row's tokens, with a label at each mask."""
        if self._mask_id is None:
            raise ConfigError(
                f"model={self.model.name} has no tokenizer with a mask token. Save its tokenizer beside it."
            )
        full_length = 0
        if "text" in row.values:
            text = as_text(row.values["text"], row.where, "text")
            if not text.strip():
                return
            columns, full_length = self.tokenize(row.where, options.tokenizer, options.max_length, text)
        else:
            columns = self.parse_token_columns(row)
        labels = np.where(columns["input_ids"] == self._mask_id, self._mask_id, IGNORE_INDEX)
        example = self._build_example(columns | {"labels": labels}, row.where, options.max_length)
        if example.label_count:
            ids = columns["input_ids"][: example.length].tolist()
            yield example._replace(truncated=example.truncated or full_length > example.length, metadata={"ids": ids})
        else:
            mask = self.require_tokenizer(options.tokenizer).mask_token
            text = f"Predicting null for {{count}} with no {mask} within the maximum length, first {{where}}."
            options.notes.drop(Note(text, "row", is_warning=True), row.where)

    def label_tensors(self, arrays: dict[str, Array]) -> dict[Any, Tensor]:
        """Add the positions of each row's masks, padded with 0."""
        positions = pad_and_stack([np.flatnonzero(row != IGNORE_INDEX) for row in arrays["labels"]], 0)
        return super().label_tensors(arrays) | {"mask_positions": torch.from_numpy(positions)}

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """In evaluation, return no loss, and for each row its masks' likeliest tokens and their probabilities."""
        if loss_weight is not None:  # in the checks of the cuts
            return super().compute_loss(prediction, labels, loss_weight)
        logits, positions = prediction[0], labels["mask_positions"]
        index = (torch.arange(len(positions), device=positions.device)[:, None], positions)
        at_masks = logits.at_positions(index) if isinstance(logits, LazyLogits) else logits[index]
        probabilities, tokens = at_masks.float().softmax(2).max(2)
        return LossOutput(
            probabilities.new_zeros(()), None, outputs=torch.stack([tokens.float(), probabilities], dim=1)
        )

    def make_line(self, results: Sequence[ExampleResult], tokenizer: Any) -> PredictionLine:
        """Return the text with its masks filled, and each mask's token with its probability."""
        ((metadata, output),) = results
        ids = np.array(metadata["ids"])
        is_mask = ids == self._mask_id
        tokens, probabilities = output[:, : is_mask.sum()]
        ids[is_mask] = tokens
        return {
            "prediction": tokenizer.decode(ids.tolist(), skip_special_tokens=True),
            "fills": [tokenizer.decode([token]) for token in ids[is_mask].tolist()],
            "probabilities": probabilities.tolist(),
            "tokens": ids[is_mask].tolist(),
        }


class AnswerPredictor(RowPredictor, QuestionAnsweringTask):
    """Finds the span of a context that answers a question."""

    row_formats = (_TOKENIZED_FORMAT, QUESTION_FORMAT.with_optional(["answers"]))

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterable[Example]:
        """Return the windows of an evaluation, with no answer."""
        unanswered = {"answers": [], "start_positions": 0, "end_positions": 0}
        for example in QuestionAnsweringTask.encode_row(self, Row(row.where, row.values | unanswered), options):
            yield example._replace(metadata=example.metadata or {"length": example.length})

    def make_line(self, results: Sequence[ExampleResult], tokenizer: Any) -> PredictionLine:
        """Return the answer's text, or for a row of tokens the positions of its first and last."""
        first = results[0].metadata
        if "question" not in first:
            starts, ends = results[0].output[:, : first["length"]]
            lengths = np.arange(len(ends)) - np.arange(len(starts))[:, None] + 1
            is_allowed = (lengths > 0) & (lengths <= self.config.max_answer_length)
            best = np.where(is_allowed, starts[:, None] + ends, -np.inf).argmax()
            return {"prediction": list(divmod(int(best), len(ends)))}
        answer = choose_answer(self.config, results, may_abstain=self.config.data.preset == "squad_v2")
        line = {"prediction": answer.text, "probability": answer.nbest[0]["probability"], "null_odds": answer.null_odds}
        return {"id": first["id"]} | line if first["id"] else line
