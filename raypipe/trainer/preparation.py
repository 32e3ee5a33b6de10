"""From a config to a workload: the model's graph from its dry run, and the data as tokenized, cached examples."""

import inspect
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

from raypipe.config import Config, OptimizerConfig, Trait, json_settings, keys_with
from raypipe.config.keys import KEYS
from raypipe.config.schema import SAMPLING_OPTIONS, WITHOUT_EVALUATION
from raypipe.console.display import Display
from raypipe.console.marked_text import CLOSING_MARK, OPENING_MARK, format_spans, shorten_spans
from raypipe.data.examples import EXAMPLES_FORMAT, Example, ExampleTable, write_examples
from raypipe.data.files import DataKind
from raypipe.data.sources import DataSource
from raypipe.engine.job import PROBE_SHAPE, Workload
from raypipe.errors import ConfigError, RaypipeError, SplitError, unknown_name_error
from raypipe.io.cache import cached_json
from raypipe.io.digests import fingerprint
from raypipe.io.storage import cache_folder
from raypipe.messages import first_few, first_line, plural
from raypipe.models import trainable
from raypipe.models.fingerprints import fingerprint_model
from raypipe.models.loading import ModelSource, load_skeleton
from raypipe.models.lora import is_adapter
from raypipe.models.weight_specs import find_quantizable_layers, widen_unusual_weights
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.partition.graph import ModelGraph
from raypipe.partition.tracing import trace_model
from raypipe.partition.units import UnitDispatcher
from raypipe.planner.layout import check_layout
from raypipe.preflight.auto_packing import choose_packed_width
from raypipe.preflight.packing import find_packing_obstacle
from raypipe.preflight.prompt_sharing import find_sharing_obstacle
from raypipe.tasks.base import PipelineTask
from raypipe.tasks.builtin.image_text_to_text import ImageTextTask
from raypipe.tasks.common.language_model import LanguageModelTask
from raypipe.tasks.hub_task import HubTask, TaskInputs
from raypipe.tasks.predict.registry import PREDICTORS
from raypipe.tasks.preference.policy_task import PolicyTask
from raypipe.tasks.registry import TASKS
from raypipe.tasks.splits import is_running_text
from raypipe.tasks.user_task_wrapper import UserTaskWrapper
from raypipe.trainer.opened_model import open_model
from raypipe.trainer.python_objects import NO_OBJECTS, HubObjects
from raypipe.trainer.run_data import TRAIN_KEY, RunSources, open_sources, prepare_data
from raypipe.transports import TRANSPORTS
from raypipe.version import VERSION

_log = logging.getLogger(__name__)
_log.setLevel(logging.INFO)
_ASSUMED_LENGTH = 512
"""The tokens in a row, when planning with no data and no limit."""
_FORMAT_1_SCORE_KEYS = (
    "data.eval_max_length",
    "data.columns",
    "data.header",
    "data.subset",
    "precision",
    "generate",
    "doc_stride",
    "max_query_length",
    "n_best",
    "max_answer_length",
    "null_threshold",
)
"""Stored fingerprints of evaluation sets hash these keys in this order, so this tuple never changes."""


class Purpose(Enum):
    """What a model and its data are prepared for."""

    TRAIN = auto()
    INSPECT = auto()
    """To plan, or to describe the data. That needs no weights, and can do without data."""
    EVALUATE_MODEL = auto()
    """To evaluate the model as it is."""
    LOAD_CHECKPOINTS = auto()
    """To evaluate or export the checkpoints of a run."""


@dataclass(frozen=True)
class PreparedRun:
    """The workload that goes to the stages, and what stays on the driver."""

    workload: Workload
    skeleton: Any
    """The model without its weights."""
    processor: Any | None
    """The tokenizer or the image processor."""
    fingerprints: dict[str, str]
    """Fingerprints of what the settings only name, such as the model's weights and the data."""
    eval_data_fingerprints: dict[str, str] = field(default_factory=dict)
    """The fingerprint of each evaluation set's data, by its name."""
    source_counts: dict[str, Mapping[str, int]] = field(default_factory=dict)
    """For each data setting, the number of rows or lines in its source."""
    corrections: list[str] = field(default_factory=list)
    """How the labels differ from those of a run of format 1, in short phrases."""

    @property
    def class_names(self) -> list[str] | None:
        """The names of the classes in the order of the model's outputs, if the task has classes."""
        if not self.workload.task.classifies:
            return None
        return list(self.skeleton.config.id2label.values())

    def eval_set_fingerprints(self, config: Config) -> dict[str, str]:
        """Return a fingerprint for each evaluation set, of its data and of the settings that change its scores."""
        settings = json_settings(config)
        if config.generate and not config.generate.do_sample:  # stored fingerprints don't have these
            for name in SAMPLING_OPTIONS:
                del settings["generate"][name]
        values = [settings[key] for key in _FORMAT_1_SCORE_KEYS]
        for key in keys_with(Trait.CHANGES_SCORES):
            if key not in _FORMAT_1_SCORE_KEYS and settings[key] != KEYS[key].default:
                values.append({key: settings[key]})
        return {name: fingerprint(content, values) for name, content in self.eval_data_fingerprints.items()}


def prepare(
    config: Config,
    display: Display,
    purpose: Purpose = Purpose.TRAIN,
    objects: HubObjects = NO_OBJECTS,
    predicts: bool = False,
    known_graph: ModelGraph | None = None,
) -> PreparedRun:
    """Trace a Hugging Face model and tokenize its data. The workload's config has `data.max_length` filled in.

    With `predicts`, its one evaluation set is `data.predict`, and its task a `RowPredictor`. `known_graph` is the
    result of an earlier trace of the same model, with the same adapters.
    """
    check_optimizer_and_transport(config, display)
    task_class = TASKS[config.task] if objects.task is None else UserTaskWrapper
    _warn_of_unused_settings(config, task_class, display, predicts)
    if predicts:
        task_class = PREDICTORS[config.task]

    # The task may adapt the model to the data, as a classifier does with its head.
    display.start_phase(f"Reading {config.model}")
    config, model, processor = open_model(config, task_class, objects, purpose is not Purpose.INSPECT, display.warn)
    trains = purpose in (Purpose.TRAIN, Purpose.INSPECT)
    if model.quantization is not None:
        model.quantization.check_settings(config, trains)
    sources = open_sources(config, task_class, objects.datasets, trains)
    first_source = next(iter(sources.leading), None)
    will_train = purpose is not Purpose.EVALUATE_MODEL
    inputs = TaskInputs(model, processor, first_source, will_train, other_sources=sources.leading[1:])
    task = task_class(config, inputs) if objects.task is None else UserTaskWrapper(config, inputs, objects.task)

    if known_graph is None:
        skeleton, graph = trace_and_check_model(task.model, task, config, will_train)
    else:
        skeleton, graph = load_skeleton(task.model, config)[0], known_graph
    if trains:
        _warn_of_trained_quantizable_layers(config, skeleton, graph, display)
    task.inspect_model(skeleton, processor)
    model = task.model.pin_files().with_generation_config_of(skeleton)
    config = _fill_in_max_length(config, task, model.usable_positions(skeleton), sources.leading)
    task.config = config
    if isinstance(task, PolicyTask) and config.data.auto_pack:
        obstacle = find_sharing_obstacle(config, task, graph, skeleton)
        task.shares_prompts = obstacle is None
        if obstacle is not None and purpose is not Purpose.LOAD_CHECKPOINTS:
            display.info(f"The two answers of an example each repeat the work on its prompt, since {obstacle}.")

    has_text = any(source.kind is DataKind.TEXT for source in sources.leading)
    if purpose is Purpose.INSPECT and processor is None and has_text:  # a config.json alone is enough to plan
        no_data = config.data.with_changes(train=None, eval=None, eval_split=None)
        config = config.with_changes(data=no_data, **WITHOUT_EVALUATION)
        sources = RunSources([], {})

    data = prepare_data(sources, task, processor, display, trains)
    train = data.examples.get(TRAIN_KEY)
    if train is None:
        train = _examples_to_plan_for(config, task, data.evals, display, purpose)

    workload = Workload(config, model, graph, task, train, data.evals, data.shares)
    if config.data.pack:
        _check_packing(workload, task, data.examples)
    elif isinstance(task, PolicyTask) and task.shares_prompts:
        workload = replace(workload, auto_packed_width=sys.maxsize)  # every micro-batch is one row
    elif trains:
        workload = replace(workload, auto_packed_width=choose_packed_width(workload, skeleton, display.info))

    fingerprints = {"data": data.fingerprint}
    if purpose is not Purpose.INSPECT:
        fingerprints |= fingerprint_model(model, processor, display.info)
    if objects.task is not None:
        fingerprints["task"] = fingerprint(source_code(type(objects.task)))
    prepared = PreparedRun(
        workload,
        skeleton,
        processor,
        fingerprints,
        eval_data_fingerprints=data.eval_fingerprints,
        source_counts=data.source_counts,
        corrections=data.corrections,
    )
    if data.examples and prepared.class_names:
        display.info(f"Classes: {first_few(prepared.class_names, 10)}")
    if purpose is Purpose.TRAIN:
        _log_one_example(task, train, processor, display)
    return prepared


def _warn_of_trained_quantizable_layers(config: Config, skeleton: Any, graph: ModelGraph, display: Display) -> None:
    """Warn that peft can't put the weights of a layer that is trained in full into a quantized layer."""
    if config.lora is None or not any(weight.is_quantized for weight in graph.weights.values()):
        return
    trained = {name for name, weight in graph.weights.items() if weight.trained and not is_adapter(name)}
    layers = [name.removesuffix(".weight") for name in find_quantizable_layers(skeleton) if name in trained]
    if layers:
        display.warn(
            f"The adapter will hold whole linear layers ({first_few(layers, 3)}), so peft can't load it on a base in "
            "which those are quantized. Load it on the original model, or name them in llm_int8_skip_modules."
        )


def _log_one_example(task: HubTask, examples: ExampleTable, processor: Any | None, display: Display) -> None:
    """Show the first example that has labels, shortened, and write all of it to the run's log."""
    spans = task.show_example(examples, int((examples.label_counts > 0).argmax()), processor)
    if spans:
        title = f"{TRAIN_KEY}: an example, with what is learnt between {OPENING_MARK} and {CLOSING_MARK}:"
        display.info(f"{title}\n{format_spans(shorten_spans(spans))}")
        _log.info("%s\n%s", title, format_spans(spans))


def check_optimizer_and_transport(config: Config, display: Display) -> None:
    """Check the names whose tables import torch, which `validate_config` therefore leaves out."""
    optimizer = config.optimizer
    if optimizer.name not in OPTIMIZERS:
        raise unknown_name_error("optimizer.name", optimizer.name, OPTIMIZERS)
    if config.transport is not None and config.transport not in TRANSPORTS:
        raise unknown_name_error("transport", config.transport, TRANSPORTS)

    # An unused setting is no error, since one config may serve several optimizers.
    unused: set[str] = set()
    for spec in OPTIMIZERS.values():
        unused.update(spec.settings)
    unused.difference_update(OPTIMIZERS[optimizer.name].settings)
    for key in sorted(unused):
        if getattr(optimizer, key) != OptimizerConfig.model_fields[key].default:
            display.warn(f"optimizer.{key} has no effect on {optimizer.name}.")


def trace_and_check_model(
    model: ModelSource, task: PipelineTask, config: Config, will_train: bool = True
) -> tuple[Any, ModelGraph]:
    """Return the model without its weights, and its graph. Refuse cuts or a placement that the graph does not allow."""
    skeleton, weights = load_skeleton(model, config)
    if will_train:
        trainable.check_trainable(weights, config)
    try:
        inputs = task.dummy_batch(PROBE_SHAPE, padded=True).inputs
        other_inputs = task.make_other_inputs() if isinstance(task, ImageTextTask) else None
        dispatcher = UnitDispatcher(skeleton)
        graph = trace_model(dispatcher, weights, inputs, task.select_prediction, task.large_inputs, other_inputs)
    except SplitError as error:
        raise ConfigError(f"model={model.name} can't be split, because {error}. Choose another model.") from error
    except RaypipeError:
        raise
    except Exception as error:
        where = getattr(error, "__notes__", ["at its end"])[-1]
        if config.data.pack:
            problem = "can't use data.pack=true"
            fix = "Leave data.pack out"
        else:
            problem = "can't be split"
            fix = "Check that it runs on this task's inputs alone"
        raise ConfigError(
            f"model={model.name} {problem}, because its dry run failed {where}: "
            f"{type(error).__name__}: {first_line(error)}. {fix}."
        ) from error
    min_stages = max(config.placement or [0]) + 1
    check_layout(config, graph, config.stages or min_stages)
    return skeleton, widen_unusual_weights(graph)


def source_code(function_or_class: Any) -> str | None:
    """Return the source of a user's function or class, if Python can find it."""
    try:
        return inspect.getsource(function_or_class)
    except (OSError, TypeError):
        return None


def _warn_of_unused_settings(config: Config, task_class: type[HubTask], display: Display, predicts: bool) -> None:
    unused: set[str] = set()
    for other_class in TASKS.values():
        unused.update(other_class.task_settings)
    unused.difference_update(task_class.task_settings)
    if predicts and "generate" in PREDICTORS[config.task].task_settings:
        unused.discard("generate")
    for key in sorted(unused):
        if config.get(key) not in (KEYS[key].default, False):
            display.warn(f"{key} has no effect on task={config.task}.")


def _fill_in_max_length(config: Config, task: HubTask, positions: int | None, sources: list[DataSource]) -> Config:
    """Check the length settings against the model's `positions`, and give `data.max_length` the task's default."""
    for key in ("data.max_length", "data.eval_max_length", "data.max_target_length"):
        length = config.get(key)
        if positions and length and length > positions:
            raise ConfigError(
                f"{key}={length} is more than the {positions} positions of this model. "
                f"Set {key} to {positions} or less."
            )
    has_blocks = any(is_running_text(task, source) for source in sources) if sources else is_running_text(task, None)
    max_length = config.data.max_length or task.default_max_length(positions, has_blocks)
    return config.with_changes(data=config.data.with_changes(max_length=max_length))


def _examples_to_plan_for(
    config: Config, task: HubTask, evals: dict[str, ExampleTable], display: Display, purpose: Purpose
) -> ExampleTable:
    """With no training data, return the longest evaluation set, or else one batch of empty, full-length examples."""
    if evals:
        return max(evals.values(), key=lambda table: table.max_length)
    length = task.fixed_length or config.data.max_length or _ASSUMED_LENGTH
    targets = task.assumed_targets(length)
    if purpose is Purpose.INSPECT:
        display.info(f"With no data to read, rows are taken to have {length} tokens and {plural(targets, 'label')}.")
    path = cache_folder("rows") / f"{fingerprint(EXAMPLES_FORMAT, config.batch, length, targets)}.arrow"
    example = Example({}, length=length, target_count=targets, token_count=length, label_count=targets)
    write_examples(path, {}, [example] * config.batch)
    return ExampleTable.open(path)


def _check_packing(workload: Workload, task: HubTask, examples: dict[str, ExampleTable]) -> None:
    """Refuse `data.pack` for rows with inner padding, and for a model that can't keep packed examples apart."""
    assert isinstance(task, LanguageModelTask)
    for key, table in examples.items():
        if "attention_mask" in task.columns and table.table["attention_mask"].null_count < len(table):
            raise ConfigError(
                f"{key} has padding before or between its tokens, so data.pack=true can't be used. Remove that "
                "padding, or leave data.pack out."
            )
    cache_key = ("packable", VERSION, workload.model.identity, workload.config.task)
    reason = cached_json(cache_key, partial(find_packing_obstacle, workload, task))
    if reason:
        raise ConfigError(f"model={workload.model.name} can't use data.pack=true: {reason}. Leave data.pack out.")
