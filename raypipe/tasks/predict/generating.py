"""Predicting by generating text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from raypipe.config import Config
from raypipe.data.cells import as_text
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.long_texts import shorten_text
from raypipe.data.notes import Note
from raypipe.data.roles import Row, RowFormat
from raypipe.tasks.builtin.causal_lm import CausalLMTask, find_prompt
from raypipe.tasks.builtin.seq2seq import SOURCE_ROLE, Seq2SeqTask
from raypipe.tasks.chat.conversation import Conversation
from raypipe.tasks.chat.layouts import (
    CONTEXT_ROLES,
    INPUT_ROLE,
    MESSAGES_ROLE,
    PROMPT_ROLE,
    read_prompt,
    unwrap_request,
)
from raypipe.tasks.common.language_model import TEXT_ROLE
from raypipe.tasks.common.token_task import trim_sequence
from raypipe.tasks.hub_task import EncodeOptions, TaskInputs
from raypipe.tasks.predict.base import ExampleResult, PredictionLine, RowPredictor, make_input_example

TOO_LONG = Note(
    "Predicting null for {count} too long for the model or for data.eval_max_length, first {where}.",
    "prompt",
    is_warning=True,
)
_PLAIN_PROMPT = Note(
    "Continuing {count} as plain text, first {where}. To ask through the chat template, set data.as_chat=true.",
    "prompt",
    is_warning=True,
)


class GeneratingPredictor(RowPredictor):
    """Predicts the text that the model generates from a row's one example."""

    _stop_ids: Sequence[int] = ()

    def inspect_model(self, skeleton: Any, processor: Any | None) -> None:
        """Also find the tokens at which generation stops."""
        super().inspect_model(skeleton, processor)
        known = skeleton.generation_config.eos_token_id
        self._stop_ids = [known] if isinstance(known, int) else list(known or ())

    def generates(self, examples: ExampleTable) -> bool:
        """Return True."""
        return True

    def load_prompts(self, examples: ExampleTable, indices: Array) -> list[Array]:
        """Return each example's tokens."""
        return [examples.read_example(index, ["input_ids"])["input_ids"] for index in indices]

    def make_line(self, results: Sequence[ExampleResult], tokenizer: Any) -> PredictionLine:
        """Return the text, its tokens, and whether the model stopped or reached the limit."""
        tokens = results[0].output.tolist()
        text = " ".join(map(str, tokens)) if tokenizer is None else self.decode(tokens, tokenizer).strip()
        return {
            "prediction": text,
            "finish_reason": "stop" if tokens[-1] in self._stop_ids else "length",
            "tokens": tokens,
        }

    def decode(self, tokens: list[int], tokenizer: Any) -> str:
        """Return generated tokens as text, without the special ones."""
        return str(tokenizer.decode(tokens, skip_special_tokens=True))


class CausalPredictor(GeneratingPredictor, CausalLMTask):
    """Answers a chat, or continues a text. A prompt is never truncated, since its end says what is asked."""

    row_formats: ClassVar[Sequence[RowFormat]] = (
        replace(RowFormat.parse("input_ids|prompt_ids", optional=["attention_mask", "labels"]), is_suggested=False),
        RowFormat.parse(MESSAGES_ROLE, optional=CONTEXT_ROLES),
        RowFormat.parse(PROMPT_ROLE, optional=[*CONTEXT_ROLES, INPUT_ROLE]),
        replace(RowFormat.parse(TEXT_ROLE), is_suggested=False),
        RowFormat.parse("prompt=user|input", optional=CONTEXT_ROLES),
        RowFormat.parse("messages=chosen", optional=CONTEXT_ROLES),
        RowFormat.parse("prompt", optional=CONTEXT_ROLES, by_elimination=True),
    )
    _max_prompt_length: int | None = None

    def inspect_model(self, skeleton: Any, processor: Any | None) -> None:
        """Also find the longest prompt that leaves room for an answer."""
        super().inspect_model(skeleton, processor)
        positions = self.model.usable_positions(skeleton)
        self._max_prompt_length = self.config.data.eval_max_length or (positions and positions - 1)

    def cache_key(self) -> Any:
        """Add the limit of a prompt."""
        return [super().cache_key(), self._max_prompt_length]

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the tokens after which the answer is generated."""
        omitted_tokens = 0
        if "input_ids" in row.values:
            ids = find_prompt(self.parse_token_columns(row, with_labels=True))
        else:
            ids, omitted_tokens = self._tokenize_prompt(row, options)
        if omitted_tokens or len(ids) > (self._max_prompt_length or len(ids)):
            options.notes.drop(TOO_LONG, row.where)
        elif len(ids):
            yield make_input_example(ids)

    def _tokenize_prompt(self, row: Row, options: EncodeOptions) -> tuple[Array, int]:
        """Return the ids of the row's prompt, or none if it is blank, and how many more a very long one has."""
        dialogues = self.get_dialogues(options)
        if "text" in row.values:
            row = Row(row.where, {"prompt": as_text(row.values["text"], row.where, "text"), "is_from_arrow": False})
        prompt = read_prompt(unwrap_request(row), dialogues.reads_as_chat(row), options.notes)
        prefix: list[int] = []
        if isinstance(prompt, Conversation):
            text = dialogues.require_template(row.where).render_prompt(
                prompt, options.tokenizer, row.where, options.notes
            )
        else:
            text, prefix = prompt, dialogues.plain.prefix
            options.notes.add(_PLAIN_PROMPT, row.where, dialogues.chat is not None and self.config.data.as_chat is None)
        if not text.strip():
            return np.zeros(0, int), 0
        kept, omitted_tokens = shorten_text(text, options.tokenizer, self._max_prompt_length)
        tokenizer: Any = options.tokenizer
        ids = tokenizer(kept, add_special_tokens=False, verbose=False)["input_ids"]
        return np.array(ids if ids[: len(prefix)] == prefix else prefix + ids), omitted_tokens


class Seq2SeqPredictor(GeneratingPredictor, Seq2SeqTask):
    """Generates the target of a source. For `denoising` that is the whole text, given one with masks."""

    row_formats: ClassVar[Sequence[RowFormat]] = (
        replace(RowFormat.parse("input_ids", optional=["attention_mask"]), is_suggested=False),
        RowFormat.parse("source=instruction", optional=[INPUT_ROLE]),
        RowFormat.parse(SOURCE_ROLE, by_elimination=True),
    )

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the source's tokens."""
        if "input_ids" in row.values:
            sequence = trim_sequence(self.parse_token_columns(row), options.max_length)
            if sequence.num_real_tokens:
                yield make_input_example(sequence.columns["input_ids"][sequence.is_real], sequence.was_truncated)
            return
        source = self.read_source(row, options)
        if source is not None:
            columns, full_length = self.tokenize(row.where, options.tokenizer, options.max_length, source)
            yield make_input_example(columns["input_ids"], truncated=full_length > len(columns["input_ids"]))


class CorruptionPredictor(Seq2SeqPredictor):
    """Generates what restores a text in which the user has put masks or sentinels."""

    row_formats = (Seq2SeqPredictor.row_formats[0], RowFormat.parse(TEXT_ROLE, by_elimination=True))

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(
            config.with_changes(data=config.data.with_changes(target_lang=config.data.source_lang)), inputs
        )

    def read_source(self, row: Row, options: EncodeOptions) -> str | None:
        """Return the row's text, or None if it is blank."""
        text = as_text(row.values["text"], row.where, "text")
        return text if text.strip() else None

    def decode(self, tokens: list[int], tokenizer: Any) -> str:
        """Keep the sentinels, which say what span each piece of text is for."""
        names = tokenizer.convert_ids_to_tokens(tokens)
        special_ids = set(tokenizer.all_special_ids)
        kept = [
            token for token, name in zip(tokens, names, strict=True) if token not in special_ids or "<extra_id_" in name
        ]
        return str(tokenizer.decode(kept))
