"""What the classifying tasks share: deciding the classes, giving the model a head for them, and their loss."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from raypipe.config import Config
from raypipe.data.files import DataKind
from raypipe.data.labels import Labels, LabelSummary, default_label_names
from raypipe.data.presets import PRESETS
from raypipe.data.roles import Row
from raypipe.data.rows import EXAMPLES_FORMAT
from raypipe.errors import ConfigError
from raypipe.io.atomic import write_json
from raypipe.io.digests import fingerprint
from raypipe.io.storage import cache_folder
from raypipe.models.hub import HubSource
from raypipe.ops.cross_entropy import LossOutput, LossWeight, cross_entropy
from raypipe.tasks.hub_task import HubTask, TaskInputs

LABEL_ROLE = "label|labels|class|category|sentiment|target|gold_label|fine_label|quality|is_duplicate"
_LISTED = 5


def decide_labels(task: HubTask, materials: TaskInputs) -> Labels:
    """The model's own classes if the data's are among them, whatever their order. Otherwise the data's."""
    config, own = task.config, Labels(_own_names(materials.model))
    preset = PRESETS.get(config.data.preset or "")
    if config.data.labels:
        return _checked(Labels(tuple(config.data.labels), are_given=True), config, materials, own)
    census = LabelSummary({}, list(preset.labels)) if preset and preset.labels else _census(task, materials)
    seen, numbers = census.order or list(census.places), census.numbers
    fits = bool(own.names) and config.num_labels in (None, len(own.names))
    # Pictures numbered 0 to 9 are not of ImageNet's first ten classes.
    counts_own = numbers is not None and not (DataKind.IMAGES in task.data_kinds and materials.will_train and numbers)
    if fits and (own.covers(seen) or counts_own):
        names: Iterable[str] = own.names
    elif numbers is not None and (config.num_labels or census.is_tokenized or max(numbers, default=-1) < len(numbers)):
        least = 2 if materials.model.is_as_saved else materials.model.config.num_labels
        names = default_label_names(config.num_labels or max(least, max(numbers, default=0) + 1))
    else:
        names = census.names()
        has_order = config.data.preset == "imagenet" or (
            census.order and (own.names == default_label_names(len(own.names)) or own.lines_up_with(census.order))
        )
        if own.names and not materials.will_train and not has_order:
            unknown = next((name for name in names if not own.covers([name])), seen[0])
            raise ConfigError(
                f"{census.places.get(unknown, 'data.eval')}: the label {unknown!r} is not one of the model's classes "
                f"({', '.join(own.names):.200}). Set data.labels to the data's name for each of those, in order."
            )
    return _checked(Labels(tuple(names)), config, materials, own)


def with_head(model: HubSource, names: Iterable[str], problem: str) -> HubSource:
    return replace(model.with_labels(names).with_settings(problem_type=problem), has_task_head=True)


def class_loss(logits: Tensor, labels: dict[Any, Tensor], scale: LossWeight, smoothing: float) -> LossOutput:
    """When evaluating, the outputs are each row's likeliest classes, and below them their probabilities."""
    loss = cross_entropy(logits, labels["positions"], labels["targets"], scale, smoothing, count_hits=True)
    if scale is not None:
        return loss
    order = logits.argsort(dim=1, descending=True, stable=True)[:, :_LISTED]
    both = logits.new_empty(len(order), 2, order.shape[1]).float()
    both[:, 0], both[:, 1] = order, logits.float().softmax(1).gather(1, order)
    return loss._replace(outputs=both)


def _own_names(model: HubSource) -> tuple[str, ...]:
    names = model.config.id2label
    return tuple(str(names[index]) for index in sorted(names)) if model.is_as_saved and len(names) > 1 else ()


def _checked(labels: Labels, config: Config, materials: TaskInputs, own: Labels) -> Labels:
    count = len(labels.names)
    if count < 2:
        has_folders = materials.source is not None and materials.source.kind is DataKind.IMAGES
        fix = "Put the pictures in a folder for each class" if has_folders else "Check the data"
        raise ConfigError(f"Every row has the label {labels.names[0]!r}. {fix}, or list all in data.labels.")
    if config.num_labels not in (None, count):
        raise ConfigError(f"num_labels={config.num_labels}, but there are {count} classes. Leave num_labels out.")
    if not materials.will_train and own.names and count != len(own.names):
        raise ConfigError(
            f"model={config.model} has {len(own.names)} classes and the data has {count}. Train it on this data first."
        )
    return labels


def _census(task: HubTask, materials: TaskInputs) -> LabelSummary:
    if (source := materials.source) is None:
        return LabelSummary({}, [])
    data = task.config.data
    key = fingerprint(EXAMPLES_FORMAT, source.name, source.content, task.config.task, data.columns, data.header)
    if not (path := cache_folder("labels") / f"{key}.json").exists():
        rows: Iterable[Row] = task.rows(source, [])
        write_json(path, LabelSummary.of(rows))
    return LabelSummary(*json.loads(path.read_bytes()))
