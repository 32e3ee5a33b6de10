"""`task=causal_lm`: next-token prediction on running text, rows of text, the answers of chats, or tokenized rows."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_text
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.notes import Note
from raypipe.data.roles import Row, RowFormat
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores
from raypipe.tasks.chat.dialogues import DIALOGUE_SETTINGS, DialogueEncoder, load_chat_tokenizer
from raypipe.tasks.chat.encoding import EncodedDialogue
from raypipe.tasks.chat.layouts import (
    DIALOGUE_FORMATS,
    LATE_FORMATS,
    LONE_MESSAGE_FORMAT,
    is_marked_bad,
    read_dialogue,
    refuse_lone_message,
)
from raypipe.tasks.common.decoding import decode_spans
from raypipe.tasks.common.generation_scores import score_generations
from raypipe.tasks.common.language_model import TEXT_ROLE, LanguageModelTask, packed_position_ids
from raypipe.tasks.common.token_task import trim_sequence
from raypipe.tasks.hub_task import Columns, EncodeOptions

CUT_ANSWER = Note(
    "The maximum length cuts off some of the answers of {count}, first {where}, so their stop tokens are not learnt. "
    "To keep them, raise data.max_length if the model allows it, or divide those rows.",
    "row",
    is_warning=True,
)


class CausalLMTask(LanguageModelTask):
    """Predicts each labelled token from the tokens before it.

    An example's labels are aligned with its inputs, as in transformers. They are shifted when it is collated.
    """

    model_classes = MODEL_FOR_CAUSAL_LM_MAPPING
    row_formats: ClassVar[Sequence[RowFormat]] = (
        RowFormat.parse("input_ids", optional=["attention_mask", "labels"]),
        *DIALOGUE_FORMATS,
        RowFormat.parse("text"),
        LONE_MESSAGE_FORMAT,
        RowFormat.parse(TEXT_ROLE),
        *LATE_FORMATS,
    )
    columns = dict.fromkeys(("input_ids", "attention_mask", "labels"), np.int32)
    task_settings = (*LanguageModelTask.task_settings, "generate", *DIALOGUE_SETTINGS)
    causal_input = "input_ids"
    peft_type = "CAUSAL_LM"
    reports_accuracy = False
    default_block_length = 1024

    load_processor = staticmethod(load_chat_tokenizer)

    _dialogues: DialogueEncoder | None = None
    """None if the model has no tokenizer."""

    def inspect_model(self, skeleton: Any, processor: Any | None) -> None:
        """Find out how the template ends an answer, and make the model's generation stop there."""
        if processor is not None:
            self._dialogues = DialogueEncoder.probe(
                self.config, getattr(skeleton, "generation_config", None), processor
            )

    @property
    def _token_columns(self) -> list[str]:
        return [name for name in CausalLMTask.columns if name in self.columns]

    def get_dialogues(self, options: EncodeOptions) -> DialogueEncoder:
        """Return the encoder of texts and chats, or raise `ConfigError` if the model has no tokenizer."""
        self.require_tokenizer(options.tokenizer)
        assert self._dialogues is not None
        return self._dialogues

    def cache_key(self) -> Any:
        """Return the model's limits, and what is known of its stop tokens."""
        return [super().cache_key(), self._dialogues and self._dialogues.cache_key()]

    @property
    def model_kwargs(self) -> dict[str, Any]:
        """Training and scoring need no key-value cache."""
        return {"use_cache": False}

    def assumed_targets(self, length: int) -> int:
        """Count every token but the first."""
        return length - 1

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the example for a row of text, of token ids, of messages, or of a prompt and a completion."""
        metadata = None
        dialogue = None
        omitted_tokens = omitted_labels = 0
        if "text" in row.values:
            input_ids, omitted_tokens = self._encode_text(row, options)
            omitted_labels = omitted_tokens
            row = Row(row.where, {"input_ids": input_ids})
        elif "input_ids" not in row.values:
            dialogue = self._encode_dialogue(row, options)
            if dialogue is None:
                return
            omitted_tokens, omitted_labels = dialogue.omitted
            row = Row(row.where, {"input_ids": dialogue.input_ids, "labels": dialogue.labels})
            if not options.is_training:
                metadata = _generation_metadata(dialogue, options.max_length)

        columns = self.parse_token_columns(row, with_labels=True)
        sequence = trim_sequence(columns, options.max_length)
        num_targets = _count_targets(sequence.columns)
        all_targets = _count_targets(columns) + omitted_labels
        options.notes.add(CUT_ANSWER, row.where, dialogue is not None and num_targets < all_targets)
        yield Example(
            columns=sequence.columns,
            length=sequence.length,
            target_count=num_targets,
            token_count=sequence.num_real_tokens,
            label_count=num_targets,
            truncated=sequence.was_truncated,
            untruncated=(sequence.full_length + omitted_tokens, all_targets),
            metadata=metadata,
        )

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return the text, with the tokens that are predicted marked."""
        columns = examples.read_example(index, self._token_columns)
        labels = np.append(IGNORE_INDEX, _aligned_labels(columns)[1:])  # nothing predicts the first token
        return decode_spans(columns["input_ids"], labels, tokenizer)

    def encode_block(self, tokens: Array) -> Example | None:
        """Return an example in which every token but the first is predicted."""
        length = len(tokens)
        if length == 1:
            return None
        return Example(
            columns={"input_ids": tokens},
            length=length,
            target_count=length - 1,
            token_count=length,
            label_count=length - 1,
        )

    def load_sequence(self, examples: ExampleTable, index: int, options: CollateOptions) -> Columns:
        """Return one example with its labels shifted, so that each position's label is the next token."""
        columns = super().load_sequence(examples, index, options)
        if options.labelled:
            columns["labels"] = np.append(_aligned_labels(columns)[1:], IGNORE_INDEX)
        return columns

    def packing_inputs(self, sequence_ids: Array, decoder_sequence_ids: Array) -> dict[str, Array]:
        """Return only positions. Where they restart, transformers begins a sequence, and keeps any sliding window."""
        return {"position_ids": packed_position_ids(sequence_ids)}

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return a micro-batch of random tokens. If it is packed, `padded` makes a row's positions restart."""
        micro_batch = super().dummy_batch(shape, padded)
        if self.config.data.pack and padded:
            micro_batch.inputs["position_ids"][-1, -1] = 0
        return micro_batch

    def dummy_labels(self, input_ids: Array, shape: BatchShape) -> Columns:
        """Return shifted labels for the first `shape.targets` positions of each row."""
        labels = np.where(np.arange(shape.length) <= shape.targets, input_ids, IGNORE_INDEX)
        return {"labels": np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE_INDEX)}

    def generates(self, examples: ExampleTable) -> bool:
        """Generate only if the `generate` setting asks for it."""
        return bool(self.config.generate)

    def load_prompts(self, examples: ExampleTable, indices: Array) -> list[Array]:
        """Return the tokens before each example's last answer."""
        prompts = []
        for index in indices:
            prompt, _ = self._split_at_last_answer(examples, index)
            prompts.append(prompt)
        return prompts

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return the perplexity and, if text was generated, how well it matches the last answers."""
        scores = super().compute_scores(examples, eval_output, tokenizer)
        if not eval_output.generated:
            return scores
        generated = self.score_generated(examples, eval_output, tokenizer)
        return Scores(scores.metrics | generated.metrics, generated.files)

    def score_generated(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return how well the generated text matches the last answers, and a line for each example."""
        prompts = []
        answers = []
        for index in range(len(examples)):
            prompt, answer = self._split_at_last_answer(examples, index)
            prompts.append(prompt)
            answers.append(answer)
        return score_generations(self.config, examples, eval_output, tokenizer, prompts=prompts, targets=answers)

    def _encode_text(self, row: Row, options: EncodeOptions) -> tuple[list[int], int]:
        """Return the ids of the row's text, or none if it is blank, and how many a very long one has beyond those."""
        refuse_lone_message(row, options.notes)
        text = as_text(row.values["text"], row.where, "text")
        encoder = self.get_dialogues(options).plain
        if not text.strip():
            return [], 0
        return encoder.encode_text(text, options.tokenizer, options.max_length, row.where, options.notes)

    def _encode_dialogue(self, row: Row, options: EncodeOptions) -> EncodedDialogue | None:
        """Tokenize a chat, or a prompt with its completion. Return None if the row has no answer to learn."""
        dialogues = self.get_dialogues(options)
        if is_marked_bad(row, options.notes):
            return None
        return dialogues.encode(read_dialogue(row, dialogues.reads_as_chat(row), options.notes), row.where, options)

    def _split_at_last_answer(self, examples: ExampleTable, index: int) -> tuple[Array, Array]:
        """Return the ids of an example's prompt and of its last answer. A fully labelled example is all prompt."""
        return _split_columns(examples.read_example(index, self._token_columns))


def find_prompt(columns: Columns) -> Array:
    """Return the real tokens of a row before its last answer, or all of them if its labels mark none."""
    return _split_columns(columns)[0]


def _split_columns(columns: Columns) -> tuple[Array, Array]:
    is_real = columns.get("attention_mask", np.ones(len(columns["input_ids"]))) == 1
    ids = columns["input_ids"][is_real]
    is_labelled = _aligned_labels(columns)[is_real] != IGNORE_INDEX
    start = _find_last_answer(is_labelled)
    return ids[:start], ids[start:][is_labelled[start:]]


def _aligned_labels(columns: Columns) -> Array:
    """Return an example's unshifted labels. If it has none, every token that is not padding is its own label."""
    if "labels" in columns:
        return columns["labels"]
    return np.where(columns.get("attention_mask", True), columns["input_ids"], IGNORE_INDEX)


def _count_targets(columns: Columns) -> int:
    """Count the labels after the first token, which nothing predicts."""
    return int((_aligned_labels(columns)[1:] != IGNORE_INDEX).sum())


def _find_last_answer(is_labelled: Array) -> int:
    """Return the position of the last labelled token that follows an unlabelled one, or else the length."""
    answer_starts = np.flatnonzero(is_labelled[1:] & ~is_labelled[:-1]) + 1
    return int(max(answer_starts, default=len(is_labelled)))


def _generation_metadata(dialogue: EncodedDialogue, max_length: int | None) -> dict[str, Any] | None:
    """Return the texts against which a generated answer is scored.

    If truncation removes the last answer, there is no metadata: an earlier answer is generated, and its tokens serve as
    the reference.
    """
    answer_start = _find_last_answer(dialogue.labels != IGNORE_INDEX)
    if max_length and answer_start >= max_length:
        return None
    return {"input": dialogue.prompt, "references": [dialogue.answer.strip()]}
