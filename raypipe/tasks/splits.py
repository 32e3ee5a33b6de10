"""From a data setting to its prepared rows: once, in parallel, and cached by content."""

import copy
import json
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import transformers

from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.data import datasets
from raypipe.data.cells import as_text
from raypipe.data.files import DataKind, find_files
from raypipe.data.parallel import default_workers, parallel_map
from raypipe.data.roles import Row
from raypipe.data.rows import EXAMPLES_FORMAT, Example, ExampleTable, write_examples
from raypipe.data.sources import DataSource, FileSource, hub_id, is_saved_dataset
from raypipe.data.text import file_text, token_blocks
from raypipe.errors import ConfigError
from raypipe.io.atomic import write_json
from raypipe.io.cache import cache_lock, local_copy
from raypipe.io.digests import file_sha256, fingerprint
from raypipe.io.storage import cache_folder
from raypipe.tasks.hub_task import EncodeOptions, HubTask
from raypipe.tasks.language_model import LanguageModel
from raypipe.tasks.tokenized import token_ids

_SHAPING = {"preset", "columns", "header", "encoding", "delimiter", "prefix", "max_target_length", "join"}
_CHUNK_ROWS, _CHUNK_CHARACTERS = 256, 1 << 20


def open_source(key: str, location: str, config: Config, objects: Mapping[str, Any]) -> DataSource:
    if location in objects:
        return datasets.from_object(key, objects[location])
    if found := hub_id(location):
        return datasets.from_hub(key, found[0], config.data.subset, found[1])
    path = local_copy(location)
    return datasets.from_disk(key, path) if is_saved_dataset(path) else FileSource(location, find_files(key, path))


@dataclass
class SplitPreparer:
    key: str
    """The setting that names it."""
    source: DataSource
    task: HubTask
    reading: EncodeOptions
    display: Display
    read: Counter[str] = field(default_factory=Counter)
    """After `rows`: how many rows, or lines of text, the source has. Their examples may be more or fewer."""
    _remarks: list[str] = field(default_factory=list)

    def rows(self) -> ExampleTable:
        task, data, rules = self.task, self.task.config.data, self.task.cache_key()
        recipe = [task.config.task, data.model_dump(include=_SHAPING), rules, self.reading[1:]]
        key = fingerprint(EXAMPLES_FORMAT, recipe, _identity(self.reading.tokenizer), self.content)
        path = cache_folder("rows") / f"{uuid.uuid4().hex if rules is None else key}.arrow"
        with cache_lock(key):  # of trials that start together, one prepares
            if not path.exists() or not path.with_suffix(".json").exists():
                path = self._prepared(path, is_named=rules is not None)
        read, remarks = json.loads(path.with_suffix(".json").read_bytes())
        self.read = Counter(read)
        return self._reported(ExampleTable.open(path), remarks)

    def _prepared(self, path: Path, is_named: bool) -> Path:
        self.display.status(f"Preparing {self.key}")
        # Truncating changes a tokenizer, and the run's own is exported.
        self.reading = self.reading._replace(tokenizer=copy.deepcopy(self.reading.tokenizer))
        examples = self._counted(self._blocks() if self.is_running_text else self._examples())
        try:
            write_examples(path, self.task.columns, examples)
        except ConfigError:
            self._tell(self._remarks)  # a wrong guess at a column may be the cause
            raise
        if not is_named:  # only the rows themselves tell them from another task's
            path = path.replace(path.with_stem(file_sha256(path)[:24]))
        write_json(path.with_suffix(".json"), [self.read, list(dict.fromkeys(self._remarks))])
        return path

    @cached_property
    def content(self) -> str:
        return fingerprint(self.source.content, self.task.referenced(self.source))

    @property
    def is_running_text(self) -> bool:
        return is_running_text(self.task, self.source)

    @property
    def _workers(self) -> int:
        return self.task.config.data.workers or default_workers(self.source.size)

    def _source_rows(self) -> Iterator[Row]:
        for _, rows in groupby(self.task.rows(self.source, self._remarks), key=lambda row: row.where):
            self.read["row"] += 1
            yield from rows

    def _text(self, path: Path) -> Iterator[str]:
        part = "\n"
        for part in file_text(path):
            self.read["line"] += part.count("\n")
            yield part
        self.read["line"] += not part.endswith("\n")

    def _examples(self) -> Iterator[Example]:
        chunks, dropped, first = _chunks(self._source_rows()), 0, None
        for examples, places in parallel_map(
            partial(_convert, self.task, self.reading, self.source.prefix), chunks, self._workers
        ):
            dropped, first = dropped + len(places), first or next(iter(places), None)
            yield from examples
        if dropped:
            self._remarks.append(
                f"Dropped {dropped:,} row{'s' * (dropped > 1)} with no input or no label, first {first}."
            )

    def _blocks(self) -> Iterator[Example]:
        task, name = self.task, self.source.name
        assert isinstance(task, LanguageModel) and self.reading.max_length
        texts = map(self._text, self.source.paths) if self.source.kind is DataKind.TEXT else [self._joined()]
        length, tokenizer = task.block_length(self.reading.max_length), task.require_tokenizer(self.reading.tokenizer)
        for number, tokens in enumerate(token_blocks(texts, tokenizer, length, self._workers), start=1):
            checked = token_ids(tokens, f"{name}, block {number}", "the text", task.model.vocabulary)
            if example := task.block(checked, self.reading):
                yield example

    def _joined(self) -> Iterator[str]:
        for where, values in self._source_rows():
            if "text" not in values:
                raise ConfigError(f"{where} has no text to join. Set data.columns.text=NAME, or data.join=false.")
            yield as_text(values["text"], where, "text").removesuffix("\n") + "\n"

    def _counted(self, examples: Iterator[Example]) -> Iterator[Example]:
        for count, example in enumerate(examples, start=1):
            if count % 500 == 0:
                self.display.detail(f"{count:,} rows")
            yield example

    def _reported(self, rows: ExampleTable, remarks: list[str]) -> ExampleTable:
        setting = f"{self.key}: {self.source.name}"
        if not rows.token_counts.any():
            raise ConfigError(
                f"{setting} is empty, or has no row with both an input and a label. "
                "Name a file that holds text or rows, and check task and data.columns. Evaluation needs labels too."
            )
        if not rows.label_counts.any():
            raise ConfigError(
                f"{setting} has no token to predict: within data.max_length={self.reading.max_length}, every row is a "
                "single token or has only labels of -100. Check the rows and data.max_length."
            )
        notes = [f"{len(rows):,} row{'s' * (len(rows) > 1)}", f"{int(rows.token_counts.sum()):,} tokens"]
        notes += [f"{rows.truncated:,} truncated"] if rows.truncated else []
        notes += (
            [f"{unlabelled:,} with nothing to predict"] if (unlabelled := int((rows.label_counts == 0).sum())) else []
        )
        if (paths := self.source.paths) and str(paths[0]) != self.source.name:
            first = "/".join(paths[0].parts[-3 if self.source.kind is DataKind.IMAGES else -1 :])
            notes.append(f"from {first}" + f" and {len(paths) - 1:,} more files" * (len(paths) > 1))
        self.display.say(f"{self.key}: {', '.join(notes)}")
        self._tell(remarks)
        return rows

    def _tell(self, remarks: list[str]) -> None:
        for remark in remarks[:5] + [remark for remark in remarks[5:] if remark.startswith("Dropped")]:
            (self.display.warn if remark.startswith("Dropped") else self.display.say)(f"{self.key}: {remark}")


def is_running_text(task: HubTask, source: DataSource | None) -> bool:
    is_text = source is None or source.kind is DataKind.TEXT or task.config.data.join
    return is_text and DataKind.TEXT in task.data_kinds


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk, size = list[Row](), 0
    for row in rows:
        chunk.append(row)
        size += sum(len(each) for each in row.values.values() if isinstance(each, str | list))
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _convert(task: HubTask, reading: EncodeOptions, prefix: str, rows: list[Row]) -> tuple[list[Example], list[str]]:
    """The examples, and the places of the rows that gave none."""
    found = [list(task.examples(row, reading)) for row in rows]
    for row, examples in zip(rows, found, strict=True):
        for each in examples:
            if each.note is not None:
                each.note["where"] = row.where.removeprefix(prefix)
    return [each for some in found for each in some], [
        row.where for row, some in zip(rows, found, strict=True) if not some
    ]


def _identity(tokenizer: Any) -> str | None:
    if not hasattr(tokenizer, "get_vocab"):
        return None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    content = backend.to_str() if backend is not None else tokenizer.get_vocab()
    settings = [
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
        tokenizer.truncation_side,
        tokenizer.model_input_names,
    ]
    languages = [getattr(tokenizer, key, None) for key in ("src_lang", "tgt_lang")]
    return fingerprint(type(tokenizer).__name__, content, settings, languages, transformers.__version__)
