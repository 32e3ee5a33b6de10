"""What `data.add_tokens`, and the tokens that an adapter brings, change in a model's source."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource
from raypipe.models.towers import is_in_tower
from raypipe.models.vocabulary import VocabularyGrowth, add_tokens, find_token_axes, set_vocab_size


def with_added_tokens(source: HubSource, tokenizer: Any | None, tokens: Sequence[str]) -> HubSource:
    """Add `tokens` to the tokenizer, and return a source that has a row for each and trains it."""
    is_tokenizer = hasattr(tokenizer, "add_tokens")
    if tokens and not is_tokenizer:
        raise ConfigError(
            f"data.add_tokens is set, but model={source.name} has no tokenizer that loads. Save its tokenizer beside "
            "it, or leave data.add_tokens out."
        )
    adapter = source.adapter
    adapter_may_have_tokens = adapter is not None and bool(adapter.trained_tokens or adapter.whole_weights)
    if not tokens and not (adapter_may_have_tokens and hasattr(source.config.get_text_config(), "vocab_size")):
        return source

    model = source.build_on_meta()
    token_axes = {}
    for name, axis in find_token_axes(model, source.build_on_meta).items():
        if not is_in_tower(name, source.towers + source.image_towers):
            token_axes[name] = axis
    known_size = _size_with_adapter(source, model, token_axes)

    old_ids = set(tokenizer.get_vocab().values()) if tokenizer is not None and tokens else set()
    ids = set(add_tokens(tokenizer, tokens)) if tokens else set()
    new_ids = ids - old_ids
    size = max(known_size, max(ids, default=0) + 1)
    ids.update(range(known_size, size))  # an adapter must hold every row that its base lacks

    trained_tokens = {} if adapter is None else dict(adapter.trained_tokens)
    if ids:
        for layer in _find_token_layers(source, model, token_axes):
            trained_tokens[layer] = sorted(ids.union(trained_tokens.get(layer, ())))
    source = replace(source, trained_tokens=trained_tokens)
    if size == source.vocab_size and not new_ids:
        return source

    config = copy.deepcopy(source.config)
    set_vocab_size(config, size)
    new_range = range(min(new_ids, default=size), max(new_ids, default=size - 1) + 1)
    return replace(source, config=config, growth=VocabularyGrowth(source.vocab_size, size, new_range, token_axes))


def _size_with_adapter(source: HubSource, model: nn.Module, token_axes: Mapping[str, int]) -> int:
    """Return the size that the vocabulary had when the source's adapter, if any, was trained."""
    size = source.vocab_size
    if source.adapter is None:
        return size
    for ids in source.adapter.trained_tokens.values():
        size = max(size, max(ids) + 1)
    base_tensors = model.state_dict()
    for name, key in source.adapter.whole_weights.items():
        if name in token_axes:
            axis = token_axes[name]
            size = max(size, source.vocab_size + source.adapter.shapes[key][axis] - base_tensors[name].shape[axis])
    return size


def _find_token_layers(source: HubSource, model: nn.Module, token_axes: Mapping[str, int]) -> list[str]:
    """Return the names of the embeddings and the vocabulary projections, which have a row for each token."""
    layers = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.Linear) and token_axes.get(f"{name}.weight") == 0:
            layers.append(name)
    if not layers:
        raise ConfigError(
            f"data.add_tokens is set, but model={source.name} has no embedding whose size follows its vocab_size. "
            "Add the tokens with its resize_token_embeddings, save it, and leave data.add_tokens out."
        )
    return layers
