"""The data of a run: from the sources that its settings name to the training examples and the evaluation sets."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, NamedTuple

from raypipe.config import UNNAMED_SET, Config
from raypipe.console.display import Display
from raypipe.data.batching import SourceShare
from raypipe.data.datasets import DatasetSource
from raypipe.data.examples import EXAMPLES_FORMAT, Array, ExampleTable
from raypipe.data.files import DataKind
from raypipe.data.held_out import choose_held_out, count_lines
from raypipe.data.notes import NoteCounts
from raypipe.data.sources import DataSource
from raypipe.data.text import read_text_chunks
from raypipe.errors import ConfigError
from raypipe.io.cache import cached_json
from raypipe.io.digests import fingerprint
from raypipe.messages import plural
from raypipe.tasks.hub_task import EncodeOptions, HubTask
from raypipe.tasks.predict.base import RowPredictor
from raypipe.tasks.splits import SplitPreparer, is_running_text, open_source

TRAIN_KEY = "data.train"
HELD_OUT_KEY = "data.eval_split"
PREDICT_KEY = "data.predict"
"""The rows to predict for are prepared as the one evaluation set, which has this name too."""


class RunSources(NamedTuple):
    """The opened sources of a run."""

    train: list[DataSource]
    """In the order of `data.train`."""
    evals: dict[str, DataSource]
    """By the name of the evaluation set."""

    @property
    def leading(self) -> list[DataSource]:
        """The sources that the task adapts to: those for training, or else the first evaluation set."""
        return self.train or list(self.evals.values())[:1]


@dataclass(frozen=True)
class RunData:
    """The prepared examples of a run."""

    examples: dict[str, ExampleTable]
    """The examples of each data setting, with those of `data.train` first. Its sources follow one another."""
    source_counts: dict[str, Mapping[str, int]]
    """For each data setting, the number of rows or lines that it takes from its sources."""
    shares: tuple[SourceShare, ...]
    """What an epoch takes from each training source."""
    evals: dict[str, ExampleTable]
    """The examples of each evaluation set, by its name."""
    fingerprint: str
    """A fingerprint of all the data, and of which rows are held out."""
    eval_fingerprints: dict[str, str]
    """The fingerprint of each evaluation set's data, by its name."""
    corrections: list[str]
    """How the examples differ from those that the first release made of the same rows."""


def open_sources(config: Config, task_class: type[HubTask], objects: Mapping[str, Any], trains: bool) -> RunSources:
    """Open the run's sources. Unless it `trains`, those for training are opened only to hold rows out of them."""

    def open_checked(key: str, location: str) -> DataSource:
        source = open_source(key, location, config, objects)
        if source.kind is DataKind.IMAGES and source.kind not in task_class.data_kinds:
            raise ConfigError(f"{key}: {source.name} holds images. Use task=image_classification, or name other data.")
        return source

    if issubclass(task_class, RowPredictor):
        assert config.data.predict is not None
        return RunSources([], {PREDICT_KEY: open_checked(PREDICT_KEY, config.data.predict)})
    train = []
    if trains or config.data.eval_split:
        for location in config.data.train_weights:
            source = open_checked(TRAIN_KEY, location)
            if isinstance(source, DatasetSource) and location in objects:
                source = replace(source, name=location.strip("<>"))
            train.append(source)
    if config.data.eval_split:
        _check_no_file_is_shared(train)
    evals = {}
    for name, location in config.data.evaluation_sets.items():
        evals[name] = open_checked(_eval_key(config, name), location)
    return RunSources(train, evals)


def prepare_data(sources: RunSources, task: HubTask, processor: Any | None, display: Display, trains: bool) -> RunData:
    """Tokenize and cache each source on its own. Unless the run `trains`, only the evaluation sets are prepared."""
    config = task.config
    splits = _list_splits(sources, task, processor, display)
    content_fingerprints = []
    for parts in splits.values():
        content_fingerprints += [part.content_fingerprint for part in parts]
    if not trains:
        splits.pop(TRAIN_KEY, None)

    examples = {}
    source_counts: dict[str, Mapping[str, int]] = {}
    shares: tuple[SourceShare, ...] = ()
    for key, parts in splits.items():
        tables = [part.prepare() for part in parts]
        examples[key] = ExampleTable.concatenate(tables)
        source_counts[key] = sum((part.source_counts for part in parts), Counter[str]())
        if key == TRAIN_KEY:
            shares = tuple(map(SourceShare.of, map(len, tables), config.data.train_weights.values()))
            _show_shares(sources.train, shares, display)

    eval_names = [UNNAMED_SET] if HELD_OUT_KEY in splits else list(sources.evals)
    evals = {}
    eval_fingerprints = {}
    for name in eval_names:
        key = _eval_key(config, name)
        evals[name] = examples[key]
        first, *others = [part.content_fingerprint for part in splits[key]]
        eval_fingerprints[name] = fingerprint(first, others) if others else first
    corrections = []
    for part in chain.from_iterable(splits.values()):
        corrections += [
            f"{part.key}: {note.text.partition('. ')[0].rstrip('.')}" for note in part.notes if note.is_correction
        ]
    data_fingerprint = fingerprint(content_fingerprints)
    return RunData(examples, source_counts, shares, evals, data_fingerprint, eval_fingerprints, corrections)


def _eval_key(config: Config, name: str) -> str:
    """Return the setting that gives the evaluation set of this name."""
    if name == PREDICT_KEY:
        return PREDICT_KEY
    if config.data.eval_split:
        return HELD_OUT_KEY
    return "data.eval" if isinstance(config.data.eval, str) else f"data.eval.{name}"


def _list_splits(
    sources: RunSources, task: HubTask, processor: Any | None, display: Display
) -> dict[str, list[SplitPreparer]]:
    """Return, for each data setting, a preparer for each of its sources. The training data comes first."""
    config = task.config
    train_options = EncodeOptions(processor, config.data.max_length, is_training=True, notes=NoteCounts())
    eval_length = config.data.eval_max_length or config.data.max_length
    eval_options = train_options._replace(max_length=eval_length, is_training=False)

    splits: dict[str, list[SplitPreparer]] = {}
    for index, source in enumerate(sources.train):
        suffix = f"[{index}]" if len(sources.train) > 1 else ""
        train = SplitPreparer(TRAIN_KEY + suffix, source, task, train_options, display)
        splits.setdefault(TRAIN_KEY, []).append(train)
        if not config.data.eval_split:
            continue
        is_held_out = _hold_out(source, task, config.data.eval_split)
        if is_held_out.any():
            train.selection = ~is_held_out
            label = f"{train.key}, " if suffix else ""
            held_out = SplitPreparer(HELD_OUT_KEY + suffix, source, task, eval_options, display, is_held_out, label)
            splits.setdefault(HELD_OUT_KEY, []).append(held_out)
    if sources.train and config.data.eval_split and HELD_OUT_KEY not in splits:
        raise ConfigError(
            f"data.eval_split can't divide {sources.train[0].name}, which has fewer than two rows or lines. "
            "Give more data, or set data.eval in its place."
        )

    for name, source in sources.evals.items():
        key = _eval_key(config, name)
        splits[key] = [SplitPreparer(key, source, task, eval_options, display)]
    return splits


def _hold_out(source: DataSource, task: HubTask, fraction: float) -> Array:
    """Return whether each row of `source`, or each line of plain text, is held out. Counting them is cached."""
    is_plain_text = source.kind is DataKind.TEXT and is_running_text(task, source)

    def count() -> int:
        if is_plain_text:
            return sum(count_lines(read_text_chunks(path, task.config.data.encoding)) for path in source.paths)
        return sum(1 for _ in groupby(task.read_rows(source, []), key=lambda row: row.where))

    cache_key = ("row count", EXAMPLES_FORMAT, source.content_fingerprint, task.row_settings())
    return choose_held_out(cached_json(cache_key, count), fraction, task.config.seed, in_passages=is_plain_text)


def _check_no_file_is_shared(sources: list[DataSource]) -> None:
    first_sources: dict[Any, DataSource] = {}
    for source in sources:
        for path in source.paths:
            first = first_sources.setdefault(path, source)
            if first is not source:
                raise ConfigError(
                    f"data.train has {path} in both {first.name} and {source.name}, so the rows that data.eval_split "
                    "holds out of one would be trained on in the other. Name it once, with a weight."
                )


def _show_shares(sources: list[DataSource], shares: tuple[SourceShare, ...], display: Display) -> None:
    if len(shares) == 1 and shares[0].per_epoch == shares[0].size:
        return
    total = sum(share.per_epoch for share in shares)
    display.info(f"{TRAIN_KEY}: an epoch has {plural(total, 'example')}")
    for source, share in zip(sources, shares, strict=True):
        display.info(f"  {share.per_epoch:,} ({share.per_epoch / total:.1%}) from the {share.size:,} of {source.name}")
