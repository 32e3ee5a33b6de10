"""`task=image_classification`: one class for each image.

raypipe resizes, crops and normalizes images itself. The model's image processor only supplies the settings for that.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from raypipe.config import Config
from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape
from raypipe.data.cells import is_missing
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.files import DataKind
from raypipe.data.images import ImageTransform, fingerprint_image_files, read_image_bytes
from raypipe.data.roles import Row, RowFormat
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.partition.ghost import Ghost
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores
from raypipe.tasks.common.class_labels import LABEL_ROLE, choose_labels, compute_class_loss, configure_head
from raypipe.tasks.common.token_task import find_labelled_positions
from raypipe.tasks.hub_task import EncodeOptions, HubTask, TaskInputs

IMAGE_ROLE = "image|img|picture|path|file|file_name|filename|image_path"
_DEFAULT_IMAGE_SIZE = 224
_DEFAULT_PATCH_SIZE = 16
_MIN_UNCROPPED_SIZE = 384
"""From this size on, the processors of ConvNeXt and similar models keep the whole image and ignore `crop_pct`."""


class ImageClassificationTask(HubTask):
    """Trains a head with one output for each class. An example holds its image still encoded, as in a file."""

    model_classes = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    row_formats: ClassVar[Sequence[RowFormat]] = (RowFormat.parse(IMAGE_ROLE, LABEL_ROLE, by_elimination=True),)
    columns = {"image": np.uint8, "labels": np.int32}  # noqa: RUF012
    data_kinds: ClassVar[Sequence[DataKind]] = (DataKind.IMAGES, DataKind.ROWS)
    task_settings = (
        "num_labels",
        "data.labels",
        "data.image_size",
        "data.augment",
        "data.image_folder",
        "label_smoothing",
    )
    large_inputs = ("pixel_values",)
    classifies = True

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        self.labels = choose_labels(self, inputs)
        self.transform = infer_image_transform(inputs.processor, self.model)
        self.model = configure_head(self.model, self.labels.names, "single_label_classification")
        self.fixed_length: int = max(2, self._count_patches())

        self.model_kwargs: dict[str, Any] = {}
        if self._model_accepts("interpolate_pos_encoding") and self.transform.size != _native_image_size(self.model):
            # Resizing the position embeddings is preferred, since the exported model then needs no flag.
            resized_model = self.model.for_image_size(self.transform.size)
            if resized_model is None:
                self.model_kwargs["interpolate_pos_encoding"] = True
            else:
                self.model = resized_model

    @staticmethod
    def load_processor(model: HubSource, config: Config) -> Any:
        """Load the model's image processor, changed to give images of `data.image_size` if that is set."""
        processor = _load_image_processor(model)
        if config.data.image_size is None:
            return processor
        return _resize_image_processor(processor, config.data.image_size)

    def default_max_length(self, max_positions: int | None, is_running_text: bool) -> int | None:
        """Return None, since images are never truncated."""
        return None

    def cache_key(self) -> Any:
        """Return the classes, and the length that is recorded for each example."""
        return [self.labels.names, self.labels.are_user_given, self.fixed_length]

    def fingerprint_linked_files(self, source: DataSource) -> Any:
        """Fingerprint the image files that a table names. Those in a folder of images are in its own fingerprint."""
        if source.kind is DataKind.IMAGES:
            return None
        return fingerprint_image_files((values["image"], values["folder"]) for _, values in self.read_rows(source, []))

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the bytes of the row's image and the index of its class, unless either is missing."""
        where, values = row
        if is_missing(values["image"]) or is_missing(values["label"]):
            return
        image = np.frombuffer(read_image_bytes(values["image"], values["folder"], where), np.uint8)
        label = self.labels.index(values["label"], where)
        yield Example(
            columns={"image": image, "labels": np.array([label])},
            length=self.fixed_length,
            target_count=1,
            token_count=self.fixed_length,
            label_count=1 if label >= 0 else 0,
            metadata=None if options.is_training else {},
        )

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return the size of the image's file, and its class."""
        columns = examples.read_example(index, self.columns)
        name = self.model.config.id2label[columns["labels"][0]]
        return [TextSpan(f"An image of {len(columns['image']):,} bytes\n"), TextSpan(name, is_learnt=True)]

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Decode and stack the images at `indices`. A stage that does not read them gets a ghost."""
        pixel_values: Tensor
        if "pixel_values" in options.unused_inputs:
            pixel_values = Ghost(self._batch_shape(len(indices)), torch.float32, torch.device("cpu"))
        else:
            stacked = np.stack([self._decode_image(examples, index, options) for index in indices])
            pixel_values = torch.from_numpy(np.ascontiguousarray(stacked))
        labels = {}
        if options.labelled:
            labels = find_labelled_positions(_read_labels(examples, indices))
        return MicroBatch({"pixel_values": pixel_values} | self.model_kwargs, labels)

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return random pixels, with labels that alternate between 0 and 1."""
        pixels = np.random.default_rng(0).standard_normal(self._batch_shape(shape.rows), np.float32)
        labels = find_labelled_positions(np.arange(shape.rows) % 2)
        return MicroBatch({"pixel_values": torch.from_numpy(pixels)} | self.model_kwargs, labels)

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        """Return the label of each row, if the model can compute a loss."""
        return batch.labels["targets"] if self._model_accepts("labels") else None

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return the summed cross-entropy and, in evaluation, each row's likeliest classes."""
        return compute_class_loss(prediction, labels, loss_weight, self.label_smoothing)

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return the top-1 and top-5 accuracy over the examples whose label is not -100."""
        indices = np.flatnonzero(examples.label_counts).tolist()
        labels = _read_labels(examples, indices)
        outputs = np.stack([eval_output.outputs[index] for index in indices])
        is_correct = outputs[:, 0] == labels[:, None]
        metrics = {"acc": 100 * float(is_correct[:, 0].mean()), "top5": 100 * float(is_correct.any(1).mean())}

        names = self.labels.names
        metadata_list = examples.read_metadata()
        lines = []
        for index, label, (top_classes, probabilities) in zip(indices, labels, outputs, strict=True):
            top_names = [names[int(top_class)] for top_class in top_classes]
            line = dict(metadata_list[index] or {})
            line["label"] = names[label]
            line["prediction"] = top_names[0]
            line["probability"] = float(probabilities[0])
            line["top5"] = top_names
            lines.append(line)
        return Scores(metrics, {".jsonl": lines})

    def _model_accepts(self, argument: str) -> bool:
        return argument in inspect.signature(self.model.model_class.forward).parameters

    def _count_patches(self) -> int:
        """Return how many patches an image has. They are counted as its tokens."""
        patch_size = getattr(self.model.config, "patch_size", None)
        if not isinstance(patch_size, int):
            patch_size = _DEFAULT_PATCH_SIZE
        return (self.transform.size // patch_size) ** 2

    def _batch_shape(self, num_rows: int) -> tuple[int, ...]:
        num_channels = len(self.transform.mean)
        return num_rows, num_channels, self.transform.size, self.transform.size

    def _decode_image(self, examples: ExampleTable, index: int, options: CollateOptions) -> Array:
        """Return one image's pixel values, randomly augmented in training if `data.augment` is on."""
        rng = None
        if options.epoch and self.config.data.augment:
            rng = self.example_rng(index, options)
        return self.transform.compute_pixels(examples.read_example(index, ["image"])["image"].tobytes(), rng)


def _read_labels(examples: ExampleTable, indices: Iterable[int]) -> Array:
    return np.array([examples.read_example(index, ["labels"])["labels"][0] for index in indices], np.int64)


def _native_image_size(model: HubSource) -> int:
    """Return the side length of the images that the model was built for."""
    vision_config = getattr(model.config, "vision_config", model.config)
    size = getattr(vision_config, "image_size", None) or _DEFAULT_IMAGE_SIZE
    return int(np.min(size))


def _load_image_processor(model: HubSource) -> Any:
    """Return the model's image processor, or ViT's if it has none."""
    try:
        return transformers.AutoImageProcessor.from_pretrained(model.name, trust_remote_code=False)
    except ImportError as error:
        raise ConfigError(
            f"The image processor of model={model.name} needs a package: {str(error).strip():.200}"
        ) from None
    except (OSError, ValueError):
        halves = [0.5] * getattr(model.config, "num_channels", 3)
        return transformers.ViTImageProcessor(size=_native_image_size(model), image_mean=halves, image_std=halves)


def _resize_image_processor(processor: Any, new_size: int) -> Any:
    """Return a processor that gives images of `new_size`, and crops the same share of them as before."""
    old_size, _ = _read_sizes(processor)
    if new_size == old_size:
        return processor
    settings = processor.to_dict()
    for key in ("size", "crop_size"):
        if key in settings:
            settings[key] = {name: side * new_size // old_size for name, side in dict(settings[key]).items()}
    return type(processor).from_dict(settings)


def _read_sizes(processor: Any) -> tuple[int, float]:
    """Return the side length of the processor's output, and that of an image's shorter side before the crop."""
    settings = processor.to_dict()
    shorter_side = min(dict(settings["size"]).values())
    crop_fraction = settings.get("crop_pct") or 1
    if settings.get("do_center_crop") and settings.get("crop_size"):
        crop_size = min(dict(settings["crop_size"]).values())
        return crop_size, shorter_side / crop_fraction
    if shorter_side >= _MIN_UNCROPPED_SIZE:
        crop_fraction = 1
    return shorter_side, shorter_side / crop_fraction


def infer_image_transform(processor: Any, model: HubSource) -> ImageTransform:
    """Return the transform that treats an image as `processor` does.

    Processors state their normalization in many ways, so it is measured from what they make of single-colour images.
    """
    size, size_before_crop = _read_sizes(processor)
    is_grayscale = getattr(model.config, "num_channels", 3) == 1
    mode = "L" if is_grayscale else "RGB"

    def measure_center_pixel(color: str) -> Any:
        pixels = processor(Image.new(mode, (size, size), color))["pixel_values"][0]
        return np.asarray(pixels, float)[: Image.getmodebands(mode), size // 2, size // 2]

    black = measure_center_pixel("black")
    white = measure_center_pixel("white")
    red = measure_center_pixel("red")
    mean = black / (black - white)
    std = 1 / (white - black)
    is_bgr = not is_grayscale and bool(red[2] != black[2])
    if is_bgr:
        mean = mean[::-1]
        std = std[::-1]
    resize_ratio = max(1.0, size_before_crop / size)
    resample = int(processor.to_dict().get("resample", Image.Resampling.BILINEAR))
    return ImageTransform(size, resize_ratio, resample, tuple(mean), tuple(std), is_bgr)
