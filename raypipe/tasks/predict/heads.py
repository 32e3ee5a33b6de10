"""Predicting a class, a set of labels or a number for a whole text or image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from raypipe.config import Config
from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_text
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.files import DataKind
from raypipe.data.label_sets import LabelSet, LabelSetReader
from raypipe.data.records import ClassValue
from raypipe.data.roles import Row, RowFormat
from raypipe.data.sources import DataSource
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import CollateOptions, MicroBatch
from raypipe.tasks.builtin.classification import ClassificationTask
from raypipe.tasks.builtin.image_classification import IMAGE_ROLE, ImageClassificationTask
from raypipe.tasks.builtin.multi_label import MultiLabelTask
from raypipe.tasks.builtin.regression import RegressionTask
from raypipe.tasks.builtin.reward import RewardTask
from raypipe.tasks.chat.layouts import DIALOGUE_FORMATS, read_dialogue
from raypipe.tasks.common.class_labels import LABEL_ROLE
from raypipe.tasks.common.language_model import TEXT_ROLE
from raypipe.tasks.common.sequence_task import SequenceTask, sequence_row_formats
from raypipe.tasks.common.token_task import TokenTask, trim_sequence
from raypipe.tasks.hub_task import EncodeOptions, TaskInputs
from raypipe.tasks.predict.base import ExampleResult, PredictionLine, RowPredictor, make_input_example
from raypipe.tasks.preference.pairs import ANSWER_ROLES, PAIR_FORMATS, PairEncoder


def _make_label_optional(formats: Iterable[RowFormat]) -> tuple[RowFormat, ...]:
    """Return the formats without the need for a label. One that a file has is then not mistaken for its text."""
    return tuple(row_format.with_optional(["label", "labels"]) for row_format in formats)


def _describe_classes(output: Array, names: Sequence[str]) -> PredictionLine:
    classes, probabilities = output
    likeliest = {
        names[int(index)]: float(probability) for index, probability in zip(classes, probabilities, strict=True)
    }
    return {"prediction": names[int(classes[0])], "probability": float(probabilities[0]), "top5": likeliest}


class ClassPredictor(RowPredictor, ClassificationTask):
    """Predicts one of the classes that the model has."""

    row_formats = _make_label_optional(sequence_row_formats(LABEL_ROLE))

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs._replace(source=None))

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterable[Example]:
        """Return the example of an evaluation, with any label."""
        return SequenceTask.encode_row(self, Row(row.where, row.values | {"label": 0}), options)

    def encode_label(self, row: Row) -> Array:
        """Return the first class."""
        return np.zeros(1, int)

    def starts_row(self, previous: dict[str, Any], metadata: dict[str, Any]) -> bool:
        """Keep the candidate answers to one question of ReCoRD together."""
        return "candidate" not in metadata or metadata["group"] != previous.get("group")

    def make_line(self, results: Sequence[ExampleResult], tokenizer: Any) -> PredictionLine:
        """Return the likeliest class, or of candidate answers the likeliest to be true."""
        if "candidate" not in results[0].metadata:
            return _describe_classes(results[0].output, self.labels.names)
        probabilities = [float(output[1][output[0] == self._positive_class].sum()) for _, output in results]
        best = int(np.argmax(probabilities))
        return {"prediction": results[best].metadata["candidate"], "probability": probabilities[best]}


class LabelSetPredictor(RowPredictor, MultiLabelTask):
    """Predicts those of the model's labels that apply."""

    row_formats = _make_label_optional(MultiLabelTask.row_formats)

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs._replace(source=None))

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Read the rows without their labels, in whichever layout they have those."""
        return LabelSetReader(self.config, self.row_formats, is_labelled=False).read_rows(source, remarks)

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterable[Example]:
        """Return the example of an evaluation, with no labels."""
        return SequenceTask.encode_row(self, Row(row.where, row.values | {"label": LabelSet([])}), options)

    def make_line(self, results: Sequence[ExampleResult], tokenizer: Any) -> PredictionLine:
        """Return the names of the labels above the threshold, and the probability of every label."""
        names, probabilities = self.labels.names, results[0].output
        return {
            "prediction": [names[index] for index in self.choose_predicted(probabilities)],
            "probabilities": dict(zip(names, probabilities.tolist(), strict=True)),
        }


class NumberPredictor(RowPredictor, RegressionTask):
    """Predicts a number."""

    row_formats = _make_label_optional(RegressionTask.row_formats)

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterable[Example]:
        """Return the example of an evaluation, with any label."""
        return SequenceTask.encode_row(self, Row(row.where, row.values | {"label": 0.0}), options)

    def make_line(self, results: Sequence[ExampleResult], tokenizer: Any) -> PredictionLine:
        """Return the number."""
        return {"prediction": float(results[0].output)}


class ImagePredictor(RowPredictor, ImageClassificationTask):
    """Predicts the class of an image."""

    row_formats = _make_label_optional([RowFormat.parse(IMAGE_ROLE, LABEL_ROLE, by_elimination=True)])
    data_kinds = (DataKind.IMAGES, DataKind.ROWS)

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs._replace(source=None))

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterable[Example]:
        """Return the example of an evaluation, with any label."""
        labelled = Row(row.where, row.values | {"label": ClassValue(0, self.labels.names)})
        return ImageClassificationTask.encode_row(self, labelled, options)

    def make_line(self, results: Sequence[ExampleResult], tokenizer: Any) -> PredictionLine:
        """Return the likeliest class."""
        return _describe_classes(results[0].output, self.labels.names)


class RewardPredictor(RowPredictor, RewardTask):
    """Scores a chat, a prompt with its completion, a text, or both answers of a pair."""

    row_formats = (
        *PAIR_FORMATS,
        replace(RowFormat.parse("input_ids", optional=["attention_mask"]), is_suggested=False),
        *(row_format.without(["chosen", "label"]) for row_format in DIALOGUE_FORMATS),
        RowFormat.parse(TEXT_ROLE),
    )
    columns = {"input_ids": np.int32}  # noqa: RUF012

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield an example for each sequence that is to be scored."""
        for ids in self._tokenize_sequences(row, options):
            kept = ids[: options.max_length].copy()
            if self._needs_eos:
                self._restore_eos(kept, ids, row.where)
            yield make_input_example(kept, truncated=len(kept) < len(ids))

    def _tokenize_sequences(self, row: Row, options: EncodeOptions) -> list[Array]:
        if "chosen" in row.values or "chosen_ids" in row.values:
            pair = PairEncoder(self.model.vocab_size, self.get_dialogues).encode(row, options)
            return [] if pair is None else [side.ids for side in pair.sides]
        if "input_ids" in row.values:
            sequence = trim_sequence(self.parse_token_columns(row), None)
            return [sequence.columns["input_ids"][sequence.is_real]] * bool(sequence.num_real_tokens)
        dialogues = self.get_dialogues(options)
        if "text" in row.values:
            text = as_text(row.values["text"], row.where, "text")
            ids, _ = dialogues.plain.encode_text(text, options.tokenizer, options.max_length, row.where, options.notes)
            return [np.array(ids)] * bool(text.strip())
        encoded = dialogues.encode(read_dialogue(row, dialogues.reads_as_chat(row), options.notes), row.where, options)
        return [] if encoded is None else [encoded.input_ids]

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Return a row for each example."""
        return TokenTask.collate(self, examples, indices, options._replace(labelled=False))

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return rows of random tokens."""
        return self.collate_padded(self.dummy_sequences(shape, padded), labelled=False)

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return the scores. Their sum stands in for a loss in the checks of the cuts."""
        scores = prediction[:, 0].float()
        objective = None if loss_weight is None else scores.sum() * loss_weight
        return LossOutput(scores.sum().detach(), objective, outputs=scores.detach())

    def make_line(self, results: Sequence[ExampleResult], tokenizer: Any) -> PredictionLine:
        """Return the score, or those of both answers."""
        scores = [float(result.output) for result in results]
        return {"prediction": scores[0] if len(scores) == 1 else dict(zip(ANSWER_ROLES, scores, strict=True))}
