"""Preparing a data split: its rows are turned into examples once, in parallel, and cached by content."""

import copy
import json
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress, groupby, repeat, starmap
from pathlib import Path
from typing import Any

import transformers

from raypipe.config import Config
from raypipe.console.display import Display
from raypipe.data import datasets
from raypipe.data.cells import as_text
from raypipe.data.examples import EXAMPLES_FORMAT, Array, Example, ExampleTable, write_examples
from raypipe.data.files import DataKind, find_files
from raypipe.data.held_out import fingerprint_selection, select_lines
from raypipe.data.notes import CountedNote, NoteCounts
from raypipe.data.parallel import choose_process_count, parallel_map
from raypipe.data.roles import IGNORED, Row
from raypipe.data.sources import DataSource, FileSource, is_saved_dataset, parse_hub_id
from raypipe.data.text import read_text_chunks, tokenize_into_blocks
from raypipe.errors import ConfigError
from raypipe.io.atomic import write_json
from raypipe.io.cache import fetch_local_copy, is_intact, record_checksums
from raypipe.io.digests import file_sha256, fingerprint
from raypipe.io.locks import cache_lock
from raypipe.io.storage import cache_folder
from raypipe.messages import plural
from raypipe.tasks.common.language_model import LanguageModelTask
from raypipe.tasks.common.token_task import parse_token_ids
from raypipe.tasks.hub_task import EncodeOptions, HubTask
from raypipe.tasks.predict.base import RowPredictor
from raypipe.tasks.row_chunks import EMPTY_REASON, encode_chunk, split_into_chunks

_PROGRESS_EVERY_EXAMPLES = 500
_MAX_REMARKS_SHOWN = 5
_DROPPED = "Dropped"
"""A remark that begins with this word reports lost data, and is shown as a warning."""


def open_source(key: str, location: str, config: Config, objects: Mapping[str, Any]) -> DataSource:
    """Open the data that the setting `key` names.

    `location` is a key of `objects`, which holds the data passed from Python; or a data set on the Hub; or the path
    of a saved data set or of files.
    """
    if location in objects:
        return datasets.wrap_object_source(key, objects[location])
    on_hub = parse_hub_id(location)
    if on_hub:
        name, split = on_hub
        return datasets.load_hub_source(key, name, config.data.subset, split)
    path = fetch_local_copy(location)
    if is_saved_dataset(path):
        return datasets.load_saved_source(key, path)
    return FileSource(location, find_files(key, path, config.reads_images_with_text))


def is_running_text(task: HubTask, source: DataSource | None) -> bool:
    """Return whether the task reads `source` as one long text to cut into blocks, instead of row by row."""
    is_text = source is None or source.kind is DataKind.TEXT or task.config.data.join
    return is_text and DataKind.TEXT in task.data_kinds


@dataclass
class SplitPreparer:
    """Turns one split, such as the training data, into an `ExampleTable`."""

    key: str
    """The setting that names the split, such as `data.train`."""
    source: DataSource
    task: HubTask
    options: EncodeOptions
    display: Display
    selection: Array | None = None
    """Whether each row of the source, or each line of plain text, belongs to the split. By default all do."""
    label: str = ""
    """What an example's `where` begins with, in a set that has several sources."""
    source_counts: Counter[str] = field(default_factory=Counter)
    """How many rows ("row") or lines of text ("line") the source has, known once the split is prepared.

    They may give more or fewer examples than that.
    """
    notes: list[CountedNote] = field(default_factory=list)
    """What happened to the rows, known once the split is prepared."""
    _remarks: list[str] = field(default_factory=list)
    _note_counts: NoteCounts = field(default_factory=NoteCounts)

    @cached_property
    def content_fingerprint(self) -> str:
        """A fingerprint of the data, including any files that its rows name. It is stored in run.json."""
        parts = [self.source.content_fingerprint, self.task.fingerprint_linked_files(self.source)]
        if self.selection is not None:
            parts += [fingerprint_selection(self.selection), self.label]
        return fingerprint(*parts)

    def _iterate_selection(self) -> Iterator[bool]:
        return repeat(True) if self.selection is None else iter(self.selection)

    def prepare(self) -> ExampleTable:
        """Return the split's examples, from the cache if they are there, and print a summary of them."""
        task_key = self.task.cache_key()
        is_cacheable = task_key is not None
        cache_key = fingerprint(
            EXAMPLES_FORMAT,
            self.task.row_settings(),
            task_key,
            self.options.max_length,
            self.options.is_training,
            _fingerprint_tokenizer(self.options.tokenizer),
            self.content_fingerprint,
        )
        stem = cache_key if is_cacheable else uuid.uuid4().hex
        path = cache_folder("rows") / f"{stem}.arrow"
        with cache_lock(cache_key):  # When several trials start together, only one of them does the work.
            if not is_intact(path, path.with_suffix(".json")):
                path = self._write_to_cache(path, is_cacheable)
        source_counts, remarks, notes = json.loads(path.with_suffix(".json").read_bytes())
        self.source_counts = Counter(source_counts)
        self.notes = list(starmap(CountedNote, notes))

        examples = ExampleTable.open(path)
        if examples.label_counts.any():
            self.display.info(f"{self.key}: {self._summarize(examples)}")
        self._show_remarks(remarks)
        for note in self.notes:
            if note.is_warning:
                self.display.warn(f"{self.key}: {note.text}")
            elif note.is_shown:
                self.display.info(f"{self.key}: {note.text}")
        self._check_has_labels(examples)
        return examples

    def _write_to_cache(self, path: Path, is_cacheable: bool) -> Path:
        """Write the examples, and beside them a JSON file of what was counted. Return the examples' path."""
        self.display.start_phase(f"Preparing {self.key}")
        # Truncating changes a tokenizer's state, and the run's tokenizer is exported later, so work on a copy.
        self.options = self.options._replace(tokenizer=copy.deepcopy(self.options.tokenizer))
        examples = self._encode_running_text() if is_running_text(self.task, self.source) else self._encode_rows()
        examples = self.task.combine_examples(examples, self.options._replace(notes=self._note_counts))
        try:
            write_examples(path, self.task.columns, self._show_progress(examples))
        except ConfigError:
            self._show_remarks(self._remarks)  # They may reveal the cause, such as a wrong guess at a column.
            raise
        if not is_cacheable:
            # Only their content tells these examples from another task's, so the file is named after it.
            path = path.replace(path.with_stem(file_sha256(path)[:24]))
        distinct_remarks = list(dict.fromkeys(self._remarks))
        write_json(path.with_suffix(".json"), [self.source_counts, distinct_remarks, self._note_counts.describe()])
        record_checksums(path, path.with_suffix(".json"))
        return path

    @property
    def _num_workers(self) -> int:
        return self.task.config.data.workers or choose_process_count(
            self.source.size_bytes * self.task.preparation_cost
        )

    def _read_rows(self) -> Iterator[Row]:
        """Yield the source's rows and count them. Rows that come from the same place count as one."""
        groups = groupby(self.task.read_rows(self.source, self._remarks), key=lambda row: row.where)
        for _, rows in compress(groups, self._iterate_selection()):
            self.source_counts["row"] += 1
            yield from rows

    def _encode_rows(self) -> Iterator[Example]:
        """Yield the examples of all rows in order, and count what happens to them."""
        encode = partial(encode_chunk, self.task, self.options, self.source.where_prefix, self.label)
        chunks = split_into_chunks(self._read_rows(), self.task.preparation_cost)
        for chunk in parallel_map(encode, chunks, self._num_workers):
            self._note_counts.extend(chunk.notes)
            yield from chunk.examples

    def _encode_running_text(self) -> Iterator[Example]:
        """Tokenize the source as one text, and yield an example for each block of it."""
        task = self.task
        assert isinstance(task, LanguageModelTask) and self.options.max_length
        texts: Iterable[Iterable[str]]
        if self.source.kind is DataKind.TEXT:
            texts = map(partial(self._read_text_file, self._iterate_selection()), self.source.paths)
        else:
            texts = [self._join_rows()]
        block_length = task.block_length(self.options.max_length)
        tokenizer = task.require_tokenizer(self.options.tokenizer)
        for number, block in enumerate(
            tokenize_into_blocks(texts, tokenizer, block_length, self._num_workers), start=1
        ):
            tokens = parse_token_ids(block, f"{self.source.name}, block {number}", "the text", task.model.vocab_size)
            example = task.encode_block(tokens)
            if example is not None:
                yield example

    def _read_text_file(self, is_selected: Iterator[bool], path: Path) -> Iterator[str]:
        """Yield a file's text in pieces, and count its lines."""
        has_unfinished_line = False
        pieces = read_text_chunks(path, self.task.config.data.encoding, self._remarks)
        for piece in pieces if self.selection is None else select_lines(pieces, is_selected):
            self.source_counts["line"] += piece.count("\n")
            has_unfinished_line = not piece.endswith("\n")
            yield piece
        if has_unfinished_line:
            self.source_counts["line"] += 1

    def _join_rows(self) -> Iterator[str]:
        """Yield each row's text with a newline at its end, for `data.join`."""
        for where, values in self._read_rows():
            if "text" not in values:
                raise ConfigError(f"{where} has no text to join. Set data.columns.text=NAME, or data.join=false.")
            yield as_text(values["text"], where, "text").removesuffix("\n") + "\n"

    def _show_progress(self, examples: Iterator[Example]) -> Iterator[Example]:
        for count, example in enumerate(examples, start=1):
            if count % _PROGRESS_EVERY_EXAMPLES == 0:
                self.display.update_phase(f"{count:,} rows")
            yield example

    def _check_has_labels(self, examples: ExampleTable) -> None:
        setting = f"{self.key}: {self.source.name}"
        if isinstance(self.task, RowPredictor) and not examples.label_counts.any():
            raise ConfigError(f"{setting} has no row that the model can be run on. Check the file and data.columns.")
        if self.selection is not None and not examples.label_counts.any() and not examples.truncated_count:
            raise ConfigError(
                f"{setting} has nothing to predict in the {self.selection.sum():,} of its {len(self.selection):,} rows "
                "or lines that go to this split. Check the data, or change data.eval_split or seed."
            )
        reasons = [note for note in self.notes if note.text.startswith(_DROPPED) and EMPTY_REASON not in note.text]
        if not len(examples) and reasons:
            raise ConfigError(
                f"{setting} has nothing to learn from, since every row was dropped, for the reasons above."
            )
        if not examples.token_counts.any():
            raise ConfigError(
                f"{setting} is empty, or has no row with both an input and a label. "
                "Name a file that holds text or rows, and check task and data.columns. Evaluation needs labels too."
            )
        if not examples.label_counts.any():
            raise ConfigError(
                f"{setting} has no token to predict: within data.max_length={self.options.max_length}, every row is a "
                "single token, or has no label or answer. Check the rows and data.max_length."
            )

    def _summarize(self, examples: ExampleTable) -> str:
        """Return a line such as "2,048 rows, 90,112 tokens, 3 truncated"."""
        facts = [plural(len(examples), "row"), f"{int(examples.token_counts.sum()):,} tokens"]
        if examples.truncated_count:
            facts.append(f"{examples.truncated_count:,} truncated")
        num_unlabelled = int((examples.label_counts == 0).sum())
        if num_unlabelled:
            facts.append(f"{num_unlabelled:,} with nothing to predict")

        paths = self.source.paths
        if paths and str(paths[0]) != self.source.name:
            # An image is shown with the folders of its split and its class.
            depth = 3 if self.source.kind is DataKind.IMAGES else 1
            files = "/".join(paths[0].parts[-depth:])
            if len(paths) > 1:
                files += f" and {len(paths) - 1:,} more files"
            facts.append(f"from {files}")
        return ", ".join(facts)

    def _show_remarks(self, remarks: list[str]) -> None:
        """Show the first few remarks and the ignored columns, and warn of all that report dropped data."""
        for index, remark in enumerate(remarks):
            if remark.startswith(_DROPPED):
                self.display.warn(f"{self.key}: {remark}")
            elif index < _MAX_REMARKS_SHOWN or remark.startswith(IGNORED):
                self.display.info(f"{self.key}: {remark}")


def _fingerprint_tokenizer(tokenizer: Any) -> str | None:
    """Return a fingerprint of all that decides a tokenizer's output, or None if it is no tokenizer."""
    if not hasattr(tokenizer, "get_vocab"):
        return None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    definition = tokenizer.get_vocab() if backend is None else backend.to_str()
    settings = [
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
        tokenizer.truncation_side,
        tokenizer.model_input_names,
    ]
    languages = [getattr(tokenizer, "src_lang", None), getattr(tokenizer, "tgt_lang", None)]
    return fingerprint(type(tokenizer).__name__, definition, settings, languages, transformers.__version__)
