"""What the classifying tasks share: choosing the classes, giving the model a head for them, and the loss."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from raypipe.config import Config
from raypipe.data.datasets import get_class_lists
from raypipe.data.examples import EXAMPLES_FORMAT
from raypipe.data.files import DataKind
from raypipe.data.labels import (
    ClassLabels,
    LabelSummary,
    ListLabels,
    default_label_names,
    list_single_label,
    suggest_multi_label,
)
from raypipe.data.presets import PRESETS
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.io.atomic import write_json
from raypipe.io.cache import is_intact, record_checksums
from raypipe.io.digests import fingerprint
from raypipe.io.storage import cache_folder
from raypipe.models.hub import HubSource
from raypipe.ops.cross_entropy import LossOutput, LossWeight, cross_entropy
from raypipe.tasks.hub_task import HubTask, TaskInputs

LABEL_ROLE = "label|labels|class|category|sentiment|target|gold_label|fine_label|quality|is_duplicate"
"""The role `label`, followed by the other column names that may hold it."""
_TOP_K = 5
_TASKS_WITH_RARE_LABELS = ("multi_label", "token_classification")
"""Their training data often lacks some of the numbered labels, which then still get an output."""
_MAX_NUMBERS_PER_SEEN_LABEL = 4


def compute_class_loss(
    logits: Tensor, labels: dict[Any, Tensor], loss_weight: LossWeight, smoothing: float
) -> LossOutput:
    """Return the summed cross-entropy over the classes.

    In evaluation, `outputs` has the shape (rows, 2, k): each row's k likeliest classes, then their probabilities.
    """
    loss = cross_entropy(logits, labels["positions"], labels["targets"], loss_weight, smoothing, count_correct=True)
    if loss_weight is not None:
        return loss
    top_classes = logits.argsort(dim=1, descending=True, stable=True)[:, :_TOP_K]
    outputs = logits.new_empty(len(top_classes), 2, top_classes.shape[1]).float()
    outputs[:, 0] = top_classes
    outputs[:, 1] = logits.float().softmax(1).gather(1, top_classes)
    return loss._replace(outputs=outputs)


def configure_head(model: HubSource, class_names: Iterable[str], problem_type: str | None) -> HubSource:
    """Return a copy of `model` whose head has one output for each class name."""
    model = model.with_labels(class_names).with_model_config(problem_type=problem_type)
    return replace(model, has_task_head=True)


def choose_labels(
    task: HubTask, inputs: TaskInputs, list_labels: ListLabels = list_single_label, allows_unknown: bool = False
) -> ClassLabels:
    """Return the classes, in the order of the model's outputs.

    They are `data.labels` if that is set. Otherwise they are the model's classes if the data's are among them, in
    whatever order, and else the data's. With `allows_unknown`, a model that is only evaluated keeps its classes if the
    data has any of them.
    """
    config = task.config
    model_labels = ClassLabels(_saved_class_names(inputs.model))
    if config.data.labels:
        labels = ClassLabels(tuple(config.data.labels), are_user_given=True)
    else:
        summary = _summarize_labels(task, inputs, list_labels)
        shares_a_class = any(model_labels.covers([name]) for name in summary.listed_classes or summary.first_seen_at)
        if allows_unknown and shares_a_class and not inputs.will_train:
            labels = model_labels
        else:
            labels = ClassLabels(tuple(_infer_class_names(task, inputs, summary, model_labels)))
    _check_class_count(labels, model_labels, config, inputs)
    return labels


def _saved_class_names(model: HubSource) -> tuple[str, ...]:
    """Return the classes of the head that the model was saved with, or none if it has no classification head."""
    id2label = model.config.id2label
    if not model.pretrained_has_head or len(id2label) <= 1:
        return ()
    return tuple(str(id2label[index]) for index in sorted(id2label))


def _infer_class_names(
    task: HubTask, inputs: TaskInputs, summary: LabelSummary, model_labels: ClassLabels
) -> Sequence[str]:
    """Decide between the model's class names, numbered classes, and the data's class names."""
    config = task.config
    numbers = summary.class_indices

    head_fits = bool(model_labels.names) and config.num_labels in (None, len(model_labels.names))
    # Images that are numbered 0 to 9 do not show the first ten classes of ImageNet.
    trains_on_numbered_images = DataKind.IMAGES in task.data_kinds and inputs.will_train and bool(numbers)
    numbers_refer_to_head = numbers is not None and not trains_on_numbered_images
    if head_fits and (model_labels.covers(summary.listed_classes or summary.first_seen_at) or numbers_refer_to_head):
        return model_labels.names

    if numbers is not None:
        if config.num_labels:
            return default_label_names(config.num_labels)
        counts_from_zero = max(numbers, default=-1) < len(numbers)
        if config.task in _TASKS_WITH_RARE_LABELS and 0 in numbers:
            counts_from_zero = max(numbers) < _MAX_NUMBERS_PER_SEEN_LABEL * len(numbers)
        if summary.is_tokenized or counts_from_zero:
            min_classes = 2 if inputs.model.pretrained_has_head else inputs.model.config.num_labels
            return default_label_names(max(min_classes, max(numbers, default=0) + 1))

    names = summary.infer_class_names()
    if model_labels.names and not inputs.will_train:
        _check_order_is_known(names, summary, model_labels, config)
    return names


def _check_order_is_known(names: list[str], summary: LabelSummary, model_labels: ClassLabels, config: Config) -> None:
    """Refuse to evaluate a trained head if it would be a guess which output stands for which of the data's classes."""
    if config.data.preset == "imagenet":
        return
    if summary.listed_classes:
        head_is_unnamed = model_labels.names == default_label_names(len(model_labels.names))
        if head_is_unnamed or model_labels.lines_up_with(summary.listed_classes):
            return
    unknown_names = [name for name in names if not model_labels.covers([name])]
    name = (unknown_names or summary.listed_classes or list(summary.first_seen_at))[0]
    hint = suggest_multi_label(name)
    raise ConfigError(
        f"{summary.first_seen_at.get(name, 'data.eval')}: the label {name!r} is not one of the model's classes "
        f"({', '.join(model_labels.names):.200}). Set data.labels to the data's name for each of those, in order."
        f"{hint}"
    )


def _check_class_count(labels: ClassLabels, model_labels: ClassLabels, config: Config, inputs: TaskInputs) -> None:
    num_classes = len(labels.names)
    if num_classes < 2:
        fix = "Check the data"
        if inputs.source is not None and inputs.source.kind is DataKind.IMAGES:
            fix = "Put the images in a folder for each class"
        raise ConfigError(f"Every row has the label {labels.names[0]!r}. {fix}, or list all in data.labels.")
    if config.num_labels not in (None, num_classes):
        raise ConfigError(f"num_labels={config.num_labels}, but there are {num_classes} classes. Leave num_labels out.")
    if not inputs.will_train and model_labels.names and num_classes != len(model_labels.names):
        raise ConfigError(
            f"model={config.model} has {len(model_labels.names)} classes and the data has {num_classes}. "
            "Train it on this data first."
        )


def _summarize_labels(task: HubTask, inputs: TaskInputs, list_labels: ListLabels) -> LabelSummary:
    """Return the classes that the preset lists, or else the labels in all sources."""
    preset = PRESETS.get(task.config.data.preset or "")
    if preset and preset.labels:
        return LabelSummary(first_seen_at={}, listed_classes=list(preset.labels))
    if inputs.source is None:
        return LabelSummary(first_seen_at={}, listed_classes=[])
    sources = (inputs.source, *inputs.other_sources)
    return LabelSummary.merge([_read_labels(task, source, list_labels) for source in sources])


def _read_labels(task: HubTask, source: DataSource, list_labels: ListLabels) -> LabelSummary:
    """Return the labels in one source. They are cached."""
    content = [source.name, source.content_fingerprint, get_class_lists(source)]
    cache_key = fingerprint(EXAMPLES_FORMAT, content, task.row_settings())
    path = cache_folder("labels") / f"{cache_key}.json"
    if not is_intact(path):
        write_json(path, LabelSummary.from_rows(task.read_rows(source, []), list_labels))
        record_checksums(path)
    first_seen_at, listed_classes, is_tokenized = json.loads(path.read_bytes())
    return LabelSummary(first_seen_at, listed_classes, is_tokenized)
