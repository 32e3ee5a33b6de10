"""Decoding in one segment, which keeps a key-value cache for its own layers."""

import inspect
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from raypipe.data.examples import Array
from raypipe.engine.passes import SegmentRunner, autocast
from raypipe.generation.image_prompts import ImagePrompts, PromptLoader
from raypipe.ops.lazy_logits import LazyLogits
from raypipe.transports.base import Message


class DecodeRequest(NamedTuple):
    """What a search asks every segment to compute next."""

    new_micro_batch: int | None
    """The index of the micro-batch in its first request, and None in the later ones."""
    tokens: Array
    """A new token for each sequence. The first request to a decoder-only model has none: it continues the prompts."""
    parent_beams: Array | None
    """In beam search, the index of the previous sequence that each sequence continues."""


class SegmentDecoder:
    """One micro-batch in one segment while it is being generated: its sequences so far, and its key-value cache."""

    def __init__(
        self, runner: SegmentRunner, prompts: list[Array], use_cache: bool, image_loader: PromptLoader | None = None
    ) -> None:
        self._runner = runner
        model: Any = runner.segment_model.dispatcher.model  # a model of transformers, which has no usable types
        self._model = model
        self._has_encoder = bool(self._model.config.is_encoder_decoder)
        self._forward_arguments = inspect.signature(self._model.forward).parameters
        self._prompt_ids, self._prompt_mask = pad_prompts(prompts, self._has_encoder, runner.device)
        self._sequences = self._prompt_ids[:, :0] if self._has_encoder else self._prompt_ids
        """The decoder's tokens so far."""

        self._self_attention_cache: Any = None
        self._cache: Any = None
        """The cache that the model is given. With an encoder it also holds the keys and values of cross-attention."""
        if use_cache:
            self._self_attention_cache = _make_cache(self._model.config)
            self._cache = self._self_attention_cache
            if self._has_encoder:
                self._cache = EncoderDecoderCache(self._self_attention_cache, DynamicCache())
        self._cached_length = 0
        """The number of tokens of each sequence that are in the cache."""
        self._encoder_outputs: Any = None
        self._first_unit = 0
        """The unit at which a pass begins. Only the first pass runs the encoder."""
        self._image_prompts = None
        if image_loader is not None:
            self._image_prompts = ImagePrompts(model, image_loader, self._cache_inputs(), runner.device)

    def advance(self, request: DecodeRequest, received: dict[int, Message]) -> tuple[dict[int, Message], Tensor | None]:
        """Append the request's tokens, and run this segment on them with the `received` activations.

        Return the messages for later segments, and in the last segment the logits of each sequence's next token.
        """
        if request.parent_beams is not None:
            self._reorder_beams(torch.from_numpy(request.parent_beams).to(self._runner.device))
        if self._has_encoder or request.new_micro_batch is None:
            tokens = torch.from_numpy(request.tokens).to(self._sequences)
            self._sequences = torch.cat([self._sequences, tokens], dim=1)

        if self._has_encoder and self._first_unit == 0:
            with self._model.get_encoder().register_forward_hook(self._save_encoder_outputs):
                messages, output = self._runner.infer(self._build_model_inputs(), received, self._first_unit)
            self._first_unit = self._find_first_decoder_unit()
        else:
            messages, output = self._runner.infer(self._build_model_inputs(), received, self._first_unit)

        if self._cache is not None:
            self._cached_length = self._sequences.shape[1]
            self._pad_cache_to_length()
        if output is None:
            return messages, None
        return messages, self._compute_next_token_logits(output["logits"])

    def _build_model_inputs(self) -> dict[str, Any]:
        """Return the model's keyword arguments for the tokens that are not in the cache."""
        uncached_tokens = self._sequences[:, self._cached_length :]
        inputs = self._cache_inputs()
        if self._has_encoder:
            if self._first_unit == 0:
                inputs["input_ids"] = self._prompt_ids
            else:
                inputs["encoder_outputs"] = self._encoder_outputs
            inputs["attention_mask"] = self._prompt_mask
            inputs["decoder_input_ids"] = uncached_tokens
            return inputs

        if "logits_to_keep" in self._forward_arguments:
            inputs["logits_to_keep"] = 1
        if self._image_prompts is not None:
            return self._image_prompts.build_inputs(self._sequences, self._cached_length) | inputs

        generated_length = self._sequences.shape[1] - self._prompt_mask.shape[1]
        attention_mask = F.pad(self._prompt_mask, (0, generated_length), value=1)
        if "position_ids" in self._forward_arguments:
            inputs["position_ids"] = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, self._cached_length :]
        inputs["input_ids"] = uncached_tokens
        inputs["attention_mask"] = attention_mask
        return inputs

    def _cache_inputs(self) -> dict[str, Any]:
        if self._cache is None:
            return {"use_cache": False}
        return {"use_cache": True, _cache_argument_name(self._forward_arguments): self._cache}

    def _reorder_beams(self, parent_beams: Tensor) -> None:
        """Put each sequence, with its cache, in the place of the beams that continue it.

        Beams change places only among those of one prompt. What they share (the prompt's mask, the encoder's outputs
        and the cross-attention cache) is therefore rearranged just once, when each prompt expands into its beams.
        """
        is_expanding = len(parent_beams) != len(self._sequences)
        self._sequences = self._sequences[parent_beams]
        if not is_expanding:
            if self._self_attention_cache is not None:
                self._self_attention_cache.reorder_cache(parent_beams)
            return
        if self._cache is not None:
            self._cache.reorder_cache(parent_beams)
        self._prompt_mask = self._prompt_mask[parent_beams]
        if self._image_prompts is not None:
            self._image_prompts.expand(parent_beams)
        if self._encoder_outputs is not None:
            hidden_states = self._encoder_outputs[0].index_select(0, parent_beams)
            self._encoder_outputs = type(self._encoder_outputs)(last_hidden_state=hidden_states)

    def _save_encoder_outputs(self, module: Any, arguments: Any, output: Any) -> None:
        self._encoder_outputs = output

    def _find_first_decoder_unit(self) -> int:
        """Return the index of the unit that follows the encoder's last."""
        encoder = self._model.get_encoder()
        encoder_path = next(path for path, module in self._model.named_modules() if module is encoder)
        encoder_units = []
        for index, unit in enumerate(self._runner.graph.units):
            if f"{unit.module}.".startswith(f"{encoder_path}."):
                encoder_units.append(index)
        return max(encoder_units) + 1

    def _pad_cache_to_length(self) -> None:
        """Add placeholders to the cache of the first layer of each type, if another segment runs that layer.

        A model asks those layers how many tokens have passed, even in a segment that never fills them.
        """
        cache = self._self_attention_cache
        layer_types = [type(layer) for layer in cache.layers]
        first_layers = {layer_types.index(layer_type) for layer_type in layer_types}
        first_layers.add(0)  # a cache that grows by itself may have no layer yet
        for index in first_layers:
            missing_length = self._cached_length - cache.get_seq_length(index)
            if missing_length:
                placeholder = torch.zeros(len(self._sequences), 1, missing_length, 1, device=self._runner.device)
                cache.update(placeholder, placeholder, index)

    def _compute_next_token_logits(self, logits: Tensor) -> Tensor:
        with torch.no_grad(), autocast(self._runner.device, self._runner.dtype):
            if isinstance(logits, LazyLogits):
                return logits.at_last_position().float()
            return logits[:, -1].float()


def pad_prompts(prompts: list[Array], pad_on_right: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the prompts' input ids, padded to one length, and their attention mask.

    A prompt is padded with its own first token, so that the padding adds no token for a repetition penalty to notice.
    """
    max_length = max(map(len, prompts))
    padded_ids = []
    masks = []
    for prompt in prompts:
        padding_length = max_length - len(prompt)
        padding = (0, padding_length) if pad_on_right else (padding_length, 0)
        padded_ids.append(np.pad(prompt, padding, constant_values=prompt[0]))
        masks.append(np.pad(np.ones(len(prompt)), padding))
    input_ids = torch.from_numpy(np.stack(padded_ids)).long()
    attention_mask = torch.from_numpy(np.stack(masks)).long()
    return input_ids.to(device), attention_mask.to(device)


def has_plain_cache(model: Any) -> bool:
    """Return whether a model's cache holds only keys and values, and each layer its own."""
    forward_arguments = inspect.signature(model.forward).parameters
    if _cache_argument_name(forward_arguments) not in forward_arguments:
        return False
    if getattr(model.config.get_text_config(decoder=True), "num_kv_shared_layers", None):
        return False
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in _make_cache(model.config).layers)


def _make_cache(model_config: Any) -> Any:
    """Return an empty cache. Unless its layers differ it grows by itself: a config may count the encoder's layers."""
    cache = DynamicCache(config=model_config)
    if all(type(layer) is DynamicLayer for layer in cache.layers):
        return DynamicCache()
    return cache


def _cache_argument_name(forward_arguments: Container[str]) -> str:
    return "cache" if "cache" in forward_arguments else "past_key_values"
