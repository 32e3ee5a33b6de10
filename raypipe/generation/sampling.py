"""Drawing tokens at random, so that a row's draws depend on no other row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from raypipe.config.schema import SAMPLING_OPTIONS, GenerateConfig

_WARPERS = {"temperature": TemperatureLogitsWarper, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}
"""In the order in which `generate` applies them."""


class RowSampler(LogitsProcessor):
    """Adds Gumbel noise to the scores, so that the highest, which a greedy search takes, is a draw from their softmax.

    Each row has a generator of its own. Unlike a draw from the cumulative probabilities, this picks another token after
    a change in rounding only where two tokens all but tie.
    """

    def __init__(
        self, settings: GenerateConfig, model_defaults: Any, seeds: Sequence[int], device: torch.device
    ) -> None:
        """`model_defaults` is the model's `GenerationConfig`, which gives what `settings` leave open."""
        values = {name: getattr(settings, name) for name in SAMPLING_OPTIONS}
        self._warpers = []
        for name, make_warper in _WARPERS.items():
            value = getattr(model_defaults, name, None) if values[name] is None else values[name]
            if value:  # a top_k of 0 means no limit
                self._warpers.append(make_warper(value if name == "top_k" else float(value)))
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        for warper in self._warpers:
            scores = warper(input_ids, scores)
        noise = torch.empty_like(scores)
        for row, generator in zip(noise, self._generators, strict=True):
            row.exponential_(generator=generator)
        return scores - noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_()
