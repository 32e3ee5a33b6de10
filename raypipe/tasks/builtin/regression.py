"""`task=regression`: one number for each text or pair of texts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from raypipe.config import Config
from raypipe.data.examples import Array, ExampleTable
from raypipe.data.roles import Row
from raypipe.metrics.labels import compute_regression_metrics
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import EvalOutput, Scores
from raypipe.tasks.common.sequence_task import SequenceTask, sequence_row_formats
from raypipe.tasks.common.token_task import TOKEN_INPUTS
from raypipe.tasks.hub_task import TaskInputs


class RegressionTask(SequenceTask):
    """Trains a head with a single output, by squared error."""

    row_formats = sequence_row_formats("label|labels|score|target|rating|value|similarity_score")
    columns = dict.fromkeys(TOKEN_INPUTS, np.int32) | {"labels": np.float32}

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        self.set_scoring_head(inputs, "regression")

    def encode_label(self, row: Row) -> Array:
        """Return the row's number, which the reader has parsed already."""
        return np.array([row.values["label"]], np.float32)

    def label_tensors(self, arrays: dict[str, Array]) -> dict[Any, Tensor]:
        """Return the `targets`, one for each row."""
        return {"targets": torch.from_numpy(arrays["labels"][:, 0])}

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return the summed squared error and, in evaluation, the predicted numbers."""
        predicted = prediction[:, 0].float()
        total = (predicted - labels["targets"]).square().sum()
        if loss_weight is None:
            return LossOutput(total=total, objective=None, outputs=predicted)
        return LossOutput(total=total.detach(), objective=total * loss_weight)

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return Pearson's and Spearman's correlations and the mean squared error."""
        labels = []
        predictions = []
        lines = []
        for index, metadata in enumerate(examples.read_metadata()):
            label = float(examples.read_example(index, ["labels"])["labels"][0])
            prediction = float(eval_output.outputs[index])
            labels.append(label)
            predictions.append(prediction)
            # The label was stored as float32, so only 7 of its digits are the user's.
            lines.append((metadata or {}) | {"label": float(f"{label:.7g}"), "prediction": prediction})
        return Scores(compute_regression_metrics(predictions, labels), {".jsonl": lines})
