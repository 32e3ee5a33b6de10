"""`task=span_corruption`: T5's pre-training objective (Raffel et al. 2020)."""

from typing import Any

import numpy as np

from raypipe.config import Config
from raypipe.data.examples import Array
from raypipe.errors import ConfigError
from raypipe.tasks.common.encoder_decoder import CorruptionTask
from raypipe.tasks.hub_task import TaskInputs

_NOISE_FRACTION = 0.15
_MEAN_SPAN_TOKENS = 3


class SpanCorruptionTask(CorruptionTask):
    """Replaces spans of the text by sentinel tokens. The target lists each sentinel with the span that it hides."""

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        self._sentinel_ids = _find_sentinel_ids(self.require_tokenizer(inputs.processor))
        if not self._sentinel_ids:
            raise ConfigError(
                f"The tokenizer of model={self.model.name} has no sentinels, such as <extra_id_0>. Use a T5 model, or "
                "task=denoising for BART."
            )

    def assumed_targets(self, length: int) -> int:
        """Return the length of a full block's target."""
        _, target_length = self.corrupted_lengths(self.block_length(length))
        return target_length + len(self.suffix_ids)

    def corrupted_lengths(self, num_tokens: int) -> tuple[int, int]:
        """Return the lengths of the source and the target, which each hold one sentinel for every span."""
        num_dropped, num_spans = self._count_noise(num_tokens)
        return num_tokens - num_dropped + num_spans, num_dropped + num_spans

    def corrupt(self, tokens: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Cut the text into kept and dropped spans in turn. As in T5, the first is kept and the last is dropped."""
        num_dropped, num_spans = self._count_noise(len(tokens))
        kept_lengths = _draw_span_lengths(len(tokens) - num_dropped, num_spans, rng)
        dropped_lengths = _draw_span_lengths(num_dropped, num_spans, rng)
        span_ends = np.stack([kept_lengths, dropped_lengths], axis=1).cumsum()
        spans = np.split(tokens, span_ends[:-1])

        source = []
        target = []
        for kept, dropped, sentinel in zip(spans[::2], spans[1::2], self._sentinel_ids[:num_spans], strict=True):
            source.append(np.append(kept, sentinel))
            target.append(np.append(sentinel, dropped))
        return np.concatenate(source), np.concatenate(target)

    def _count_noise(self, num_tokens: int) -> tuple[int, int]:
        """Return how many tokens are dropped, and in how many spans."""
        num_dropped = max(1, round(_NOISE_FRACTION * num_tokens))
        num_spans = max(1, round(num_dropped / _MEAN_SPAN_TOKENS))
        return num_dropped, min(num_spans, len(self._sentinel_ids))


def _find_sentinel_ids(tokenizer: Any) -> list[int]:
    """Return the ids of <extra_id_0>, <extra_id_1> and so on, which may have SentencePiece's word prefix."""
    vocab = tokenizer.get_vocab()
    ids: list[int] = []
    while True:
        sentinel = f"<extra_id_{len(ids)}>"
        sentinel_id = vocab.get(sentinel, vocab.get(f"\u2581{sentinel}"))
        if sentinel_id is None:
            return ids
        ids.append(sentinel_id)


def _draw_span_lengths(num_tokens: int, num_spans: int, rng: np.random.Generator) -> Array:
    """Split `num_tokens` into `num_spans` positive lengths, with every such split equally likely."""
    cuts = np.sort(rng.choice(num_tokens - 1, num_spans - 1, replace=False)) + 1
    return np.diff([0, *cuts, num_tokens])
