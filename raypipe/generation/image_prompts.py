"""The inputs of each pass, when a model generates from prompts with images.

Such models count positions in ways of their own, and mark the images' tokens in further inputs. So the methods that
`generate` of transformers would call on the model prepare each pass.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypipe.data.examples import Array, ExampleTable
from raypipe.models.transformers_internals import extend_generation_inputs, start_generation_inputs
from raypipe.tasks.base import MicroBatch
from raypipe.tasks.builtin.image_text_to_text import ImageTextTask


class PromptLoader(NamedTuple):
    """How a segment gets the inputs of one micro-batch's prompts."""

    task: ImageTextTask
    examples: ExampleTable
    indices: Array
    unread_inputs: Collection[str]
    """The task's large inputs that the segment does not read."""


class ImagePrompts:
    """The prompts of one micro-batch in one segment, and what the model has to know of the tokens since."""

    def __init__(self, model: Any, loader: PromptLoader, cache: dict[str, Any], device: torch.device) -> None:
        """`cache` has the model's arguments for its key-value cache."""
        self._model = model
        self._loader = loader
        self._cache = cache
        self._device = device
        self._is_first_pass = True
        self._arguments: dict[str, Any] = {}
        """The model's arguments other than the tokens and the cache, for the whole sequences."""
        self._start(loader.indices, loader.unread_inputs)

    def expand(self, parents: Tensor) -> None:
        """Repeat each prompt for its beams. This comes before the second pass."""
        loader = self._loader
        unused = loader.task.large_inputs if self._cache["use_cache"] else loader.unread_inputs
        self._start(loader.indices[parents.cpu().numpy()], unused)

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
        if self._cache["use_cache"]:  # no later pass reads the pixels
            for name in self._loader.task.large_inputs:
                self._arguments.pop(name, None)
        return inputs

    def _start(self, indices: Array, unused: Collection[str]) -> None:
        inputs = self._loader.task.load_prompt_inputs(self._loader.examples, indices, unused)
        arguments = MicroBatch(inputs, {}).to(self._device).inputs
        self._input_ids = arguments.pop("input_ids")
        self._arguments = start_generation_inputs(self._model, self._input_ids, arguments)
