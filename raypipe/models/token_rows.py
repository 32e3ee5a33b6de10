"""Training a few tokens' rows of a frozen embedding or vocabulary projection, as peft's trainable tokens do.

The layer gains a small parameter that holds those rows, and uses it in their place. Only that parameter has a gradient
and optimizer state. Unlike in peft, the whole matrix is never copied, and the logits stay lazy.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raypipe.errors import ConfigError
from raypipe.ops.lazy_logits import LazyLogits, ReplacedLogits
from raypipe.partition.units import set_forward

ROWS = "trained_token_rows"
"""The name of the parameter in its layer."""
_IDS = "trained_token_ids"


def add_token_rows(model: nn.Module, ids_by_layer: Mapping[str, Sequence[int]]) -> None:
    """Make these tokens' rows trainable in each of the layers that is frozen. Tied layers share their rows."""
    ids_by_weight: dict[int, set[int]] = {}
    for name, ids in ids_by_layer.items():
        layer = model.get_submodule(name)
        if not isinstance(layer, nn.Embedding | nn.Linear):
            raise ConfigError(
                f"lora.targets includes {name}, in which the rows of added tokens are trained. Take it out of "
                "lora.targets, and to train all of it add it to lora.train."
            )
        if not layer.weight.requires_grad:
            ids_by_weight.setdefault(id(layer.weight), set()).update(ids)

    rows_by_weight: dict[int, nn.Parameter] = {}
    for module in model.modules():
        if not isinstance(module, nn.Embedding | nn.Linear) or id(module.weight) not in ids_by_weight:
            continue
        key = id(module.weight)
        sorted_ids = torch.tensor(sorted(ids_by_weight[key]))
        if key not in rows_by_weight:
            rows_by_weight[key] = nn.Parameter(module.weight.detach()[sorted_ids].float())
        module.register_parameter(ROWS, rows_by_weight[key])
        module.register_buffer(_IDS, sorted_ids, persistent=False)


def is_token_rows(name: str) -> bool:
    """Return whether the parameter with this name holds trained rows."""
    return name.endswith(f".{ROWS}")


def layer_of(name: str) -> str:
    """Return the name of the layer whose trained rows have this name."""
    return name.removesuffix(f".{ROWS}")


def token_ids_of(layer: nn.Module) -> Tensor:
    """Return the ids of a layer's trained rows, in rising order."""
    return layer.get_buffer(_IDS)


def use_rows_in_embeddings(model: nn.Module) -> None:
    """Make each embedding that has trained rows look its tokens up there."""
    for module in model.modules():
        if isinstance(module, nn.Embedding) and hasattr(module, ROWS):
            row_of_token = {token: row for row, token in enumerate(token_ids_of(module).tolist())}
            padding_row = row_of_token.get(module.padding_idx)
            set_forward(module, partial(_embedding_forward, module, padding_row, module.forward))


def use_rows_in_heads(model: nn.Module) -> None:
    """Make each vocabulary projection that has trained rows take those tokens' logits from them."""
    for module in model.modules():
        if isinstance(module, nn.Linear) and hasattr(module, ROWS):
            set_forward(module, partial(_head_forward, module, module.forward))


def _embedding_forward(
    layer: nn.Embedding, padding_row: int | None, forward: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """Run the layer's own code, which may scale the rows, and replace only its lookup."""
    with _RowLookupMode(layer, padding_row):
        return forward(*args, **kwargs)


class _RowLookupMode(TorchFunctionMode):
    """Takes the result of `F.embedding` from a layer's trained rows, for the tokens that have one."""

    def __init__(self, layer: nn.Embedding, padding_row: int | None) -> None:
        super().__init__()
        self.layer = layer
        self.padding_row = padding_row

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not F.embedding or args[1] is not self.layer.weight:
            return result
        ids = args[0].contiguous()
        trained_ids = token_ids_of(self.layer)
        row_indices = torch.searchsorted(trained_ids, ids).clamp(max=len(trained_ids) - 1)
        trained = F.embedding(row_indices, getattr(self.layer, ROWS), self.padding_row)
        return torch.where((trained_ids[row_indices] == ids)[..., None], trained, result)


def _head_forward(head: nn.Linear, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    logits = forward(input)
    ids = token_ids_of(head)
    bias = None if head.bias is None else head.bias[ids]
    replaced = ReplacedLogits(ids, F.linear(input, getattr(head, ROWS), bias).to(logits.dtype))
    if isinstance(logits, LazyLogits):
        logits.replaced = replaced
        return logits
    return logits.index_copy(-1, ids, replaced.values)
