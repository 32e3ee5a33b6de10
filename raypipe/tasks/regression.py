"""One number for each text, or pair of texts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from raypipe.config import Config
from raypipe.data.roles import Row
from raypipe.data.rows import Array, ExampleTable
from raypipe.errors import ConfigError
from raypipe.metrics.classes import number_scores
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import EvalOutput, MicroBatch, Scores
from raypipe.tasks.classes import with_head
from raypipe.tasks.hub_task import TaskInputs
from raypipe.tasks.sequence_task import SequenceTask, sequence_forms
from raypipe.tasks.token_task import INPUTS


class Regression(SequenceTask):
    row_formats = sequence_forms("label|labels|score|target|rating|value|similarity_score")
    columns = dict.fromkeys(INPUTS, np.int32) | {"labels": np.float32}

    def __init__(self, config: Config, materials: TaskInputs) -> None:
        super().__init__(config, materials)
        if not materials.will_train and self.model.is_as_saved and self.model.config.num_labels != 1:
            raise ConfigError(
                f"model={config.model} has {self.model.config.num_labels} classes, and gives no number. "
                "Use task=classification, or train it on this data first."
            )
        self.adopt(with_head(self.model, ["LABEL_0"], "regression"))

    def label(self, row: Row) -> Array:
        return np.array([row.values["label"]], np.float32)

    def label_tensors(self, table: dict[str, Array]) -> dict[Any, Tensor]:
        return {"targets": torch.from_numpy(table["labels"][:, 0])}

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        return batch.labels["targets"]

    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: LossWeight) -> LossOutput:
        guesses = prediction[:, 0].float()
        total = (guesses - labels["targets"]).square().sum()
        return LossOutput(total, None, outputs=guesses) if scale is None else LossOutput(total.detach(), total * scale)

    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores:
        truths = [float(rows.row(index, ["labels"])["labels"][0]) for index in range(len(rows))]
        guesses = [float(outcome.outputs[index]) for index in range(len(rows))]
        lines = [
            (note or {}) | {"label": float(f"{truth:.7g}"), "prediction": guess}
            for note, truth, guess in zip(rows.notes(), truths, guesses, strict=True)
        ]
        return Scores(number_scores(guesses, truths), {".jsonl": lines})
