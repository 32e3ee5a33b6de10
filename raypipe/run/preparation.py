"""From a config to a job: the model's graph from its dry run, and the data as cached rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from raypipe.config import Config, DataConfig, OptimizerConfig
from raypipe.data.files import digest, find_files
from raypipe.data.rows import ROWS_FORMAT, Example, Rows, write_rows
from raypipe.disk import cache_folder, fingerprint
from raypipe.engine.job import Job
from raypipe.errors import ConfigError, RaypipeError, first_line, unknown_name
from raypipe.models.graph import ModelGraph
from raypipe.models.loading import aliases, load_skeleton
from raypipe.models.source import ModelSource, find_model
from raypipe.models.tracing import trace
from raypipe.models.units import Units
from raypipe.optim.optimizers import OPTIMIZERS
from raypipe.planner.layout import given_layout
from raypipe.run.display import Display
from raypipe.tasks import TASKS
from raypipe.tasks.base import Task
from raypipe.transports import TRANSPORTS


@dataclass(frozen=True)
class Prepared:
    job: Job
    skeleton: Any
    tokenizer: Any | None
    """These two stay on the driver, for the exported model's folder."""
    data_name: str
    """Changes when the content of the data files does."""


def prepare(config: Config, display: Display) -> Prepared:
    _check_names(config)
    _warn_of_unused(config.optimizer, display)
    task = TASKS[config.task]
    display.status(f"Reading {config.model}")
    model = find_model(config.model, task.model_classes, config.task)
    files = {
        name: find_files(f"data.{name}", path) for name in ("train", "eval") if (path := getattr(config.data, name))
    }
    data = _with_length(config.data, files["train"], task, model)
    skeleton = load_skeleton(model, torch.device("cpu"))
    model, graph = model.pinned(), _dry_run(skeleton, model, task)
    given_layout(config, graph, config.stages or max(config.placement or [0]) + 1)
    tokenizer = model.tokenizer()
    contents = {name: [digest(path) for path in paths] for name, paths in files.items()}
    recipe = [config.task, data.max_length, data.columns, model.vocabulary, _tokenizer_name(tokenizer)]
    rows = {}
    for name, paths in files.items():
        cached = cache_folder("rows") / f"{fingerprint(ROWS_FORMAT, recipe, contents[name], paths[0].suffixes)}.arrow"
        if not cached.exists():
            write_rows(cached, task.columns, _counted(task.examples(paths, data, model, tokenizer), name, display))
        rows[name] = _opened(cached, name, data, display)
    job = Job(config.updated(data=data), model, graph, aliases(skeleton), rows["train"], rows.get("eval"))
    return Prepared(job, skeleton, tokenizer, fingerprint(contents))


def _check_names(config: Config) -> None:
    names: list[tuple[str, str | None, Any]] = [
        ("task", config.task, TASKS),
        ("optimizer.name", config.optimizer.name, OPTIMIZERS),
        ("transport", config.transport, TRANSPORTS),
    ]
    for key, name, table in names:
        if name is not None and name not in table:
            raise unknown_name(key, name, table)
    if roles := [role for role in config.data.columns if role not in TASKS[config.task].roles]:
        raise unknown_name("data.columns", roles[0], TASKS[config.task].roles)


def _warn_of_unused(optimizer: OptimizerConfig, display: Display) -> None:
    """Not an error, since one config may serve several optimizers."""
    others = {key for kind in OPTIMIZERS.values() for key in kind.settings} - {*OPTIMIZERS[optimizer.name].settings}
    for key in sorted(others):
        if getattr(optimizer, key) != OptimizerConfig.model_fields[key].default:
            display.warn(f"optimizer.{key} has no effect on {optimizer.name}.")


def _with_length(data: DataConfig, files: list[Path], task: Task, model: ModelSource) -> DataConfig:
    if data.max_length is None:
        return data.model_copy(update={"max_length": task.default_length(files, model)})
    if model.positions and data.max_length > model.positions:
        raise ConfigError(
            f"data.max_length={data.max_length} is more than the {model.positions} positions of this model. "
            f"Set data.max_length to {model.positions} or less."
        )
    return data


def _dry_run(skeleton: Any, model: ModelSource, task: Task) -> ModelGraph:
    sample = task.sample(model, rows=2, length=min(4, model.positions or 4), padded=True)
    try:
        return trace(Units(skeleton), sample.inputs, task.prediction)
    except RaypipeError:
        raise
    except Exception as error:
        raise ConfigError(
            f"model={model.name} can't be split, because its dry run failed: {type(error).__name__}: "
            f"{first_line(error)}. Choose another model."
        ) from error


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
            f"{setting} has no token to predict: in its first {data.max_length} tokens, every row is a single token "
            "or has only labels of -100. Check the rows and data.max_length."
        )
    notes = [f"{len(rows):,} rows", f"{int(rows.tokens.sum()):,} tokens"]
    notes += [f"{rows.truncated:,} truncated to {data.max_length} tokens"] if rows.truncated else []
    notes += [f"{unlabelled:,} with nothing to predict"] if (unlabelled := int((rows.labels == 0).sum())) else []
    display.say(f"data.{name}: {', '.join(notes)}")
    return rows
