"""The inputs of each pass, when a model generates from prompts with images.

Such models count positions in ways of their own, and mark the images' tokens in further inputs. So the methods that
`generate` of transformers would call on the model prepare each pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raypipe.data.examples import Array
from raypipe.models.transformers_internals import extend_generation_inputs, start_generation_inputs
from raypipe.tasks.base import MicroBatch

LoadPrompts = Callable[[Array, bool], dict[str, Any]]
"""Given the positions of some prompts in a micro-batch, and whether their pixels are needed, returns their inputs."""


class ImagePrompts:
    """The prompts of one micro-batch in one segment, and what the model has to know of the tokens since."""

    def __init__(self, model: Any, load: LoadPrompts, count: int, cache: dict[str, Any], device: torch.device) -> None:
        """`cache` has the model's arguments for its key-value cache."""
        self._model = model
        self._load = load
        self._cache = cache
        self._device = device
        self._is_first_pass = True
        self._start(torch.arange(count))

    def expand(self, parents: Tensor) -> None:
        """Repeat each prompt for its beams. This comes before the second pass."""
        self._start(parents.cpu())

    def build_inputs(self, sequences: Tensor, cached_length: int) -> dict[str, Any]:
        """Return the model's arguments for the tokens of `sequences` that are not in the cache."""
        while self._arguments["attention_mask"].shape[1] < sequences.shape[1]:
            self._arguments = extend_generation_inputs(self._model, self._arguments)
        input_ids = torch.cat([self._input_ids, sequences[:, self._input_ids.shape[1] :]], dim=1)
        inputs: dict[str, Any] = self._model.prepare_inputs_for_generation(
            input_ids,
            next_sequence_length=sequences.shape[1] - cached_length,
            is_first_iteration=self._is_first_pass,
            **self._arguments,
            **self._cache,
        )
        self._is_first_pass = False
        return inputs

    def _start(self, positions: Tensor) -> None:
        needs_pixels = self._is_first_pass or not self._cache["use_cache"]
        arguments = MicroBatch(self._load(positions.numpy(), needs_pixels), {}).to(self._device).inputs
        self._input_ids = arguments.pop("input_ids")
        self._arguments = start_generation_inputs(self._model, self._input_ids, arguments)
