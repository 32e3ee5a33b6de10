"""`task=token_classification`: a tag for each word, as in finding named entities or parts of speech.

A word's tag is learnt and predicted at its first token. A long row is cut into overlapping windows, each of which is
one example, and scoring gathers the windows of each row again.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING

from raypipe.config import Config
from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_text, is_missing, parse_list
from raypipe.data.datasets import get_class_lists
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.notes import Note
from raypipe.data.roles import Row, RowFormat
from raypipe.data.sources import DataSource
from raypipe.data.tagged_rows import TAGS_ROLE, WORDS_ROLE, TaggedRowReader
from raypipe.errors import ConfigError
from raypipe.messages import first_few, plural
from raypipe.metrics.entities import OUTSIDE, compute_entity_metrics, find_odd_tags, marks_entities
from raypipe.metrics.labels import NO_CLASS, compute_class_metrics
from raypipe.models.hub import HubSource
from raypipe.ops.cross_entropy import LossOutput, LossWeight, cross_entropy
from raypipe.tasks.base import EvalOutput, MicroBatch, Scores
from raypipe.tasks.common.class_labels import choose_labels, configure_head
from raypipe.tasks.common.decoding import decode_stretch
from raypipe.tasks.common.token_task import OPTIONAL_INPUTS, TOKEN_INPUTS, TokenTask, trim_sequence
from raypipe.tasks.common.word_windows import NO_POSITION, WordTokenizer, add_prefix_space
from raypipe.tasks.hub_task import Columns, EncodeOptions, TaskInputs

_NO_TOKENS = Note(
    "The tokenizer makes nothing of {count}, first in {where}. Such a word is not learnt, and is predicted as O.",
    "word",
    is_warning=True,
)
_WINDOWS = Note("Cut {count} into overlapping windows, first {where}.", "long row")


class TokenClassificationTask(TokenTask):
    """Trains a head with one output for each tag at every token, by cross-entropy."""

    model_classes = MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
    row_formats: ClassVar[Sequence[RowFormat]] = (
        RowFormat.parse("input_ids", "labels", optional=OPTIONAL_INPUTS),
        RowFormat.parse(WORDS_ROLE, TAGS_ROLE, by_elimination=True),
        RowFormat.parse("tokens=text|sentence", TAGS_ROLE),
    )
    columns = dict.fromkeys((*TOKEN_INPUTS, "labels"), np.int32)
    task_settings = ("num_labels", "data.labels", "label_smoothing", "doc_stride")
    peft_type = "TOKEN_CLS"
    classifies = True
    ignores_padding = True

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        self.labels = choose_labels(self, inputs, _list_tags, allows_unknown=True)
        self.model = configure_head(self.model, self.labels.names, problem_type=None)
        self._odd_tags = [] if self.labels.are_user_given else find_odd_tags(self.labels.names)
        self._word_tokenizer = None if inputs.processor is None else WordTokenizer.of(inputs.processor)

    @staticmethod
    def load_processor(model: HubSource, config: Config) -> Any | None:
        """Load the tokenizer, set up for words that are split already."""
        tokenizer = model.load_tokenizer()
        add_prefix_space(tokenizer)
        return tokenizer

    def assumed_targets(self, length: int) -> int:
        """Assume a tag at every token."""
        return length

    def cache_key(self) -> Any:
        """Add the tags, and the overlap of the windows."""
        return [super().cache_key(), self.labels.names, self.labels.are_user_given, self.config.doc_stride]

    def fingerprint_linked_files(self, source: DataSource) -> Any:
        """Return the names that a data set keeps apart from its numbered tags."""
        return get_class_lists(source)

    # From rows to examples.

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Read sentences from CoNLL files or from rows."""
        return TaggedRowReader(self.config, self.row_formats).read_rows(source, remarks)

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield one example for a row of token ids, or one for each window of a row of words."""
        tags = _list_tags(row)
        if not tags:
            return
        labels, names = self._encode_tags(tags, row.where, options.is_training)
        for tag in self._odd_tags if options.is_training else ():
            text = (
                f"The tag {tag!r:.40} of {{count}}, first in {{where}}, lacks the B- or I- that most tags have. "
                "If it is a mistake or a header, correct it. If not, list the tags in data.labels."
            )
            options.notes.add(Note(text, "word", is_warning=True), row.where, names.count(tag))
        if "input_ids" in row.values:
            yield self.encode_token_ids(row, labels, {"tags": names}, options)
        else:
            yield from self.encode_words(row, labels, {"tokens": row.values["tokens"], "tags": names}, options)

    def _encode_tags(self, tags: list[Any], where: str, is_training: bool) -> tuple[Array, list[str | None]]:
        """Return each tag's index and its name. One that is to be ignored has no name.

        In evaluation, a tag that the model lacks has no index. It keeps its name, and so counts against the scores.
        """
        labels = []
        names: list[str | None] = []
        for tag in tags:
            if is_training or not self.labels.is_unknown_name(tag):
                labels.append(self.labels.index(tag, where))
                names.append(None if labels[-1] == IGNORE_INDEX else self.labels.names[labels[-1]])
                continue
            labels.append(IGNORE_INDEX)
            names.append(as_text(tag, where, "tags").strip())
        return np.array(labels), names

    def combine_examples(self, examples: Iterator[Example], options: EncodeOptions) -> Iterator[Example]:
        """Pass the examples on, and give one warning of all the tags that the model lacks."""
        known = {None, *self.labels.names}
        unknown_counts: Counter[str] = Counter()
        first_where = ""
        for example in examples:
            metadata = example.metadata or {}
            unknown_counts.update(tag for tag in metadata.get("tags", ()) if tag not in known)
            if unknown_counts and not first_where:
                first_where = metadata["where"]
            yield example
        text = (
            f"The model has no tag {first_few(sorted(unknown_counts), 12)}. The data gives those to {{count}}, first "
            "in {where}, which count as errors in the scores, but not in eval_loss. If the model's tags "
            f"({first_few(self.labels.names, 12)}) only have other names in the data, list those in order in "
            "data.labels."
        )
        options.notes.add(Note(text, "word", is_warning=True), first_where, unknown_counts.total())

    def encode_words(
        self, row: Row, labels: Array, row_metadata: dict[str, Any], options: EncodeOptions
    ) -> Iterator[Example]:
        """Yield an example for each window of the row's `tokens`. Only the first has `row_metadata`."""
        tokenizer = self.require_tokenizer(options.tokenizer)
        assert self._word_tokenizer is not None
        pieces = self._word_tokenizer.tokenize(row.values["tokens"], tokenizer)
        windows = self._word_tokenizer.make_windows(pieces, options.max_length, self.config.doc_stride)
        options.notes.add(_NO_TOKENS, row.where, pieces.count([]))
        options.notes.add(_WINDOWS, row.where, len(windows) > 1)
        full_length = sum(map(len, pieces)) + len(self._word_tokenizer.prefix) + len(self._word_tokenizer.suffix)

        for number, window in enumerate(windows):
            input_ids = window.input_ids if len(window.input_ids) else np.array([self.pad_id])
            columns = self.parse_token_columns(Row(row.where, {"input_ids": input_ids}))
            has_token = window.positions != NO_POSITION
            columns["labels"] = np.full(len(input_ids), IGNORE_INDEX)
            columns["labels"][window.positions[has_token]] = labels[window.words][has_token]
            metadata = {"positions": window.positions.tolist()} | (row_metadata if number == 0 else {})
            example = _make_example(columns, len(input_ids), None if options.is_training else metadata)
            yield example._replace(untruncated=(max(full_length, 1), example.target_count))

    def encode_token_ids(
        self, row: Row, labels: Array, row_metadata: dict[str, Any], options: EncodeOptions
    ) -> Example:
        """Return the example of a tokenized row. Each of its tokens counts as a word."""
        columns = self.parse_token_columns(row)
        if len(labels) != len(columns["input_ids"]):
            raise ConfigError(
                f"{row.where} has {len(columns['input_ids'])} input_ids but {plural(len(labels), 'label')}. Give one "
                f"for each token, with {IGNORE_INDEX} for those that begin no word."
            )
        sequence = trim_sequence(columns | {"labels": labels}, options.max_length)
        positions = np.arange(len(labels))
        positions[sequence.length if sequence.num_real_tokens else 0 :] = NO_POSITION
        metadata = None if options.is_training else {"positions": positions.tolist()} | row_metadata
        example = _make_example(sequence.columns, sequence.num_real_tokens, metadata)
        return example._replace(
            truncated=sequence.was_truncated, untruncated=(sequence.full_length, example.target_count)
        )

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return the text, with each tag after the token at which it is learnt."""
        columns = examples.read_example(index, self.columns)
        input_ids, labels = columns["input_ids"].tolist(), columns["labels"]
        ends = (np.flatnonzero(labels != IGNORE_INDEX) + 1).tolist()
        spans = []
        for start, end in pairwise([0, *ends]):
            spans.append(TextSpan(decode_stretch(input_ids, start, end, tokenizer)))
            spans.append(TextSpan(self.labels.names[labels[end - 1]], is_learnt=True))
        return [*spans, TextSpan(decode_stretch(input_ids, max(ends, default=0), len(input_ids), tokenizer))]

    # The loss.

    def dummy_labels(self, input_ids: Array, shape: BatchShape) -> Columns:
        """Return tags that alternate between 0 and 1. The last token, which may be padding, has none."""
        labels = np.indices(input_ids.shape)[1] % 2
        labels[:, max(shape.length - 1, 1) :] = IGNORE_INDEX
        return {"labels": labels}

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        """Return a label for each token."""
        labels = torch.full_like(batch.inputs["input_ids"], IGNORE_INDEX)
        labels.view(-1)[batch.labels["positions"]] = batch.labels["targets"]
        return labels

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return the cross-entropy, summed over the words.

        In evaluation, `outputs` has the shape (rows, 2, length): each token's likeliest tag, then its probability.
        """
        positions, targets = labels["positions"], labels["targets"]
        loss = cross_entropy(prediction, positions, targets, loss_weight, self.label_smoothing, count_correct=True)
        if loss_weight is not None:
            return loss
        probabilities = prediction.float().softmax(2).amax(2)
        return loss._replace(outputs=torch.stack([prediction.argmax(2).float(), probabilities], dim=1))

    # Evaluation.

    def gather_tags(self, windows: Sequence[tuple[Any, Array]]) -> tuple[list[str], list[float | None]]:
        """Return the tag of each word of a row and its probability, given the metadata and output of each window."""
        tags = []
        probabilities: list[float | None] = []
        for metadata, output in windows:
            for position in metadata["positions"]:
                has_token = position != NO_POSITION
                tags.append(self.labels.names[int(output[0, position])] if has_token else OUTSIDE)
                probabilities.append(float(output[1, position]) if has_token else None)
        return tags, probabilities

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return the accuracy over the words, and the scores of the entities if the tags mark any."""
        all_metadata = examples.read_metadata()
        first_windows = [index for index, metadata in enumerate(all_metadata) if "tags" in metadata]
        lines = []
        for first, end in pairwise([*first_windows, len(all_metadata)]):
            predicted, _ = self.gather_tags([(all_metadata[i], eval_output.outputs[i]) for i in range(first, end)])
            metadata = all_metadata[first] | {"prediction": predicted}
            scored = [index for index, tag in enumerate(metadata["tags"]) if tag is not None]
            line = {"where": metadata["where"]}
            for key in ("tokens", "tags", "prediction"):
                if key in metadata:
                    line[key] = [metadata[key][index] for index in scored]
            lines.append(line)
        metrics = self._score_tags([line["prediction"] for line in lines], [line["tags"] for line in lines])
        return Scores(metrics, {".jsonl": lines})

    def _score_tags(self, predictions: list[list[str]], references: list[list[str]]) -> dict[str, float]:
        names = dict.fromkeys(chain(self.labels.names, *references))
        numbers = {name: number for number, name in enumerate(names)}
        predicted = [numbers.get(tag, NO_CLASS) for tag in chain.from_iterable(predictions)]
        actual = [numbers[tag] for tag in chain.from_iterable(references)]
        word_metrics = compute_class_metrics(predicted, actual, len(numbers))
        if marks_entities(self.labels.names):
            return compute_entity_metrics(predictions, references) | {"acc": word_metrics["acc"]}
        return {"acc": word_metrics["acc"], "f1": word_metrics["f1"]}


def _list_tags(row: Row) -> list[Any]:
    """Return the tags of a row of words, or the labels of a tokenized one."""
    if "input_ids" not in row.values:
        return row.values["tags"] or []
    cell = row.values["labels"]
    labels = [] if is_missing(cell) else parse_list(cell, row.where, "labels")
    if labels is None or any(map(is_missing, labels)):
        raise ConfigError(
            f"{row.where}: labels should be a list with a number for each token, such as [{IGNORE_INDEX}, 0, 3], not "
            f"{cell!r:.40}. For one label in each row, use task=classification."
        )
    return labels


def _make_example(columns: Columns, token_count: int, metadata: dict[str, Any] | None) -> Example:
    label_count = int((columns["labels"] != IGNORE_INDEX).sum())
    length = len(columns["input_ids"])
    return Example(columns, length, max(label_count, 1), token_count, label_count, metadata=metadata)
