"""Checking rows that a user has tokenized."""

from typing import Any

import numpy as np

from raypipe.data.cells import as_nested
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.rows import Array
from raypipe.errors import ConfigError


def token_ids(value: Any, where: str, column: str, vocabulary: int, may_ignore: bool = False) -> Array:
    ids = _integers(value, where, column)
    wrong = ((ids < 0) | (ids >= vocabulary)) & ~(may_ignore & (ids == IGNORE_INDEX))
    if wrong.any():
        kind = "token types" if column == "token_type_ids" else "token ids"
        raise ConfigError(
            f"{where}: {column} holds {ids[wrong][0]}, but the model's {kind} go from 0 to {vocabulary - 1}. "
            f"Use this model's tokenizer{f', and {IGNORE_INDEX} for a label to ignore' if may_ignore else ''}."
        )
    return ids


def attention_mask(value: Any, where: str) -> Array:
    value = as_nested(value)
    numbers = [int(each) if isinstance(each, bool) else each for each in value] if isinstance(value, list) else value
    mask = _integers(numbers, where, "attention_mask")
    if ((mask != 0) & (mask != 1)).any():
        raise ConfigError(f"{where}: attention_mask holds other values than 0 and 1. Use 1 for a token, 0 for padding.")
    return mask


def require_offsets(tokenizer: Any, where: str) -> None:
    if not tokenizer.is_fast:
        raise ConfigError(
            f"{where}: {type(tokenizer).__name__} can't say which characters a token stands for, so the answers can't "
            "be marked. Use a model with a fast tokenizer, or give tokenized rows."
        )


def _integers(value: Any, where: str, column: str) -> Array:
    if isinstance(value, np.ndarray):
        return value
    value = as_nested(value)
    # Tools that know only one kind of number write 5 as 5.0.
    if isinstance(value, list) and all(type(x) is int or (type(x) is float and x.is_integer()) for x in value):
        try:
            return np.array(value, np.int64)
        except OverflowError:
            pass
    raise ConfigError(f"{where}: {column} should be a list of whole numbers, such as [464, 3290], not {value!r:.40}.")
