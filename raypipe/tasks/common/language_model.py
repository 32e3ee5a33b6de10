"""The base class of the tasks that predict tokens: their loss, blocks of running text, and packing."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from raypipe.data.batching import BatchShape, compute_packed_width, pack_rows
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.files import DataKind
from raypipe.errors import ConfigError
from raypipe.ops.cross_entropy import LossOutput, LossWeight, cross_entropy
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores
from raypipe.tasks.common.token_task import TokenTask, column_names, pad_and_stack
from raypipe.tasks.hub_task import Columns

TEXT_ROLE = "text|content|document|sentence|article"
"""The role `text`, followed by the other column names that may hold it."""
_NO_SEQUENCE = -1
"""The sequence id of the padding in a packed row."""
_MASKED_SCORE = np.float32(-1e9)
_MAX_EXPONENT = 700
"""`math.exp` overflows a little above this."""


class LanguageModelTask(TokenTask):
    """A task whose loss is the cross-entropy over the vocabulary at each labelled position.

    When they are packed, several sequences share one row of a micro-batch. A token's sequence id is then the index of
    its sequence within that row.
    """

    data_kinds: ClassVar[Sequence[DataKind]] = (DataKind.ROWS, DataKind.TEXT)
    task_settings: ClassVar[Sequence[str]] = ("data.pack", "data.join", "label_smoothing")
    lazy_logits = True
    ignores_padding = True
    reports_accuracy = True
    """Whether an evaluation reports the share of tokens that were predicted correctly."""
    default_block_length = 512
    """The default of `data.max_length` for running text, if the model has that many positions."""

    # The loss and the metrics.

    def select_prediction(self, output: Any) -> tuple[Tensor, Tensor | None]:
        """Return the logits, and the weighted router loss of a mixture of experts whose config asks for one."""
        text_config = self.model.config.get_text_config()
        if not getattr(text_config, "output_router_logits", False):
            return output["logits"], None
        coefficient = getattr(text_config, "router_aux_loss_coef", getattr(text_config, "aux_loss_coef", None))
        if coefficient is None or not isinstance(output.get("aux_loss"), Tensor):
            raise ConfigError(
                f"{self.model.model_class.__name__} has a router loss of a kind that raypipe does not train. "
                "Set output_router_logits to false in its config.json."
            )
        return output["logits"], coefficient * output["aux_loss"]

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return the summed cross-entropy. A router loss is trained on, but is left out of the reported total."""
        logits, router_loss = prediction
        count_correct = self.reports_accuracy and loss_weight is None
        targets = labels["targets"]
        loss = cross_entropy(logits, labels["positions"], targets, loss_weight, self.label_smoothing, count_correct)
        if loss.objective is None or router_loss is None:
            return loss
        # The router loss is a mean, so it counts once for each label.
        return loss._replace(objective=loss.objective + router_loss * len(targets) * loss_weight)

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return the perplexity and, if the task reports it, the accuracy."""
        num_labels = int(examples.label_counts.sum())
        mean_loss = eval_output.loss / num_labels
        metrics = {"ppl": math.inf if mean_loss > _MAX_EXPONENT else math.exp(mean_loss)}
        if self.reports_accuracy:
            metrics["acc"] = 100 * eval_output.correct / num_labels
        return Scores(metrics, {})

    # Running text.

    def default_max_length(self, max_positions: int | None, is_running_text: bool) -> int | None:
        """Return at most `default_block_length` for running text, and the model's limit for rows."""
        if is_running_text:
            return min(max_positions or self.default_block_length, self.default_block_length)
        return super().default_max_length(max_positions, is_running_text)

    def block_length(self, max_length: int) -> int:
        """Return how many tokens of running text make one example of at most `max_length` tokens."""
        return max_length

    def encode_block(self, tokens: Array) -> Example | None:
        """Return the example for one block of running text, or None if it has nothing to predict."""
        raise NotImplementedError

    # Packing.

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Load the examples at `indices`, and pad them or pack them."""
        width = compute_packed_width(self.config, examples) if self.config.data.pack else options.packed_width
        if width is None:
            return super().collate(examples, indices, options)
        groups = []
        for members in pack_rows(examples.lengths[indices], width):
            groups.append([self.load_sequence(examples, index, options) for index in indices[members]])
        return self.collate_packed(groups, options)

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return a micro-batch of random tokens. With `data.pack`, it has the inputs of a packed one."""
        if not self.config.data.pack:
            return super().dummy_batch(shape, padded)
        groups = [[sequence] for sequence in self.dummy_sequences(shape, padded=False)]
        return self.collate_packed(groups, CollateOptions())

    def dummy_packed_batch(self, shape: BatchShape) -> MicroBatch:
        """Return a micro-batch of one row, which holds `shape.rows` examples of random tokens."""
        return self.collate_packed([self.dummy_sequences(shape, padded=False)], CollateOptions())

    def collate_packed(self, groups: Sequence[Sequence[Columns]], options: CollateOptions) -> MicroBatch:
        """Return a micro-batch in which the sequences of each group are joined into one row."""
        all_sequences = list(chain.from_iterable(groups))
        names = [name for name in column_names(all_sequences) if "mask" not in name]
        arrays = self.pad_columns([_concatenate(group, names) for group in groups])
        sequence_ids = _sequence_ids(groups, "input_ids")
        decoder_sequence_ids = _sequence_ids(groups, "decoder_input_ids")
        arrays |= self.packing_inputs(sequence_ids, decoder_sequence_ids)
        return self.to_micro_batch(arrays, options.labelled)

    def packing_inputs(self, sequence_ids: Array, decoder_sequence_ids: Array) -> dict[str, Array]:
        """Return the masks or positions that keep packed sequences apart, given each token's sequence id."""
        raise NotImplementedError

    def why_unpackable(self) -> str | None:
        """Return a reason against packing that a test on short sequences would not reveal, or None."""
        text_config = self.model.config.get_text_config()
        local_attention_keys = ["attention_chunk_size", "local_radius", "attention_window", "block_size"]
        if self.causal_input != "input_ids":  # A causal LM builds its own masks, which keep a sliding window.
            local_attention_keys += ["sliding_window", "local_attention"]
        for key in local_attention_keys:
            if getattr(text_config, key, None):
                return f"its attention is local ({key})"
        return None


def _concatenate(sequences: Sequence[Columns], names: list[str]) -> Columns:
    """Join the sequences end to end. One that lacks a column contributes zeros to it."""
    joined = {}
    for name in names:
        pieces = [sequence.get(name, 0 * sequence["input_ids"]) for sequence in sequences]
        joined[name] = np.concatenate(pieces)
    return joined


def _sequence_ids(groups: Sequence[Sequence[Columns]], column: str) -> Array:
    """Return, for each token of a packed column, the index of its sequence within its row."""
    rows = []
    for group in groups:
        lengths = [len(sequence.get(column, ())) for sequence in group]
        rows.append(np.repeat(np.arange(len(group)), lengths))
    return pad_and_stack(rows, _NO_SEQUENCE)


def packed_position_ids(sequence_ids: Array) -> Array:
    """Return each token's position within its sequence. Padding gets 0."""
    row_positions = np.broadcast_to(np.arange(sequence_ids.shape[1]), sequence_ids.shape)
    is_start = np.diff(sequence_ids, prepend=_NO_SEQUENCE) != 0
    sequence_starts = np.maximum.accumulate(np.where(is_start, row_positions, 0), axis=1)
    return np.where(sequence_ids == _NO_SEQUENCE, 0, row_positions - sequence_starts)


def packed_attention_mask(query_sequence_ids: Array, key_sequence_ids: Array, causal: bool = False) -> Array:
    """Return an additive mask of shape (rows, 1, queries, keys) that lets a token attend only within its sequence.

    Padding may attend to anything.
    """
    queries = query_sequence_ids[:, :, None]
    keys = key_sequence_ids[:, None, :]
    is_allowed = (queries == keys) | (queries == _NO_SEQUENCE)
    if causal:
        is_allowed = np.tril(is_allowed)
    return np.where(is_allowed, np.float32(0), _MASKED_SCORE)[:, None]


def find_special_affixes(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids of the special tokens that the tokenizer puts before a text, and of those it puts after."""
    if tokenizer is None:
        return [], []
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids = encoded["input_ids"]
    text_positions = np.flatnonzero(np.array(encoded["special_tokens_mask"]) == 0)
    return ids[: text_positions[0]], ids[text_positions[-1] + 1 :]
