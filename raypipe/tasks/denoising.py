"""BART's objective (Lewis et al. 2020): sentences are shuffled, and spans give way to one mask token each."""

import numpy as np

from raypipe.config import Config
from raypipe.data.rows import Array
from raypipe.errors import ConfigError
from raypipe.tasks.corruption import Corruption
from raypipe.tasks.hub_task import TaskInputs

_NOISE = 0.3
_MEAN_SPAN = 3


class Denoising(Corruption):
    def __init__(self, config: Config, materials: TaskInputs) -> None:
        super().__init__(config, materials)
        tokenizer = self.require_tokenizer(materials.processor)
        if tokenizer.mask_token_id is None:
            raise ConfigError(
                f"The tokenizer of model={self.model.name} has no mask token. Use a BART model, or "
                "task=span_corruption for T5."
            )
        self._mask = tokenizer.mask_token_id
        marks = [text for mark in ".!?\u3002" for text in (f"a{mark}", f"a {mark}")]
        ends = {ids[-1] for ids in tokenizer(marks, add_special_tokens=False)["input_ids"]}
        self._stops = [each for each in ends if tokenizer.decode([each]).strip() in tuple(".!?\u3002")]

    def assumed_targets(self, length: int) -> int:
        return length

    def sizes(self, count: int) -> tuple[int, int]:
        return count, count

    def corrupt(self, tokens: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """A span of length 0 inserts a mask. There are never more spans than masked tokens, so the source fits."""
        sentences = np.split(tokens, np.flatnonzero(np.isin(tokens[:-1], self._stops)) + 1)
        shuffled = np.concatenate([sentences[each] for each in random.permutation(len(sentences))])
        noise = max(1, round(_NOISE * len(tokens)))
        ends = random.poisson(_MEAN_SPAN, min(noise, len(tokens) - noise + 1)).cumsum()
        lengths = np.diff([0, *ends[:-1][ends[:-1] < noise], noise])
        # Each span goes into a gap of its own between the kept tokens, so no two of them touch.
        gaps = np.sort(random.choice(len(tokens) - noise + 1, len(lengths), replace=False))
        kept = np.ones(len(tokens), bool)
        for start, length in zip(gaps + lengths.cumsum() - lengths, lengths, strict=True):
            kept[start : start + length] = False
        return np.insert(shuffled[kept], gaps, self._mask), tokens
