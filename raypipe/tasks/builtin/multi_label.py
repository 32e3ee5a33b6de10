"""`task=multi_label`: any number of labels for each text or pair of texts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.config import Config
from raypipe.console.marked_text import TextSpan
from raypipe.data.datasets import get_class_lists
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.label_sets import LABEL_SET_ROLE, LabelSet, LabelSetReader
from raypipe.data.labels import IGNORE_INDEX, ClassLabels
from raypipe.data.notes import Note
from raypipe.data.roles import Row
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.messages import first_few
from raypipe.metrics.labels import compute_label_set_metrics
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import EvalOutput, Scores
from raypipe.tasks.common.class_labels import choose_labels, configure_head
from raypipe.tasks.common.decoding import decode_spans
from raypipe.tasks.common.sequence_task import SequenceTask, sequence_row_formats
from raypipe.tasks.common.token_task import TOKEN_INPUTS
from raypipe.tasks.hub_task import EncodeOptions, TaskInputs

_NO_LABEL = Note("None of the labels applies to {count}, first {where}.", "row")


class MultiLabelTask(SequenceTask):
    """Trains a head with one output for each label, by binary cross-entropy. An example holds its labels' indices."""

    row_formats = sequence_row_formats(LABEL_SET_ROLE)
    columns = dict.fromkeys((*TOKEN_INPUTS, "labels"), np.int32)
    task_settings = ("num_labels", "data.labels", "label_threshold")
    classifies = True

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        self.labels = ClassLabels(())  # The rows are first read to find them.
        self.labels = choose_labels(self, inputs, _list_known_labels)
        self.set_model(configure_head(self.model, self.labels.names, "multi_label_classification"), inputs.processor)

    def cache_key(self) -> Any:
        """Add the labels, since an example holds their indices."""
        return [super().cache_key(), self.labels.names, self.labels.are_user_given]

    def fingerprint_linked_files(self, source: DataSource) -> Any:
        """Return the names that a data set keeps apart from its numbered labels."""
        return get_class_lists(source)

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Read the rows, with their labels in any of the layouts."""
        return LabelSetReader(self.config, self.row_formats, known_labels=self.labels).read_rows(source, remarks)

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the row's tokens and labels, unless it has only blank text."""
        label_set: LabelSet = row.values["labels"]
        for example in super().encode_row(Row(row.where, row.values | {"label": label_set}), options):
            options.notes.add(_NO_LABEL, row.where, not label_set.labels)
            if 0 < len(label_set.column_names) < len(self.labels.names):
                columns = ClassLabels(label_set.column_names)
                missing = first_few([name for name in self.labels.names if not columns.covers([name])], 5)
                text = f"With no column of 0 and 1 for {missing}, that is taken as 0 in {{count}}, first {{where}}."
                options.notes.add(Note(text, "row", is_warning=True), row.where)
            yield example

    def combine_examples(self, examples: Iterator[Example], options: EncodeOptions) -> Iterator[Example]:
        """Pass the examples on. Refuse to train if not one label was found, as when the wrong column is read."""
        example_count = 0
        label_count = 0
        for example in examples:
            example_count += 1
            labels = example.columns.get("labels")
            label_count += 0 if labels is None else len(labels)
            yield example
        if options.is_training and example_count and not label_count and len(self.config.data.train_weights) == 1:
            raise ConfigError("No row has a label in data.train. Check the file, or set data.columns.labels.")

    def encode_label(self, row: Row) -> Array:
        """Return the indices of the row's labels, in order."""
        label_set: LabelSet = row.values["label"]
        if label_set.vector_length is None:
            indices = [self.labels.index(label, row.where) for label in label_set.labels]
        elif label_set.vector_length == len(self.labels.names):
            indices = label_set.labels
        else:
            raise ConfigError(
                f"{row.where} has a 0 or 1 for each of {label_set.vector_length} labels, but the model has "
                f"{len(self.labels.names)}. Correct it, or set num_labels or data.labels to give the model a new head."
            )
        if IGNORE_INDEX in indices:
            raise ConfigError(
                f"{row.where}: labels holds {IGNORE_INDEX}, but task=multi_label learns every label of a row. Remove "
                "it, or the row. For a label at each token, use task=token_classification."
            )
        return np.unique(np.array(indices, np.int64))

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return the text, and on a new line its labels."""
        columns = examples.read_example(index, self.columns)
        spans = [*decode_spans(columns["input_ids"], None, tokenizer), TextSpan("\n")]
        for label in columns["labels"]:
            spans += [TextSpan(self.labels.names[label], is_learnt=True), TextSpan(" ")]
        return spans[:-1] if len(columns["labels"]) else [*spans, TextSpan("(no label)")]

    def label_tensors(self, arrays: dict[str, Array]) -> dict[Any, Tensor]:
        """Return the `targets`, which have a 0 or 1 for each row and label."""
        indices = arrays["labels"]
        targets = np.zeros((len(indices), len(self.labels.names)), np.float32)
        rows, places = np.nonzero(indices != IGNORE_INDEX)
        targets[rows, indices[rows, places]] = 1
        return {"targets": torch.from_numpy(targets)}

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return each row's mean loss over the labels, summed over the rows; and in evaluation the probabilities."""
        logits, targets = prediction.float(), labels["targets"]
        total = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / targets.shape[1]
        probabilities = logits.detach().sigmoid()
        correct = ((probabilities > self.config.label_threshold) == targets.bool()).all(1).sum()
        if loss_weight is None:
            return LossOutput(total, objective=None, correct=correct, outputs=probabilities)
        return LossOutput(total.detach(), objective=total * loss_weight, correct=correct)

    def choose_predicted(self, probabilities: Array) -> list[int]:
        """Return the indices of the labels that are predicted for a row."""
        return [int(index) for index in np.flatnonzero(probabilities > self.config.label_threshold)]

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return the micro and macro F1, and the share of rows whose labels are all right."""
        names = self.labels.names
        predictions = []
        references = []
        lines = []
        for index, metadata in enumerate(examples.read_metadata()):
            predicted = self.choose_predicted(eval_output.outputs[index])
            actual = examples.read_example(index, ["labels"])["labels"].tolist()
            predictions.append(predicted)
            references.append(actual)
            line = {key: metadata[key] for key in ("where", "text", "text_pair") if key in metadata}
            lines.append(line | {"labels": [names[i] for i in actual], "prediction": [names[i] for i in predicted]})
        return Scores(compute_label_set_metrics(predictions, references, len(names)), {".jsonl": lines})


def _list_known_labels(row: Row) -> Sequence[Any]:
    label_set: LabelSet = row.values["labels"]
    return label_set.list_known_labels()
