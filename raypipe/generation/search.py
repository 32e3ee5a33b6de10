"""Greedy and beam search by transformers' own `generate`, on a stand-in model whose logits come from the pipeline."""

import copy
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from raypipe.config import Config
from raypipe.data.rows import Array
from raypipe.generation.segment_decoder import DecodeRequest, padded_prompts

# Whatever the model's own settings say.
_FIXED = {"do_sample": False, "use_cache": False, "num_return_sequences": 1, "return_dict_in_generate": False}
_FIXED |= dict.fromkeys(("cache_implementation", "temperature", "top_p", "top_k"))  # type: ignore[arg-type]


def search_settings(model: Any, config: Config, longest_target: int, prompt: int) -> Any:
    """The model's own, then the user's. With no length in either, it is `longest_target`."""
    settings = copy.deepcopy(model.generation_config)
    wanted = config.generate.model_dump(exclude_none=True) if config.generate else {}
    for limit in ("max", "min"):  # or the model's way of stating it would win
        if {f"{limit}_length", f"{limit}_new_tokens"} & wanted.keys():
            wanted = {f"{limit}_length": None, f"{limit}_new_tokens": None} | wanted
    vars(settings).update(wanted | _FIXED)
    before = 1 if model.config.is_encoder_decoder else prompt
    # A decoder's own max_length is mostly its context, which no answer should be made to fill.
    has_total = settings.max_length and (model.config.is_encoder_decoder or wanted.get("max_length"))
    new = settings.max_new_tokens or (settings.max_length - before if has_total else longest_target)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    settings.max_new_tokens = max(1, min(new, positions - before) if positions > 0 else new)
    settings.max_length = None
    return settings


class TokenSearch:
    """`generate` waits for its logits on a thread of its own, so that several searches can be under way."""

    def __init__(self, model: Any, prompts: list[Array], settings: Any, device: torch.device) -> None:
        self._asked: SimpleQueue[Any] = SimpleQueue()
        self._answered: SimpleQueue[Tensor] = SimpleQueue()
        self._settings, self._count = settings, len(prompts)
        self.result: list[Array] = []
        """For each prompt, its new tokens up to and with the first end token."""
        oracle = _Oracle(model.config, settings, self._ask).to(device)
        ids, mask = (each.to(device) for each in padded_prompts(prompts, model.config.is_encoder_decoder))
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
        if model.config.is_encoder_decoder:
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=mask[:, :1, None].float())
        threading.Thread(target=self._run, args=(oracle, inputs), name="raypipe-search", daemon=True).start()
        sequences, _ = self._next()
        self._beams = len(sequences) // self._count
        self._known, self._given = sequences[:: self._beams], sequences.shape[1]  # an example's beams all start alike
        self.first_tokens = self._known if model.config.is_encoder_decoder else self._known[:, :0]

    def advance(self, logits: Tensor) -> DecodeRequest | None:
        """None once it has its `result`."""
        self._answered.put(logits.repeat_interleave(self._beams * self._count // len(logits), dim=0))
        sequences, is_over = self._next()
        if is_over:
            self.result = [self._until_end(each) for each in sequences[:, self._given :]]
            return None
        parents = self._parents(sequences) if self._beams > 1 else None
        self._known = sequences
        return DecodeRequest(None, sequences[:, -1:].copy(), parents)

    def _parents(self, sequences: Array) -> Array:
        """Equal sequences have equal caches, so any that matches will do."""
        old = self._known.reshape(self._count, 1, -1, self._known.shape[1])
        new = sequences[:, :-1].reshape(self._count, self._beams, 1, -1)
        return ((old == new).all(3).argmax(2) + old.shape[2] * np.arange(self._count)[:, None]).ravel()

    def _until_end(self, tokens: Array) -> Array:
        ends = np.flatnonzero(
            np.isin(tokens, [] if self._settings.eos_token_id is None else self._settings.eos_token_id)
        )
        return tokens[: ends[0] + 1] if len(ends) else tokens

    def _next(self) -> tuple[Array, bool]:
        if isinstance(news := self._asked.get(), BaseException):
            raise news
        return news[0].cpu().numpy().copy(), news[1]

    def _ask(self, sequences: Tensor) -> Tensor:
        self._asked.put((sequences, False))
        return self._answered.get()

    def _run(self, oracle: Any, inputs: dict[str, Any]) -> None:
        try:
            self._asked.put((oracle.generate(**inputs), True))
        except BaseException as error:
            self._asked.put(error)


class _Oracle(PreTrainedModel, GenerationMixin):
    def __init__(self, config: Any, settings: Any, ask: Callable[[Tensor], Tensor]) -> None:
        vocabulary = config.get_text_config(decoder=True).vocab_size
        super().__init__(PretrainedConfig(is_encoder_decoder=config.is_encoder_decoder, vocab_size=vocabulary))
        self.generation_config, self._ask = settings, ask
        self.anchor = nn.Parameter(torch.zeros(1))  # a model's device is that of its parameters

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Tensor]:
        return {"input_ids": input_ids}

    def forward(self, input_ids: Tensor, attention_mask: Any = None, encoder_outputs: Any = None, **kwargs: Any) -> Any:
        return CausalLMOutputWithPast(logits=self._ask(input_ids)[:, None])
