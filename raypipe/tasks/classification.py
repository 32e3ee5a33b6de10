"""One class for each text, or pair of texts."""

from typing import Any

import numpy as np
from torch import Tensor

from raypipe.config import Config
from raypipe.data.features import ClassValue
from raypipe.data.presets import PRESETS
from raypipe.data.roles import Row
from raypipe.data.rows import Array, ExampleTable
from raypipe.metrics.answers import answer_scores
from raypipe.metrics.classes import class_scores, whole_groups
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import EvalOutput, MicroBatch, Scores
from raypipe.tasks.classes import LABEL_ROLE, class_loss, decide_labels, with_head
from raypipe.tasks.hub_task import TaskInputs
from raypipe.tasks.sequence_task import SequenceTask, sequence_forms
from raypipe.tasks.token_task import INPUTS


class Classification(SequenceTask):
    row_formats = sequence_forms(LABEL_ROLE)
    columns = dict.fromkeys((*INPUTS, "labels"), np.int32)
    task_settings = ("num_labels", "data.labels", "label_smoothing")
    classifies = True

    def __init__(self, config: Config, materials: TaskInputs) -> None:
        super().__init__(config, materials)
        self.labels = decide_labels(self, materials)
        self.adopt(with_head(self.model, self.labels.names, "single_label_classification"))

    def cache_key(self) -> Any:
        return [super().cache_key(), self.labels.names, self.labels.are_given]

    def label(self, row: Row) -> Array:
        return np.array([self.labels.index(row.values["label"], row.where)])

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        return batch.labels["targets"]

    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: LossWeight) -> LossOutput:
        return class_loss(prediction, labels, scale, self.label_smoothing)

    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores:
        scored, all_notes, names = np.flatnonzero(rows.label_counts).tolist(), rows.notes(), self.labels.names
        notes, outputs = [all_notes[index] or {} for index in scored], [outcome.outputs[index] for index in scored]
        truths = [int(rows.row(index, ["labels"])["labels"][0]) for index in scored]
        guesses = [int(each[0, 0]) for each in outputs]
        metrics = class_scores(guesses, truths, len(names), self._positive)
        if "candidate" in notes[0]:
            metrics |= self._best_candidates(notes, outputs)
        elif "group" in notes[0]:
            metrics["em"] = whole_groups(guesses, truths, [note["group"] for note in notes])
        lines = [
            {role: note[role] for role in ("where", "text", "text_pair") if role in note}
            | {"label": names[truth], "prediction": names[guess], "probability": float(output[1, 0])}
            for note, truth, guess, output in zip(notes, truths, guesses, outputs, strict=True)
        ]
        return Scores(metrics, {".jsonl": lines})

    @property
    def _positive(self) -> int:
        """The second class, in the preset's order if there is one."""
        preset = PRESETS.get(self.config.data.preset or "")
        return self.labels.index(ClassValue(1, preset.labels), "data.preset") if preset else 1

    def _best_candidates(self, notes: list[Any], outputs: list[Array]) -> dict[str, float]:
        best: dict[str, tuple[float, Any]] = {}
        for note, (classes, probabilities) in zip(notes, outputs, strict=True):
            likelihood = float(probabilities[classes == self._positive].sum())
            if not likelihood <= best.get(note["group"], (-1.0, None))[0]:
                best[note["group"]] = likelihood, note
        chosen = [note for _, note in best.values()]
        return answer_scores([note["candidate"] for note in chosen], [note["references"] for note in chosen])
