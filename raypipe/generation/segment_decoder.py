"""One micro-batch in one segment while it is generated: its tokens so far, and its own key-value cache."""

import inspect
from collections.abc import Container
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from raypipe.data.rows import Array
from raypipe.engine.passes import SegmentRunner, autocast
from raypipe.ops.lazy_logits import LazyLogits
from raypipe.transports.base import Message


class DecodeRequest(NamedTuple):
    """What the search asks of every segment next."""

    begins: int | None
    """The number of the micro-batch, in its first order."""
    tokens: Array
    """A new one for each sequence. A decoder's first order has none, since the prompts are known."""
    parents: Array | None
    """In beam search, the sequence that each continues."""


class SegmentDecoder:
    def __init__(self, passes: SegmentRunner, prompts: list[Array], with_cache: bool) -> None:
        self._passes, self._model = passes, _model_of(passes)
        self._has_encoder = bool(self._model.config.is_encoder_decoder)
        self._accepted = inspect.signature(self._model.forward).parameters
        self._prompts, self._mask = (each.to(passes.device) for each in padded_prompts(prompts, self._has_encoder))
        self._sequences = self._prompts[:, :0] if self._has_encoder else self._prompts
        self._own = _new_cache(self._model.config) if with_cache else None
        self._cache = EncoderDecoderCache(self._own, DynamicCache()) if with_cache and self._has_encoder else self._own
        self._encoded: Any = None
        self._start = self._seen = 0
        """The unit at which a pass begins, and the tokens that are in the cache."""

    def advance(self, order: DecodeRequest, received: dict[int, Message]) -> tuple[dict[int, Message], Tensor | None]:
        """Return the messages for later segments, and from the last one the logits of each sequence's next token."""
        if order.parents is not None:
            self._follow(torch.from_numpy(order.parents).to(self._passes.device))
        if self._has_encoder or order.begins is None:
            self._sequences = torch.cat([self._sequences, torch.from_numpy(order.tokens).to(self._sequences)], dim=1)
        with ExitStack() as stack:
            if self._has_encoder and not self._start:
                stack.enter_context(self._model.get_encoder().register_forward_hook(self._keep_encoded))
            messages, output = self._passes.infer(self._model_inputs(), received, self._start)
        if self._has_encoder:
            self._start = self._start or _decoder_start(self._passes)
        if self._own is not None:
            self._seen = self._sequences.shape[1]
            self._keep_count()
        return messages, None if output is None else self._last_logits(output["logits"])

    def _model_inputs(self) -> dict[str, Any]:
        new, inputs = self._sequences[:, self._seen :], dict[str, Any](use_cache=self._cache is not None)
        if self._cache is not None:
            inputs[_cache_argument(self._accepted)] = self._cache
        if self._has_encoder:
            source = {"encoder_outputs": self._encoded} if self._start else {"input_ids": self._prompts}
            return inputs | source | {"attention_mask": self._mask, "decoder_input_ids": new}
        mask = torch.nn.functional.pad(self._mask, (0, self._sequences.shape[1] - self._mask.shape[1]), value=1)
        optional = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, self._seen :], "logits_to_keep": 1}
        inputs |= {name: each for name, each in optional.items() if name in self._accepted}
        return inputs | {"input_ids": new, "attention_mask": mask}

    def _follow(self, parents: Tensor) -> None:
        """Beams change places only within their example, so what they share is rearranged once, as they fan out."""
        fans_out = len(parents) != len(self._sequences)
        self._sequences = self._sequences[parents]
        if self._cache is not None:
            (self._cache if fans_out else self._own).reorder_cache(parents)  # type: ignore[union-attr]
        if fans_out:
            self._mask = self._mask[parents]
            if self._encoded is not None:
                self._encoded = type(self._encoded)(last_hidden_state=self._encoded[0].index_select(0, parents))

    def _keep_encoded(self, module: Any, arguments: Any, output: Any) -> None:
        self._encoded = output

    def _keep_count(self) -> None:
        """A model asks the first layer of each kind how many tokens have passed, even where another segment runs it."""
        assert self._own is not None
        kinds = [type(layer) for layer in self._own.layers]
        for index in {0, *map(kinds.index, kinds)}:
            if lag := self._seen - self._own.get_seq_length(index):
                filler = torch.zeros(len(self._sequences), 1, lag, 1, device=self._passes.device)
                self._own.update(filler, filler, index)

    def _last_logits(self, logits: Tensor) -> Tensor:
        with torch.no_grad(), autocast(self._passes.device, self._passes.dtype):
            return (logits.last() if isinstance(logits, LazyLogits) else logits[:, -1]).float()


def padded_prompts(prompts: list[Array], on_the_right: bool) -> tuple[Tensor, Tensor]:
    """Their ids and their mask. A row is padded with its own first token, which no penalty on repeats then notices."""
    width = max(map(len, prompts))
    sides = [(0, width - len(each))[:: 1 if on_the_right else -1] for each in prompts]
    ids = [np.pad(each, side, constant_values=each[0]) for each, side in zip(prompts, sides, strict=True)]
    mask = [np.pad(np.ones(len(each)), side) for each, side in zip(prompts, sides, strict=True)]
    return torch.from_numpy(np.stack(ids)).long(), torch.from_numpy(np.stack(mask)).long()


def has_plain_cache(model: Any) -> bool:
    """Whether it keeps only keys and values, each layer its own."""
    text = model.config.get_text_config(decoder=True)
    accepted = inspect.signature(model.forward).parameters
    if _cache_argument(accepted) not in accepted or getattr(text, "num_kv_shared_layers", None):
        return False
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in _new_cache(model.config).layers)


def _new_cache(config: Any) -> Any:
    """Unless its layers differ, one that grows by itself: a config may give the encoder's number of layers."""
    cache = DynamicCache(config=config)
    return DynamicCache() if all(type(layer) is DynamicLayer for layer in cache.layers) else cache


def _cache_argument(accepted: Container[str]) -> str:
    return "cache" if "cache" in accepted else "past_key_values"


def _model_of(passes: SegmentRunner) -> Any:
    return passes.model.dispatcher.model


def _decoder_start(passes: SegmentRunner) -> int:
    model = _model_of(passes)
    path = next(name for name, module in model.named_modules() if module is model.get_encoder())
    return 1 + max(index for index, unit in enumerate(passes.graph.units) if f"{unit.module}.".startswith(f"{path}."))
