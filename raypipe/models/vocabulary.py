"""Adding tokens to a tokenizer, and growing the weights that have a row for each token."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AddedToken

from raypipe.errors import ConfigError

_MEAN_CHUNK_ROWS = 4096


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> list[int]:
    """Make the tokenizer read each of `tokens` as one token, and return their ids. A known token keeps its id."""
    known = tokenizer.get_vocab()
    ids = []
    for token in tokens:
        if not token.strip():
            raise ConfigError(f"data.add_tokens has {token!r}, which is only white space. Take it out.")
        if token not in known or tokenizer.tokenize(token) != [token]:
            # A normalizer may put a mark before each text, and the token would then match only after a space.
            tokenizer.add_tokens([AddedToken(token, normalized=False)])
        token_ids = tokenizer.encode(token, add_special_tokens=False)
        ids.append(tokenizer.convert_tokens_to_ids(token))
        if ids[-1] not in token_ids:
            raise ConfigError(
                f"data.add_tokens: the tokenizer reads {token} as {tokenizer.convert_ids_to_tokens(token_ids)}, even "
                "once it is added. Spell it another way."
            )
    return ids


def set_vocab_size(config: Any, size: int) -> None:
    """Change the size of the vocabulary in a model's config, under every key that holds it."""
    text_config = config.get_text_config()
    old_size = text_config.vocab_size
    for section in (config, text_config):
        for key, value in list(vars(section).items()):
            if "vocab_size" in key and value == old_size:
                setattr(section, key, size)


def find_token_axes(model: Any, build: Callable[[Any], nn.Module]) -> dict[str, int]:
    """Return, for each parameter or buffer that has an entry for every token, the axis along which those lie.

    They are the tensors whose shapes change with the vocabulary. `build` makes a model without weights from a config.
    """
    larger_config = copy.deepcopy(model.config)
    set_vocab_size(larger_config, model.config.get_text_config().vocab_size + 1)
    larger_tensors = build(larger_config).state_dict()
    axes = {}
    for name, tensor in model.state_dict().items():
        for axis, size in enumerate(tensor.shape):
            if size != larger_tensors[name].shape[axis]:
                axes[name] = axis
    return axes


@dataclass(frozen=True)
class VocabularyGrowth:
    """How a model's vocabulary differs from that of its checkpoint.

    A new token starts as the mean of the old ones, so it takes almost no probability from them (Hewitt 2021).
    """

    saved_size: int
    """The size of the vocabulary in the checkpoint's config."""
    size: int
    """The size now. It is the same if the checkpoint has rows to spare for the new tokens."""
    new_ids: range
    """The tokens that the tokenizer has just gained."""
    token_axes: Mapping[str, int]
    """The result of `find_token_axes`."""

    def apply(self, model: Any) -> None:
        """Grow a model that was loaded with `saved_size`. Tied weights stay tied, and meta tensors stay meta."""
        set_vocab_size(model.config, self.size)
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, axis in self.token_axes.items():
            if name in tensors:  # a tied weight is there under one of its names
                tensor = tensors[name]
                tensor.data = self.grow(tensor.data, axis, tensor.shape[axis] + self.size - self.saved_size)
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.num_embeddings = len(module.weight)
            elif isinstance(module, nn.Linear):
                module.out_features = len(module.weight)

    def grow(self, tensor: Tensor, axis: int, length: int) -> Tensor:
        """Return a copy of `tensor` that has `length` entries along `axis`, with the mean for each new token."""
        old_rows = tensor.movedim(axis, 0)
        rows = old_rows.new_empty(length, *old_rows.shape[1:])
        if not tensor.is_meta:
            mean = _mean_row(old_rows[: self.new_ids.start])
            rows[: len(old_rows)] = old_rows
            rows[len(old_rows) :] = mean
            rows[self.new_ids.start : self.new_ids.stop] = mean
        return rows.movedim(0, axis).contiguous()


def _mean_row(rows: Tensor) -> Tensor:
    """Return the mean of `rows`. It is summed in float64, so that the number of threads does not show in it."""
    total = rows.new_zeros(rows.shape[1:], dtype=torch.float64)
    for chunk in rows.split(_MEAN_CHUNK_ROWS):
        total += chunk.sum(0, dtype=torch.float64)
    return total / len(rows)
