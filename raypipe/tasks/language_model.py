"""What the tasks that predict tokens share: their loss, blocks of running text, and packing."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from raypipe.data.batching import BatchShape, packed_width
from raypipe.data.files import DataKind
from raypipe.data.packing import pack_rows
from raypipe.data.rows import Array, Example, ExampleTable
from raypipe.errors import ConfigError
from raypipe.ops.cross_entropy import LossOutput, LossWeight, cross_entropy
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores
from raypipe.tasks.hub_task import Columns, EncodeOptions
from raypipe.tasks.token_task import TokenTask, stacked

TEXT_ROLE = "text|content|document|sentence|article"
_PADDING = -1
_HIDDEN = np.float32(-1e9)


class LanguageModel(TokenTask):
    data_kinds: ClassVar[Sequence[DataKind]] = (DataKind.ROWS, DataKind.TEXT)
    task_settings: ClassVar[Sequence[str]] = ("data.pack", "data.join", "label_smoothing")
    lazy_logits = True
    reports_accuracy = True
    longest_default_block = 512

    def default_length(self, positions: int | None, is_running_text: bool) -> int | None:
        if is_running_text:
            return min(positions or self.longest_default_block, self.longest_default_block)
        return super().default_length(positions, is_running_text)

    def block_length(self, max_length: int) -> int:
        """The tokens of running text that make one example."""
        return max_length

    def block(self, tokens: Array, reading: EncodeOptions) -> Example | None:
        """None if there is nothing to predict."""
        raise NotImplementedError

    def collate(self, rows: ExampleTable, indices: Array, request: CollateOptions) -> MicroBatch:
        if not self.config.data.pack:
            return super().collate(rows, indices, request)
        lines = pack_rows(rows.lengths[indices], packed_width(self.config, rows))
        return self.pack([[self.sequence(rows, index, request) for index in indices[each]] for each in lines], request)

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        if not self.config.data.pack:
            return super().dummy_batch(shape, padded)
        return self.pack([[each] for each in self.sample_sequences(shape, padded=False)], CollateOptions())

    def pack(self, lines: Sequence[Sequence[Columns]], request: CollateOptions) -> MicroBatch:
        """Each of `lines` becomes one row."""
        names = [
            name for name in dict.fromkeys(n for line in lines for each in line for n in each) if "mask" not in name
        ]
        joined = [
            {name: np.concatenate([each.get(name, 0 * each["input_ids"]) for each in line]) for name in names}
            for line in lines
        ]

        def owners(name: str) -> Array:
            sizes = ([len(each.get(name, ())) for each in line] for line in lines)
            return stacked([np.repeat(np.arange(len(each)), each) for each in sizes], _PADDING)

        table = self.padded(joined) | self.partitions(owners("input_ids"), owners("decoder_input_ids"))
        return self.micro_batch(table, request.labelled)

    def why_unpackable(self) -> str | None:
        """What a trial on short examples would not show."""
        text = self.model.config.get_text_config()
        keys: tuple[str, ...] = ("attention_chunk_size", "local_radius", "attention_window", "block_size")
        keys += () if self.causal_input == "input_ids" else ("sliding_window", "local_attention")
        return next((f"its attention is local ({key})" for key in keys if getattr(text, key, None)), None)

    def partitions(self, owners: Array, target_owners: Array) -> dict[str, Array]:
        """The inputs that keep a row's examples apart, from the example of each token."""
        raise NotImplementedError

    def prediction(self, output: Any) -> tuple[Tensor, Tensor | None]:
        """The logits, and the weighted router loss of a mixture of experts whose config asks for one."""
        text = self.model.config.get_text_config()
        if not getattr(text, "output_router_logits", False):
            return output["logits"], None
        factor = getattr(text, "router_aux_loss_coef", getattr(text, "aux_loss_coef", None))
        if factor is None or not isinstance(output.get("aux_loss"), Tensor):
            raise ConfigError(
                f"{self.model.model_class.__name__} has a router loss of a kind that raypipe does not train. "
                "Set output_router_logits to false in its config.json."
            )
        return output["logits"], factor * output["aux_loss"]

    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: LossWeight) -> LossOutput:
        (logits, router_loss), count_hits = prediction, self.reports_accuracy and scale is None
        loss = cross_entropy(logits, labels["positions"], labels["targets"], scale, self.label_smoothing, count_hits)
        if loss.objective is not None and router_loss is not None:  # a mean, so it counts once for each label
            return loss._replace(objective=loss.objective + router_loss * len(labels["targets"]) * scale)
        return loss

    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores:
        labels = int(rows.label_counts.sum())
        perplexity = math.inf if outcome.loss / labels > 700 else math.exp(outcome.loss / labels)
        return Scores(
            {"ppl": perplexity} | ({"acc": 100 * outcome.correct / labels} if self.reports_accuracy else {}), {}
        )


def positions_within(owners: Array) -> Array:
    """Each token's place in its own example."""
    places = np.broadcast_to(np.arange(owners.shape[1]), owners.shape)
    starts = np.where(np.diff(owners, prepend=_PADDING) != 0, places, 0)
    return np.where(owners == _PADDING, 0, places - np.maximum.accumulate(starts, axis=1))


def block_mask(queries: Array, keys: Array, causal: bool = False) -> Array:
    """What to add to the attention scores so that a token sees only its own example. Padding may see anything."""
    allowed = (queries[:, :, None] == keys[:, None, :]) | (queries[:, :, None] == _PADDING)
    return np.where(np.tril(allowed) if causal else allowed, np.float32(0), _HIDDEN)[:, None]


def special_frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that it puts before a text, and after."""
    if tokenizer is None:
        return [], []
    encoded = tokenizer("a", return_special_tokens_mask=True)
    plain = np.flatnonzero(np.array(encoded["special_tokens_mask"]) == 0)
    return encoded["input_ids"][: plain[0]], encoded["input_ids"][plain[-1] + 1 :]
