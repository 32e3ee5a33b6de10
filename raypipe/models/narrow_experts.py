"""Fused experts that are held in 16 bits or fewer, and LoRA on them.

peft adds an adapter to the experts' weights before each pass. That would build, keep and differentiate a float32 tensor
as large as all the experts of a block. Here the adapter's two factors are applied to the tokens instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from raypipe.models import lora
from raypipe.models.overrides import is_overridden
from raypipe.models.weight_specs import has_grouped_product
from raypipe.ops.experts import adding_low_rank
from raypipe.ops.packed_weights import PackedWeight
from raypipe.partition.units import set_forward


def keep_experts_packed(model: nn.Module) -> None:
    """Have ops/experts.py compute the products of such experts, and of their adapters."""
    layer: Any
    for layer in model.modules():
        for name, _ in layer.named_parameters(recurse=False):
            if has_grouped_product(layer, name):
                # For a few tokens, transformers would otherwise gather a copy of the matrices for each.
                layer.config._experts_implementation = "grouped_mm"
        if hasattr(layer, "get_delta_factors") and has_grouped_product(layer.get_base_layer(), layer.parameter_name):
            set_forward(layer, partial(_adapted_forward, layer, layer.forward))


def _adapted_forward(layer: Any, peft_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    weight = layer.get_param()
    if not isinstance(weight, PackedWeight) or not is_overridden():
        return peft_forward(*args, **kwargs)
    with adding_low_rank(weight, *lora.get_expert_factors(layer)):
        return layer.base_layer(*args, **kwargs)
