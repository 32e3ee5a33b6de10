"""From a config to a job: the model's graph from its dry run, and the data as cached rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from raypipe.config import Config, DataConfig, OptimizerConfig
from raypipe.data.files import digest, find_files, holds_records
from raypipe.data.rows import ROWS_FORMAT, Example, Rows, write_rows
from raypipe.disk import cache_folder, fingerprint
from raypipe.engine.job import SMALL, Job
from raypipe.errors import ConfigError, RaypipeError, first_line, unknown_name
from raypipe.models import training_set
from raypipe.models.graph import ModelGraph
from raypipe.models.hub import HubSource, find_model
from raypipe.models.loading import load_skeleton
from raypipe.models.source import Source
from raypipe.models.tracing import trace
from raypipe.models.units import Units
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.planner.layout import given_layout
from raypipe.run.display import Display
from raypipe.tasks import TASKS
from raypipe.tasks.base import Task
from raypipe.tasks.token_task import Reading, TokenTask
from raypipe.transports import TRANSPORTS

_ASSUMED_LENGTH = 512


@dataclass(frozen=True)
class Prepared:
    job: Job
    skeleton: Any
    tokenizer: Any | None
    """These two stay on the driver, for the exported model's folder."""
    contents: dict[str, str]
    """Fingerprints of what the settings only name, such as the data."""


def prepare(config: Config, display: Display, only_to_plan: bool = False) -> Prepared:
    """A plan needs neither the weights nor the data."""
    check_names(config, display)
    if config.task not in TASKS:
        raise unknown_name("task", config.task, TASKS)
    kind = TASKS[config.task]
    if roles := [role for role in config.data.columns if role not in kind.roles]:
        raise unknown_name("data.columns", roles[0], kind.roles)
    display.status(f"Reading {config.model}")
    model = find_model(config.model, kind.model_classes, config.task)
    files = {
        name: find_files(f"data.{name}", path) for name in ("train", "eval") if (path := getattr(config.data, name))
    }
    task = kind(config, replace(model, weightless=only_to_plan and not model.weights_at_hand), files.get("train", []))
    skeleton, graph = examined(task.model, task, config)
    model = task.model.pinned()
    data = _with_length(config.data, files.get("train", []), task, model.usable_positions(skeleton))
    config, tokenizer = config.updated(data=data), model.tokenizer()
    if only_to_plan and ("train" not in files or (tokenizer is None and not holds_records(files["train"][0]))):
        config = config.updated(data=data.model_copy(update={"train": None}))
        return Prepared(Job(config, model, graph, task, _assumed_rows(config, task, display), None), skeleton, None, {})

    contents = {name: [digest(path) for path in paths] for name, paths in files.items()}
    recipe = [
        config.task,
        data.model_dump(exclude={"train", "eval", "shuffle"}),
        _row_rules(model),
        _tokenizer_name(tokenizer),
    ]
    rows = {}
    for name, paths in files.items():
        cached = cache_folder("rows") / f"{fingerprint(ROWS_FORMAT, recipe, contents[name], paths[0].suffixes)}.arrow"
        if not cached.exists():
            examples = task.examples(Reading(paths, data.max_length, skeleton, tokenizer))
            write_rows(cached, dict.fromkeys(task.columns, np.int32), _counted(examples, name, display))
        rows[name] = _opened(cached, name, data, display)
    job = Job(config, model, graph, task, rows["train"], rows.get("eval"))
    return Prepared(job, skeleton, tokenizer, {"data": fingerprint(contents), "model": model.content()})


def check_names(config: Config, display: Display) -> None:
    optimizer = config.optimizer
    if optimizer.name not in OPTIMIZERS:
        raise unknown_name("optimizer.name", optimizer.name, OPTIMIZERS)
    if config.transport is not None and config.transport not in TRANSPORTS:
        raise unknown_name("transport", config.transport, TRANSPORTS)
    # Not an error, since one config may serve several optimizers.
    others = {key for kind in OPTIMIZERS.values() for key in kind.settings} - {*OPTIMIZERS[optimizer.name].settings}
    for key in sorted(others):
        if getattr(optimizer, key) != OptimizerConfig.model_fields[key].default:
            display.warn(f"optimizer.{key} has no effect on {optimizer.name}.")


def examined(model: Source, task: Task, config: Config) -> tuple[Any, ModelGraph]:
    """The model without its weights, and its graph, which must allow the config's layout."""
    skeleton, weights = load_skeleton(model, config)
    training_set.check(weights, config)
    try:
        graph = trace(Units(skeleton), weights, task.sample(SMALL, padded=True).inputs, task.prediction)
    except RaypipeError:
        raise
    except Exception as error:
        where = getattr(error, "__notes__", ["at its end"])[-1]
        raise ConfigError(
            f"model={model.name} can't be split, because its dry run failed {where}: "
            f"{type(error).__name__}: {first_line(error)}. Check that it runs on this task's inputs alone."
        ) from error
    given_layout(config, graph, config.stages or max(config.placement or [0]) + 1)
    return skeleton, graph


def _with_length(data: DataConfig, files: list[Path], task: TokenTask, positions: int | None) -> DataConfig:
    for key in ("max_length", "max_target_length"):
        if positions and (getattr(data, key) or 0) > positions:
            raise ConfigError(
                f"data.{key}={getattr(data, key)} is more than the {positions} positions of this model. "
                f"Set data.{key} to {positions} or less."
            )
    return data.model_copy(update={"max_length": data.max_length or task.default_length(files, positions)})


def _assumed_rows(config: Config, task: TokenTask, display: Display) -> Rows:
    """One batch of full rows, which have their measures and no content."""
    length = config.data.max_length or _ASSUMED_LENGTH
    targets = task.assumed_targets(length)
    display.say(
        f"With no data to read, rows are taken to have {length} tokens and {targets} label{'s' * (targets > 1)}."
    )
    path = cache_folder("rows") / f"{fingerprint(ROWS_FORMAT, config.batch, length, targets)}.arrow"
    write_rows(path, {}, [Example({}, length, targets, length, targets)] * config.batch)
    return Rows.open(path)


def _row_rules(model: HubSource) -> Any:
    """What the model has to say about rows. Models that agree on it share their prepared data."""
    keys = ("type_vocab_size", "num_labels", "pad_token_id", "eos_token_id", "decoder_start_token_id", "model_type")
    return model.vocabulary, model.positions, [getattr(model.config, key, None) for key in keys]


def _tokenizer_name(tokenizer: Any) -> str | None:
    if tokenizer is None:
        return None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    content = backend.to_str() if backend is not None else tokenizer.get_vocab()
    return fingerprint(type(tokenizer).__name__, content, tokenizer.eos_token_id, transformers.__version__)


def _counted(examples: Iterator[Example], name: str, display: Display) -> Iterator[Example]:
    display.status(f"Preparing data.{name}")
    for count, example in enumerate(examples, start=1):
        if count % 1000 == 0:
            display.detail(f"{count:,} rows")
        yield example


def _opened(path: Path, name: str, data: DataConfig, display: Display) -> Rows:
    rows, setting = Rows.open(path), f"data.{name}: {getattr(data, name)}"
    if not rows.tokens.any():
        raise ConfigError(f"{setting} is empty, or has fewer than two tokens. Name a file that holds text or rows.")
    if not rows.labels.any():
        raise ConfigError(
            f"{setting} has no token to predict: within data.max_length={data.max_length}, every row is a single token "
            "or has only labels of -100. Check the rows and data.max_length."
        )
    notes = [f"{len(rows):,} rows", f"{int(rows.tokens.sum()):,} tokens"]
    notes += [f"{rows.truncated:,} truncated"] if rows.truncated else []
    notes += [f"{unlabelled:,} with nothing to predict"] if (unlabelled := int((rows.labels == 0).sum())) else []
    display.say(f"data.{name}: {', '.join(notes)}")
    return rows
