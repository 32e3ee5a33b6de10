"""Choosing tokens, by greedy search, beam search or sampling, with the `generate` of transformers.

`generate` expects to call a model, but the logits come from the pipeline, one pass at a time. So it runs on a thread of
its own, with a proxy model whose `forward` hands the sequences so far to the stage's thread and waits for their logits.
That way several searches can be under way at once, and all of the options of `generate` behave as they do there.
"""

import copy
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from raypipe.config import Config
from raypipe.data.examples import Array, ExampleTable
from raypipe.generation.sampling import RowSampler
from raypipe.generation.segment_decoder import DecodeRequest, pad_prompts

_FIXED_SETTINGS = {
    "do_sample": False,
    "use_cache": False,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "cache_implementation": None,
    "temperature": None,
    "top_p": None,
    "top_k": None,
}
"""These hold whatever the model's own generation config says. To `generate`, sampling looks like a greedy search."""


def find_default_new_tokens(config: Config, examples: ExampleTable) -> int:
    """Return the most new tokens, if neither the user nor the model limits them."""
    return config.data.max_target_length or int(examples.target_counts.max())


def build_generation_config(model: Any, config: Config, max_target_length: int, prompt_length: int) -> Any:
    """Return the model's `GenerationConfig` with the user's settings on top, and its limit as `max_new_tokens`.

    If neither gives a limit, it is `max_target_length`. It is lowered to what the model's positions leave free.
    """
    user_settings = config.generate.model_dump(exclude_none=True) if config.generate else {}
    generation_config = copy.deepcopy(model.generation_config) or GenerationConfig()
    settings = vars(generation_config)
    # A limit has two spellings. If the user gives one, the model's must not win by being the other.
    for spellings in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if not user_settings.keys().isdisjoint(spellings):
            settings.update(dict.fromkeys(spellings))
    settings.update(user_settings)
    settings.update(_FIXED_SETTINGS)
    if user_settings.get("do_sample"):
        settings["num_beams"] = 1

    is_encoder_decoder = model.config.is_encoder_decoder
    start_length = 1 if is_encoder_decoder else prompt_length  # the decoder's tokens before the first new one
    # A decoder-only model's own max_length is mostly its context size, which no answer should be made to fill.
    honours_max_length = is_encoder_decoder or user_settings.get("max_length")
    if generation_config.max_new_tokens:
        max_new_tokens = generation_config.max_new_tokens
    elif generation_config.max_length and honours_max_length:
        max_new_tokens = generation_config.max_length - start_length
    else:
        max_new_tokens = max_target_length

    max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if max_positions > 0:
        max_new_tokens = min(max_new_tokens, max_positions - start_length)
    generation_config.max_new_tokens = max(1, max_new_tokens)
    generation_config.max_length = None
    return generation_config


class TokenSearch:
    """The search for the continuations of one micro-batch of prompts. Call `advance` until it returns None."""

    def __init__(
        self, model: Any, prompts: list[Array], generation_config: Any, sampler: RowSampler | None, device: torch.device
    ) -> None:
        self._generation_config = generation_config
        self._sampler = sampler
        self._prompt_count = len(prompts)
        self._sequence_queue: SimpleQueue[tuple[Tensor, bool] | BaseException] = SimpleQueue()
        """From the search's thread: the sequences so far and whether they are final, or the error that ended it."""
        self._logits_queue: SimpleQueue[Tensor] = SimpleQueue()
        """To the search's thread: the logits of each sequence's next token."""
        self.new_tokens: list[Array] = []
        """Once the search has ended, each prompt's new tokens, up to and including the first end token."""

        self._start_thread(model.config, prompts, device)
        sequences, _ = self._wait_for_sequences()
        self._beam_count = len(sequences) // self._prompt_count
        self._start_length = sequences.shape[1]
        self._sequences = sequences[:: self._beam_count]
        """The sequences of the pipeline's current pass. A prompt's beams all start alike, so the first has only one."""
        self.start_tokens = self._sequences if model.config.is_encoder_decoder else self._sequences[:, :0]
        """The tokens of the first request: the decoder's start tokens, or none if it continues the prompts."""

    def advance(self, logits: Tensor) -> DecodeRequest | None:
        """Choose the next tokens from `logits`. Return the request for the next pass, or None if the search is over."""
        repeats = self._beam_count * self._prompt_count // len(logits)  # the first pass has one row for each prompt
        self._logits_queue.put(logits.repeat_interleave(repeats, dim=0))
        sequences, is_final = self._wait_for_sequences()
        if is_final:
            self.new_tokens = [self._cut_after_end_token(tokens) for tokens in sequences[:, self._start_length :]]
            return None
        parent_beams = self._find_parent_beams(sequences) if self._beam_count > 1 else None
        self._sequences = sequences
        return DecodeRequest(new_micro_batch=None, tokens=sequences[:, -1:].copy(), parent_beams=parent_beams)

    def _find_parent_beams(self, sequences: Array) -> Array:
        """Return the index of the previous sequence that each of `sequences` continues.

        Equal sequences have equal caches, so any that matches will do.
        """
        previous = self._sequences.reshape(self._prompt_count, 1, -1, self._sequences.shape[1])
        prefixes = sequences[:, :-1].reshape(self._prompt_count, self._beam_count, 1, -1)
        matches = (previous == prefixes).all(3)  # by prompt, new beam and previous beam
        first_beams = previous.shape[2] * np.arange(self._prompt_count)[:, None]
        return (matches.argmax(2) + first_beams).ravel()

    def _cut_after_end_token(self, tokens: Array) -> Array:
        end_tokens = self._generation_config.eos_token_id
        if end_tokens is None:
            return tokens
        end_positions = np.flatnonzero(np.isin(tokens, end_tokens))
        if len(end_positions) == 0:
            return tokens
        return tokens[: end_positions[0] + 1]

    def _start_thread(self, model_config: Any, prompts: list[Array], device: torch.device) -> None:
        proxy = _ProxyModel(model_config, self._generation_config, self._wait_for_logits).to(device)
        input_ids, attention_mask = pad_prompts(prompts, model_config.is_encoder_decoder, device)
        inputs: dict[str, Any] = {"input_ids": input_ids, "attention_mask": attention_mask}
        if model_config.is_encoder_decoder:  # a placeholder, or `generate` would look for an encoder to run
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=attention_mask[:, :1, None].float())
        if self._sampler is not None:
            inputs["logits_processor"] = LogitsProcessorList([self._sampler])  # it comes after those of `generate`
        threading.Thread(target=self._generate, args=(proxy, inputs), name="raypipe-search", daemon=True).start()

    def _wait_for_sequences(self) -> tuple[Array, bool]:
        """On the stage's thread, return the sequences so far, and whether they are final."""
        item = self._sequence_queue.get()
        if isinstance(item, BaseException):
            raise item
        sequences, is_final = item
        return sequences.cpu().numpy().copy(), is_final

    def _generate(self, proxy: Any, inputs: dict[str, Any]) -> None:
        """Run the whole search. This is the body of its thread."""
        try:
            self._sequence_queue.put((proxy.generate(**inputs), True))
        except BaseException as error:
            self._sequence_queue.put(error)

    def _wait_for_logits(self, sequences: Tensor) -> Tensor:
        """On the search's thread, return the logits of the token that follows each of `sequences`."""
        self._sequence_queue.put((sequences, False))
        return self._logits_queue.get()


class _ProxyModel(PreTrainedModel, GenerationMixin):
    """A model with no layers for `generate` to call. Its logits come from `get_logits`."""

    def __init__(self, model_config: Any, generation_config: Any, get_logits: Callable[[Tensor], Tensor]) -> None:
        vocab_size = model_config.get_text_config(decoder=True).vocab_size
        super().__init__(PretrainedConfig(is_encoder_decoder=model_config.is_encoder_decoder, vocab_size=vocab_size))
        self.generation_config = generation_config
        self._get_logits = get_logits
        self.device_marker = nn.Parameter(torch.zeros(1))  # a model's device is that of its parameters

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Tensor]:
        return {"input_ids": input_ids}

    def forward(self, input_ids: Tensor, attention_mask: Any = None, encoder_outputs: Any = None, **kwargs: Any) -> Any:
        return CausalLMOutputWithPast(logits=self._get_logits(input_ids)[:, None])
