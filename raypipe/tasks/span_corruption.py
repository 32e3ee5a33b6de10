"""T5's objective (Raffel et al. 2020): spans of the text give way to sentinels, and the target lists them."""

from itertools import count, takewhile

import numpy as np

from raypipe.config import Config
from raypipe.data.rows import Array
from raypipe.errors import ConfigError
from raypipe.tasks.corruption import Corruption
from raypipe.tasks.hub_task import TaskInputs

_NOISE = 0.15
_MEAN_SPAN = 3


class SpanCorruption(Corruption):
    def __init__(self, config: Config, materials: TaskInputs) -> None:
        super().__init__(config, materials)
        vocabulary = self.require_tokenizer(materials.processor).get_vocab()
        ids = (
            vocabulary.get(f"<extra_id_{number}>", vocabulary.get(f"\u2581<extra_id_{number}>")) for number in count()
        )
        self._sentinels = list(takewhile(lambda each: each is not None, ids))
        if not self._sentinels:
            raise ConfigError(
                f"The tokenizer of model={self.model.name} has no sentinels, such as <extra_id_0>. Use a T5 model, or "
                "task=denoising for BART."
            )

    def assumed_targets(self, length: int) -> int:
        return self.sizes(self.block_length(length))[1] + len(self.after)

    def sizes(self, count: int) -> tuple[int, int]:
        noise, spans = self._counts(count)
        return count - noise + spans, noise + spans

    def corrupt(self, tokens: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """Kept and dropped spans alternate. As in T5, the text begins with a kept one and ends with a dropped one."""
        noise, spans = self._counts(len(tokens))
        lengths = np.stack([_divided(total, spans, random) for total in (len(tokens) - noise, noise)], axis=1)
        parts, sentinels = np.split(tokens, lengths.cumsum()[:-1]), self._sentinels[:spans]
        source = [np.append(kept, sentinel) for kept, sentinel in zip(parts[::2], sentinels, strict=True)]
        target = [np.append(sentinel, dropped) for dropped, sentinel in zip(parts[1::2], sentinels, strict=True)]
        return np.concatenate(source), np.concatenate(target)

    def _counts(self, count: int) -> tuple[int, int]:
        noise = max(1, round(_NOISE * count))
        return noise, min(max(1, round(noise / _MEAN_SPAN)), len(self._sentinels))


def _divided(total: int, parts: int, random: np.random.Generator) -> Array:
    """Into positive lengths, each way being as likely as any other."""
    return np.diff([0, *np.sort(random.choice(total - 1, parts - 1, replace=False)) + 1, total])
