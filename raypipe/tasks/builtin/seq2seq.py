"""`task=seq2seq`: from a source to a target, given as text or as token ids."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from raypipe.config import Config
from raypipe.data.cells import as_text, is_missing
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.files import DataKind
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.long_texts import shorten_text
from raypipe.data.notes import Note
from raypipe.data.roles import Row, RowFormat
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.tasks.base import EvalOutput, Scores
from raypipe.tasks.common.encoder_decoder import EncoderDecoderTask
from raypipe.tasks.common.generation_scores import score_generations
from raypipe.tasks.common.languages import (
    LANGUAGE_KEYS,
    describe_missing_languages,
    force_target_language,
    has_language_codes,
    set_language,
)
from raypipe.tasks.common.token_task import length_through_last, parse_token_ids, trim_sequence
from raypipe.tasks.hub_task import Columns, EncodeOptions, TaskInputs

SOURCE_ROLE = "source|input|document|article|text|prompt|question|dialogue|src"
_LANGUAGE_CODES = Note("Giving {count} the codes of the named languages.", "row", is_correction=True, is_shown=False)


class Seq2SeqTask(EncoderDecoderTask):
    """Trains an encoder-decoder on pairs of a source and a target, as for translation or summarization."""

    row_formats: ClassVar[Sequence[RowFormat]] = (
        RowFormat.parse("input_ids", "labels", optional=["attention_mask", "decoder_input_ids"]),
        RowFormat.parse("source=instruction", "target|output|response", optional=["input|context"]),
        RowFormat.parse(SOURCE_ROLE, "target|output|summary|highlights|completion|answer|tgt", by_elimination=True),
    )
    columns = dict.fromkeys(("input_ids", "attention_mask", "decoder_input_ids", "labels"), np.int32)
    data_kinds: ClassVar[Sequence[DataKind]] = (DataKind.ROWS,)
    task_settings = (
        "data.pack",
        "data.prefix",
        "data.source_lang",
        "data.target_lang",
        "data.max_target_length",
        "label_smoothing",
        "generate",
    )
    reports_accuracy = False

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        tokenizer = inputs.processor
        self._languages = {key: set_language(tokenizer, config, key) for key in LANGUAGE_KEYS}
        if self._languages["data.target_lang"]:
            self.generation_settings = force_target_language(tokenizer, config)

    def inspect_model(self, skeleton: Any, processor: Any | None) -> None:
        """Also force the target language in the generation config that is exported."""
        super().inspect_model(skeleton, processor)
        vars(skeleton.generation_config).update(self.generation_settings)

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Also remark on a language that the tokenizer supplied."""
        for key, language in self._languages.items():
            if language != self.config.get(key):
                remarks.append(f"{key} is taken to be {language}, with which the tokenizer was saved.")
        return super().read_rows(source, remarks)

    def cache_key(self) -> Any:
        """Add the languages, since a tokenizer with none chosen looks like one that was saved with its default."""
        return [super().cache_key(), self._languages]

    def assumed_targets(self, length: int) -> int:
        """Return `data.max_target_length`, or else assume a target as long as the source."""
        return self.config.data.max_target_length or length

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the example for a row of token ids, or for a row whose source and target are not blank."""
        if "input_ids" in row.values:
            yield self._build_example(self.parse_token_columns(row), row, options.max_length)
            return
        target = as_text(row.values.get("target"), row.where, "target")
        source = self.read_source(row, options)
        if source is None or not target.strip():
            return
        columns, full_source_length = self.tokenize(row.where, options.tokenizer, options.max_length, source)
        labels, full_target_length = self._tokenize_target(target, options.tokenizer)
        target_row = Row(row.where, {"labels": labels})
        example = self._build_example({"input_ids": columns["input_ids"]}, target_row, options.max_length)
        yield example._replace(
            truncated=full_source_length > example.length or full_target_length > len(labels),
            untruncated=(full_source_length, full_target_length),
            metadata=None if options.is_training else _generation_metadata(row, source, target),
        )

    def read_source(self, row: Row, options: EncodeOptions) -> str | None:
        """Return the text that the encoder reads, or None if the row's source is blank."""
        source = as_text(row.values.get("source"), row.where, "source")
        options.notes.add(_LANGUAGE_CODES, row.where, any(map(self.config.get, LANGUAGE_KEYS)))
        extra_input = as_text(row.values.get("input"), row.where, "input")
        if extra_input.strip():
            source = f"{source}\n\n{extra_input}"
        if not source.strip():
            return None
        missing_keys = [key for key, language in self._languages.items() if language is None]
        if missing_keys and has_language_codes(options.tokenizer):
            raise ConfigError(describe_missing_languages(options.tokenizer, self.config, missing_keys))
        return (self.config.data.prefix or "") + source

    def generates(self, examples: ExampleTable) -> bool:
        """Follow the `generate` setting. By default, generate if the rows were given as text."""
        if self.config.generate is None:
            return examples.has_metadata
        return bool(self.config.generate)

    def load_prompts(self, examples: ExampleTable, indices: Array) -> list[Array]:
        """Return each example's source without its padding."""
        prompts = []
        for index in indices:
            columns = examples.read_example(index, ("input_ids", "attention_mask"))
            attention_mask = columns.get("attention_mask", np.ones_like(columns["input_ids"]))
            prompts.append(columns["input_ids"][attention_mask == 1])
        return prompts

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return the perplexity and, if text was generated, how well it matches the targets."""
        scores = super().compute_scores(examples, eval_output, tokenizer)
        if not eval_output.generated:
            return scores
        prompts = self.load_prompts(examples, np.arange(len(examples)))
        targets = [examples.read_example(index, ["labels"])["labels"] for index in range(len(examples))]
        generated = score_generations(self.config, examples, eval_output, tokenizer, prompts=prompts, targets=targets)
        return Scores(scores.metrics | generated.metrics, generated.files)

    def _tokenize_target(self, target: str, tokenizer: Any) -> tuple[list[int], int]:
        """Return the target's ids, truncated by the tokenizer, and their number before truncation."""
        limit = self.config.data.max_target_length or self.model.max_positions
        target, omitted_tokens = shorten_text(target, tokenizer, limit, tokenizer.truncation_side)
        ids = tokenizer(text_target=target, verbose=False)["input_ids"]
        full_length = len(ids) + omitted_tokens
        max_length = self._clip_target_length(full_length)
        if full_length > max_length:
            ids = tokenizer(text_target=target, truncation=True, max_length=max_length)["input_ids"]
        return ids, full_length

    def _build_example(self, source_columns: Columns, target_row: Row, max_length: int | None) -> Example:
        """Truncate both sides, and join them into an example. `target_row` holds the `labels`."""
        source = trim_sequence(source_columns, max_length)
        labels, decoder_input_ids = self._parse_target(target_row)
        target_length = self._clip_target_length(len(labels))
        target_columns = {"labels": labels[:target_length], "decoder_input_ids": decoder_input_ids[:target_length]}
        num_labels = int((target_columns["labels"] != IGNORE_INDEX).sum())
        return Example(
            columns=source.columns | target_columns,
            length=source.length,
            target_count=target_length,
            token_count=source.num_real_tokens + num_labels,
            label_count=num_labels,
            truncated=source.was_truncated or len(labels) > target_length,
            untruncated=(source.full_length, len(labels)),
        )

    def _parse_target(self, row: Row) -> tuple[Array, Array]:
        """Return the labels and the decoder's inputs, through the last label that is not -100.

        A target with no such label becomes a single ignored token.
        """
        where, values = row
        vocab_size = self.target_vocab_size
        labels = parse_token_ids(values["labels"], where, "labels", vocab_size, allow_ignored=True)
        length = length_through_last(labels != IGNORE_INDEX)
        if length == 0:
            return np.full(1, IGNORE_INDEX), np.full(1, self.pad_id)
        if is_missing(values.get("decoder_input_ids")):
            return labels[:length], self.shift_right(labels[:length])
        decoder_ids = parse_token_ids(values["decoder_input_ids"], where, "decoder_input_ids", vocab_size)
        if len(decoder_ids) != len(labels):
            raise ConfigError(f"{where} has {len(labels)} labels but {len(decoder_ids)} decoder_input_ids. Match them.")
        return labels[:length], decoder_ids[:length]

    def _clip_target_length(self, length: int) -> int:
        """Limit `length` to `data.max_target_length` and to the model's positions."""
        return min(length, self.config.data.max_target_length or length, self.model.max_positions or length)


def _generation_metadata(row: Row, source: str, target: str) -> dict[str, Any]:
    """Return what generated text is scored against. A preset may add further references, a group or a number."""
    metadata = {"input": source, "references": [target.strip()]}
    for key in ("references", "group", "label"):
        if key in row.values:
            metadata[key] = row.values[key]
    return metadata
