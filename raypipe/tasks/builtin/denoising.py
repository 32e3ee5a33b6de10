"""`task=denoising`: BART's pre-training objective (Lewis et al. 2020)."""

from typing import Any

import numpy as np

from raypipe.config import Config
from raypipe.data.examples import Array
from raypipe.errors import ConfigError
from raypipe.tasks.common.encoder_decoder import CorruptionTask
from raypipe.tasks.hub_task import TaskInputs

_NOISE_FRACTION = 0.3
_MEAN_SPAN_TOKENS = 3
_SENTENCE_ENDS = (".", "!", "?", "\u3002")


class DenoisingTask(CorruptionTask):
    """Shuffles the sentences, and replaces spans by one mask token each. The target is the original text."""

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        tokenizer = self.require_tokenizer(inputs.processor)
        if tokenizer.mask_token_id is None:
            raise ConfigError(
                f"The tokenizer of model={self.model.name} has no mask token. Use a BART model, or "
                "task=span_corruption for T5."
            )
        self._mask_id = tokenizer.mask_token_id
        self._sentence_end_ids = _find_sentence_end_ids(tokenizer)

    def assumed_targets(self, length: int) -> int:
        """Count every token, since the target is the whole text."""
        return length

    def corrupted_lengths(self, num_tokens: int) -> tuple[int, int]:
        """Return `num_tokens` for both. There are never more masks than dropped tokens, so the source cannot grow."""
        return num_tokens, num_tokens

    def corrupt(self, tokens: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the shuffled and masked text, and the original. A span of length 0 inserts a mask."""
        shuffled = self._shuffle_sentences(tokens, rng)
        num_dropped = max(1, round(_NOISE_FRACTION * len(tokens)))
        # Each span goes into a gap of its own between the kept tokens, so that no two spans touch.
        num_gaps = len(tokens) - num_dropped + 1
        span_lengths = _draw_span_lengths(num_dropped, min(num_dropped, num_gaps), rng)
        gaps = np.sort(rng.choice(num_gaps, len(span_lengths), replace=False))

        span_starts = gaps + span_lengths.cumsum() - span_lengths
        is_kept = np.ones(len(tokens), bool)
        for start, length in zip(span_starts, span_lengths, strict=True):
            is_kept[start : start + length] = False
        return np.insert(shuffled[is_kept], gaps, self._mask_id), tokens

    def _shuffle_sentences(self, tokens: Array, rng: np.random.Generator) -> Array:
        sentence_starts = np.flatnonzero(np.isin(tokens[:-1], self._sentence_end_ids)) + 1
        sentences = np.split(tokens, sentence_starts)
        return np.concatenate([sentences[index] for index in rng.permutation(len(sentences))])


def _find_sentence_end_ids(tokenizer: Any) -> list[int]:
    """Return the ids of the marks that end a sentence, with or without a space before them."""
    probes = []
    for mark in _SENTENCE_ENDS:
        probes += [f"a{mark}", f"a {mark}"]
    last_ids = {ids[-1] for ids in tokenizer(probes, add_special_tokens=False)["input_ids"]}
    return [token_id for token_id in last_ids if tokenizer.decode([token_id]).strip() in _SENTENCE_ENDS]


def _draw_span_lengths(num_tokens: int, max_spans: int, rng: np.random.Generator) -> Array:
    """Draw up to `max_spans` Poisson lengths, and adjust the last so that they add up to `num_tokens`."""
    inner_ends = rng.poisson(_MEAN_SPAN_TOKENS, max_spans).cumsum()[:-1]
    return np.diff([0, *inner_ends[inner_ends < num_tokens], num_tokens])
