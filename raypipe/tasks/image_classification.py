"""One class for each picture."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

from raypipe.config import Config
from raypipe.data.batching import BatchShape
from raypipe.data.cells import is_missing
from raypipe.data.files import DataKind
from raypipe.data.images import image_bytes, image_path
from raypipe.data.roles import Row, RowFormat
from raypipe.data.rows import Array, Example, ExampleTable
from raypipe.data.sources import DataSource
from raypipe.io.digests import file_sha256, fingerprint
from raypipe.models.hub import HubSource
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.partition.ghost import Ghost
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores
from raypipe.tasks.classes import LABEL_ROLE, class_loss, decide_labels, with_head
from raypipe.tasks.hub_task import EncodeOptions, HubTask, TaskInputs
from raypipe.tasks.image_settings import framing_of, image_processor, native_size
from raypipe.tasks.token_task import positions_and_targets

_PIXELS = "pixel_values"
_PATCH = 16


class ImageClassification(HubTask):
    model_classes = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    row_formats = (
        RowFormat.of("image|img|picture|path|file|file_name|filename|image_path", LABEL_ROLE, by_elimination=True),
    )
    columns = {"image": np.uint8, "labels": np.int32}  # noqa: RUF012
    data_kinds = (DataKind.IMAGES, DataKind.ROWS)
    task_settings = ("num_labels", "data.labels", "data.image_size", "data.augment", "label_smoothing")
    large_inputs = (_PIXELS,)
    classifies = True

    def __init__(self, config: Config, materials: TaskInputs) -> None:
        super().__init__(config, materials)
        self.labels = decide_labels(self, materials)
        self.framing = framing_of(materials.processor, self.model)
        self.model = with_head(self.model, self.labels.names, "single_label_classification")
        patch = getattr(self.model.config, "patch_size", None)
        self.fixed_length: int = max(2, (self.framing.size // (patch if isinstance(patch, int) else _PATCH)) ** 2)
        self.arguments: dict[str, Any] = {}
        can_stretch = "interpolate_pos_encoding" in inspect.signature(self.model.model_class.forward).parameters
        if can_stretch and self.framing.size != native_size(self.model):
            # A model with positions of the new size needs no flag once it is exported.
            resized = self.model.for_image_size(self.framing.size)
            self.model, self.arguments = resized or self.model, {} if resized else {"interpolate_pos_encoding": True}

    @staticmethod
    def processor(model: HubSource, config: Config) -> Any:
        return image_processor(model, config.data.image_size)

    def default_length(self, positions: int | None, is_running_text: bool) -> int | None:
        return None

    def cache_key(self) -> Any:
        return [self.labels.names, self.labels.are_given, self.fixed_length]

    def referenced(self, source: DataSource) -> Any:
        if source.kind is DataKind.IMAGES:
            return None
        paths = (image_path(values["image"], values["folder"]) for _, values in self.rows(source, []))
        return fingerprint([path.is_file() and file_sha256(path) for path in paths if path])

    def examples(self, row: Row, reading: EncodeOptions) -> Iterator[Example]:
        image, label, folder = (row.values[role] for role in ("image", "label", "folder"))
        if not is_missing(image) and not is_missing(label):
            content = np.frombuffer(image_bytes(image, folder, row.where), np.uint8)
            index = self.labels.index(label, row.where)
            note = None if reading.is_training else dict[str, str]()
            yield Example(
                {"image": content, "labels": np.array([index])},
                self.fixed_length,
                1,
                self.fixed_length,
                index >= 0,
                note=note,
            )

    def collate(self, rows: ExampleTable, indices: Array, request: CollateOptions) -> MicroBatch:
        def pixels(index: int) -> Array:
            random = self.random(index, request) if request.epoch and self.config.data.augment else None
            return self.framing.pixels(rows.row(index, ["image"])["image"].tobytes(), random)

        if _PIXELS in request.unused_inputs:
            values: Tensor = Ghost(self._shape(len(indices)), torch.float32, torch.device("cpu"))
        else:
            values = torch.from_numpy(np.ascontiguousarray(np.stack([pixels(index) for index in indices])))
        labels = positions_and_targets(self._truths(rows, indices)) if request.labelled else {}
        return MicroBatch({_PIXELS: values} | self.arguments, labels)

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        values = np.random.default_rng(0).standard_normal(self._shape(shape.rows), np.float32)
        labels = positions_and_targets(np.arange(shape.rows) % 2)
        return MicroBatch({_PIXELS: torch.from_numpy(values)} | self.arguments, labels)

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        accepts = "labels" in inspect.signature(self.model.model_class.forward).parameters
        return batch.labels["targets"] if accepts else None

    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: LossWeight) -> LossOutput:
        return class_loss(prediction, labels, scale, self.label_smoothing)

    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores:
        scored, notes, names = np.flatnonzero(rows.label_counts).tolist(), rows.notes(), self.labels.names
        truths, outputs = self._truths(rows, scored), np.stack([outcome.outputs[index] for index in scored])
        right = outputs[:, 0] == truths[:, None]
        lines = [
            (notes[index] or {})
            | {"label": names[truth], "prediction": names[int(classes[0])], "probability": float(shares[0])}
            | {"top5": [names[int(each)] for each in classes]}
            for index, truth, (classes, shares) in zip(scored, truths, outputs, strict=True)
        ]
        return Scores(
            {"acc": 100 * float(right[:, 0].mean()), "top5": 100 * float(right.any(1).mean())}, {".jsonl": lines}
        )

    def _shape(self, rows: int) -> tuple[int, ...]:
        return rows, len(self.framing.mean), self.framing.size, self.framing.size

    def _truths(self, rows: ExampleTable, indices: Iterable[int]) -> Array:
        return np.array([rows.row(index, ["labels"])["labels"][0] for index in indices], np.int64)
