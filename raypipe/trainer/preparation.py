"""From a config to a job: the model's graph from its dry run, and the data as cached rows."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from raypipe.config import Config, OptimizerConfig, flatten
from raypipe.config.loading import KEYS
from raypipe.console.display import Display
from raypipe.data.files import DataKind
from raypipe.data.rows import EXAMPLES_FORMAT, Example, ExampleTable, write_examples
from raypipe.data.sources import DataSource
from raypipe.engine.job import PROBE_SHAPE, Job
from raypipe.errors import ConfigError, RaypipeError, unknown_name_error
from raypipe.io.cache import cached_json, local_copy
from raypipe.io.digests import fingerprint
from raypipe.io.storage import cache_folder
from raypipe.messages import first_few, first_line
from raypipe.models import trainable, transformers_internals
from raypipe.models.hub import find_model
from raypipe.models.loading import load_skeleton
from raypipe.models.source import ModelSource
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.partition.graph import ModelGraph
from raypipe.partition.tracing import trace_model
from raypipe.partition.units import UnitDispatcher
from raypipe.planner.layout import check_layout
from raypipe.preflight.capabilities import why_not_packable
from raypipe.tasks.base import PipelineTask
from raypipe.tasks.hub_task import EncodeOptions, HubTask, TaskInputs
from raypipe.tasks.language_model import LanguageModel
from raypipe.tasks.registry import TASKS
from raypipe.tasks.splits import SplitPreparer, is_running_text, open_source
from raypipe.tasks.user_task_wrapper import UserTaskWrapper
from raypipe.trainer.python_objects import NO_OBJECTS, HubObjects
from raypipe.trainer.stored_run import SCORING
from raypipe.transports import TRANSPORTS
from raypipe.version import VERSION

_ASSUMED_LENGTH = 512
_TRAIN = "data.train"


class Purpose(Enum):
    TRAIN = auto()
    INSPECT = auto()
    """To plan, or to describe the data. That needs no weights, and can do without data."""
    SCORE = auto()
    """To evaluate the model as it is."""
    REVISIT = auto()
    """To evaluate or export a run's checkpoints."""


@dataclass(frozen=True)
class PreparedRun:
    job: Job
    skeleton: Any
    processor: Any | None
    """The tokenizer or image processor. These two stay on the driver, for the exported model's folder."""
    contents: dict[str, str]
    """Fingerprints of what the settings only name, such as the data."""
    set_contents: dict[str, str] = field(default_factory=dict)
    """The same, of each evaluation set."""
    read: dict[str, Mapping[str, int]] = field(default_factory=dict)
    """By setting: the rows or lines in its source."""

    @property
    def set_identities(self) -> dict[str, str]:
        """Two evaluations of a step are the same if these are."""
        settings = flatten(self.job.config.model_dump(mode="json"))
        return {name: fingerprint(each, [settings[key] for key in SCORING]) for name, each in self.set_contents.items()}

    @property
    def labels(self) -> list[str] | None:
        """The classes, in the order of the model's outputs."""
        return list(self.skeleton.config.id2label.values()) if self.job.task.classifies else None


def prepare(
    config: Config, display: Display, purpose: Purpose = Purpose.TRAIN, handed: HubObjects = NO_OBJECTS
) -> PreparedRun:
    check_names(config, display)
    kind = UserTaskWrapper if handed.task else TASKS[config.task]
    _check_options(config, kind, display)
    display.status(f"Reading {config.model}")
    classes = transformers_internals.classes_of(handed.task.model_class) if handed.task else kind.model_classes
    others = {name: each.model_classes for name, each in TASKS.items()}
    model = find_model(local_copy(config.model), classes, config.task, others)
    model = replace(model, weightless=purpose is Purpose.INSPECT and not model.weights_at_hand)
    processor, sources = kind.processor(model, config), _sources(config, kind, handed, purpose)
    first = next(iter(sources.values()), None)
    materials = TaskInputs(model, processor, first, will_train=purpose is not Purpose.SCORE)
    task = UserTaskWrapper(config, materials, handed.task) if handed.task else kind(config, materials)
    skeleton, graph = examined(task.model, task, config)
    task.inspect_model(skeleton)
    model = task.model.pinned()
    config = task.config = _with_length(config, task, model.usable_positions(skeleton), first)
    if purpose is Purpose.INSPECT and processor is None and first and first.kind is DataKind.TEXT:
        config, sources = config.with_changes(data=config.data.model_copy(update={"train": None, "eval": None})), {}

    def split(key: str) -> SplitPreparer:
        length = (key != _TRAIN and config.data.eval_max_length) or config.data.max_length
        return SplitPreparer(key, sources[key], task, EncodeOptions(processor, length, key == _TRAIN), display)

    splits = list(map(split, sources))
    rows = {each.key: each.rows() for each in splits}
    evals = {name: rows[key] for name, key in _evaluation_keys(config).items() if key in rows}
    planned = rows.get(_TRAIN) or max(evals.values(), key=lambda each: each.longest, default=None)
    job = Job(config, model, graph, task, planned or _assumed_rows(config, task, display, purpose), evals)
    if config.data.pack:
        _check_packing(job, task, rows)
    contents = {"data": fingerprint([each.content for each in splits])}
    contents |= {} if model.weightless else {"model": model.content()}
    contents |= {"task": fingerprint(source_code(type(handed.task)))} if handed.task else {}
    sets = {name: each.content for name, key in _evaluation_keys(config).items() for each in splits if each.key == key}
    prepared = PreparedRun(job, skeleton, processor, contents, sets, {each.key: each.read for each in splits})
    if splits and (names := prepared.labels):
        display.say(f"Classes: {first_few(names, 10)}")
    return prepared


def source_code(function: Any) -> str | None:
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return None


def check_names(config: Config, display: Display) -> None:
    optimizer = config.optimizer
    if optimizer.name not in OPTIMIZERS:
        raise unknown_name_error("optimizer.name", optimizer.name, OPTIMIZERS)
    if config.transport is not None and config.transport not in TRANSPORTS:
        raise unknown_name_error("transport", config.transport, TRANSPORTS)
    # Not an error, since one config may serve several optimizers.
    others = {key for kind in OPTIMIZERS.values() for key in kind.settings} - {*OPTIMIZERS[optimizer.name].settings}
    for key in sorted(others):
        if getattr(optimizer, key) != OptimizerConfig.model_fields[key].default:
            display.warn(f"optimizer.{key} has no effect on {optimizer.name}.")


def examined(model: ModelSource, task: PipelineTask, config: Config) -> tuple[Any, ModelGraph]:
    """The model without its weights, and its graph, which must allow the config's layout."""
    skeleton, weights = load_skeleton(model, config)
    trainable.check_trainable(weights, config)
    try:
        inputs = task.dummy_batch(PROBE_SHAPE, padded=True).inputs
        graph = trace_model(UnitDispatcher(skeleton), weights, inputs, task.prediction, task.large_inputs)
    except RaypipeError:
        raise
    except Exception as error:
        where = getattr(error, "__notes__", ["at its end"])[-1]
        problem = "can't use data.pack=true" if config.data.pack else "can't be split"
        fix = "Leave data.pack out" if config.data.pack else "Check that it runs on this task's inputs alone"
        raise ConfigError(
            f"model={model.name} {problem}, because its dry run failed {where}: "
            f"{type(error).__name__}: {first_line(error)}. {fix}."
        ) from error
    check_layout(config, graph, config.stages or max(config.placement or [0]) + 1)
    return skeleton, graph


def _check_options(config: Config, kind: type[HubTask], display: Display) -> None:
    settings = flatten(config.model_dump())
    for key in sorted({key for each in TASKS.values() for key in each.task_settings} - set(kind.task_settings)):
        if settings[key] not in (KEYS[key].default, False):
            display.warn(f"{key} has no effect on task={config.task}.")


def _evaluation_keys(config: Config) -> dict[str, str]:
    is_unnamed = isinstance(config.data.eval, str)
    return {name: "data.eval" if is_unnamed else f"data.eval.{name}" for name in config.data.evaluation_sets}


def _sources(config: Config, kind: type[HubTask], handed: HubObjects, purpose: Purpose) -> dict[str, DataSource]:
    """By the setting that names each, the training data first."""
    locations = {_TRAIN: config.data.train} if purpose in (Purpose.TRAIN, Purpose.INSPECT) else {}
    locations |= {key: config.data.evaluation_sets[name] for name, key in _evaluation_keys(config).items()}
    sources = {key: open_source(key, each, config, handed.tables) for key, each in locations.items() if each}
    for key, source in sources.items():
        if source.kind is DataKind.IMAGES and source.kind not in kind.data_kinds:
            raise ConfigError(
                f"{key}: {source.name} holds pictures. Use task=image_classification, or name other data."
            )
    return sources


def _with_length(config: Config, task: HubTask, positions: int | None, source: DataSource | None) -> Config:
    data = config.data
    for key in ("max_length", "eval_max_length", "max_target_length"):
        if positions and (getattr(data, key) or 0) > positions:
            raise ConfigError(
                f"data.{key}={getattr(data, key)} is more than the {positions} positions of this model. "
                f"Set data.{key} to {positions} or less."
            )
    length = data.max_length or task.default_length(positions, is_running_text(task, source))
    return config.with_changes(data=data.model_copy(update={"max_length": length}))


def _check_packing(job: Job, task: HubTask, splits: dict[str, ExampleTable]) -> None:
    assert isinstance(task, LanguageModel)
    for key, rows in splits.items():
        if "attention_mask" in task.columns and rows.table["attention_mask"].null_count < len(rows):
            raise ConfigError(
                f"{key} has padding before or between its tokens, so data.pack=true can't be used. Remove that "
                "padding, or leave data.pack out."
            )
    trial = "packable", VERSION, job.model.identity, job.config.task
    if reason := cached_json(trial, lambda: why_not_packable(job, task)):
        raise ConfigError(f"model={job.model.name} can't use data.pack=true: {reason}. Leave data.pack out.")


def _assumed_rows(config: Config, task: HubTask, display: Display, purpose: Purpose) -> ExampleTable:
    """One batch of full rows, which have their measures and no content."""
    length = task.fixed_length or config.data.max_length or _ASSUMED_LENGTH
    targets = task.assumed_targets(length)
    if purpose is Purpose.INSPECT:
        display.say(
            f"With no data to read, rows are taken to have {length} tokens and {targets} label{'s' * (targets > 1)}."
        )
    path = cache_folder("rows") / f"{fingerprint(EXAMPLES_FORMAT, config.batch, length, targets)}.arrow"
    write_examples(path, {}, [Example({}, length, targets, length, targets)] * config.batch)
    return ExampleTable.open(path)
