"""`task=classification`: one class for each text or pair of texts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from raypipe.config import Config
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.labels import looks_like_several_labels
from raypipe.data.notes import Note
from raypipe.data.presets import PRESETS
from raypipe.data.records import ClassValue
from raypipe.data.roles import Row
from raypipe.metrics.answers import compute_answer_metrics
from raypipe.metrics.labels import compute_class_metrics, compute_group_match
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import EvalOutput, Scores
from raypipe.tasks.common.class_labels import LABEL_ROLE, choose_labels, compute_class_loss, configure_head
from raypipe.tasks.common.sequence_task import SequenceTask, sequence_row_formats
from raypipe.tasks.common.token_task import TOKEN_INPUTS
from raypipe.tasks.hub_task import EncodeOptions, TaskInputs

_SEVERAL_LABELS = Note(
    "The label looks like a list in {count}, first {where}, but each whole label is one class. For several labels in "
    "a row, use task=multi_label. If these are single classes, list them in data.labels.",
    "row",
    is_warning=True,
)


class ClassificationTask(SequenceTask):
    """Trains a head with one output for each class, by cross-entropy."""

    row_formats = sequence_row_formats(LABEL_ROLE)
    columns = dict.fromkeys((*TOKEN_INPUTS, "labels"), np.int32)
    task_settings = ("num_labels", "data.labels", "label_smoothing")
    classifies = True

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        self.labels = choose_labels(self, inputs)
        self.set_model(configure_head(self.model, self.labels.names, "single_label_classification"), inputs.processor)

    def cache_key(self) -> Any:
        """Add the classes, since an example holds the index of its class."""
        return [super().cache_key(), self.labels.names, self.labels.are_user_given]

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the row's example, and note a label that may be meant as several."""
        if options.is_training and not self.labels.are_user_given:
            options.notes.add(_SEVERAL_LABELS, row.where, looks_like_several_labels(row.values["label"]))
        return super().encode_row(row, options)

    def encode_label(self, row: Row) -> Array:
        """Return the index of the row's class."""
        return np.array([self.labels.index(row.values["label"], row.where)])

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return the summed cross-entropy and, in evaluation, each row's likeliest classes."""
        return compute_class_loss(prediction, labels, loss_weight, self.label_smoothing)

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return accuracy, F1 and Matthews correlation over the examples whose label is not -100."""
        names = self.labels.names
        all_metadata = examples.read_metadata()
        metadata_list = []
        outputs = []
        labels = []
        predictions = []
        lines = []
        for index in np.flatnonzero(examples.label_counts).tolist():
            metadata = all_metadata[index] or {}
            top_classes, probabilities = eval_output.outputs[index]
            label = int(examples.read_example(index, ["labels"])["labels"][0])
            prediction = int(top_classes[0])
            line = {key: metadata[key] for key in ("where", "text", "text_pair") if key in metadata}
            line |= {"label": names[label], "prediction": names[prediction], "probability": float(probabilities[0])}
            metadata_list.append(metadata)
            outputs.append(eval_output.outputs[index])
            labels.append(label)
            predictions.append(prediction)
            lines.append(line)

        metrics = compute_class_metrics(predictions, labels, len(names), self._positive_class)
        if "candidate" in metadata_list[0]:
            metrics |= self._score_best_candidates(metadata_list, outputs)
        elif "group" in metadata_list[0]:
            metrics["em"] = compute_group_match(predictions, labels, [metadata["group"] for metadata in metadata_list])
        return Scores(metrics, {".jsonl": lines})

    @property
    def _positive_class(self) -> int:
        """The index of the class whose F1 is reported: the second, in the preset's order if there is a preset."""
        preset = PRESETS.get(self.config.data.preset or "")
        if preset is None:
            return 1
        return self.labels.index(ClassValue(1, preset.labels), "data.preset")

    def _score_best_candidates(self, metadata_list: list[Any], outputs: list[Array]) -> dict[str, float]:
        """Score a benchmark such as ReCoRD, where each example proposes one answer to its group's question.

        The group's answer is the candidate with the highest probability of the positive class.
        """
        best_probabilities: dict[str, float] = {}
        best_metadata = {}
        for metadata, (top_classes, probabilities) in zip(metadata_list, outputs, strict=True):
            group = metadata["group"]
            probability = float(probabilities[top_classes == self._positive_class].sum())
            # Unlike `>`, this also holds for NaN, so that every group gets an answer.
            if not probability <= best_probabilities.get(group, -1.0):
                best_probabilities[group] = probability
                best_metadata[group] = metadata
        answers = [metadata["candidate"] for metadata in best_metadata.values()]
        references = [metadata["references"] for metadata in best_metadata.values()]
        return compute_answer_metrics(answers, references)
