"""Finding the layers of a model for which raypipe has a fused function, and putting that in their place.

No architecture is named. A norm or a rotary embedding is replaced if its compiled code is the same as Llama's, from
which most recent models copy theirs. Anything else runs its own code.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama
from transformers.pytorch_utils import Conv1D

from raypipe.models import lora
from raypipe.models.overrides import override_function
from raypipe.ops.adapters import FrozenLinear, adapted_linear
from raypipe.ops.layers import arithmetic_dtype, linear_forward
from raypipe.ops.norms import rms_norm
from raypipe.ops.packed_weights import PackedWeight
from raypipe.ops.rotary import rotate
from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.partition.units import set_forward


def _describe_code(function: Any) -> object:
    """Return all that decides what a function does, apart from its globals. For anything else, return a new object."""
    if isinstance(function, nn.Module):  # if the package `kernels` is installed, it wraps functions so
        function = inspect.getclosurevars(function.forward).nonlocals.get("func")
    if not inspect.isfunction(function) or function.__closure__:
        return object()
    code = function.__code__
    constants = [None if value is function.__doc__ else value for value in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants, function.__defaults__


_RMS_NORM = _describe_code(modeling_llama.LlamaRMSNorm.forward)
_ROTARY = {name: _describe_code(getattr(modeling_llama, name)) for name in ("apply_rotary_pos_emb", "rotate_half")}


def fuse_norms(model: nn.Module, has_narrow_activations: bool) -> None:
    """Fuse each RMSNorm. With `has_narrow_activations`, a float32 weight does not make a norm's output float32."""
    classes = {cls for cls in {type(module) for module in model.modules()} if _describe_code(cls.forward) == _RMS_NORM}
    for module in model.modules():
        if type(module) in classes:
            set_forward(module, partial(_norm_forward, module, module.forward, has_narrow_activations))


def _norm_forward(module: Any, original: Callable[[Tensor], Tensor], is_narrow: bool, hidden_states: Tensor) -> Tensor:
    weight = module.weight
    if type(hidden_states) is not Tensor or type(weight) is not nn.Parameter or weight.ndim != 1:
        return original(hidden_states)
    keeps_dtype = hidden_states.dtype is torch.float32 or (
        is_narrow and hidden_states.dtype is arithmetic_dtype(weight)
    )
    if not keeps_dtype or weight.dtype is not torch.float32:
        return original(hidden_states)
    return rms_norm(hidden_states, weight, module.variance_epsilon)


def fuse_rotary_embeddings(model: nn.Module) -> None:
    """Replace the function that applies the rotary embedding, in each Python module that defines a layer."""
    for module_name in {type(layer).__module__ for layer in model.modules()}:
        source = sys.modules.get(module_name)
        if all(_describe_code(getattr(source, name, None)) == code for name, code in _ROTARY.items()):
            override_function(source, "apply_rotary_pos_emb", _apply_rotary_embedding)


def _apply_rotary_embedding(
    original: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> Any:
    are_plain = all(type(tensor) is Tensor for tensor in (q, k, cos, sin))
    if not are_plain or cos.requires_grad or sin.requires_grad or not cos.shape[-1] == q.shape[-1] == k.shape[-1]:
        return original(q, k, cos, sin, unsqueeze_dim)
    return rotate(q, k, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim))


def fuse_adapters(model: nn.Module, grad_queue: WeightGradQueue) -> None:
    """Fuse each plain LoRA adapter with its layer, if that is a linear one to which no other patch has added."""
    for layer in lora.find_plain_linear_adapters(model):
        if getattr(layer.base_layer.forward, "func", None) is linear_forward:
            set_forward(layer, partial(_adapter_forward, layer, lora.get_parts(layer), layer.forward, grad_queue))


def _adapter_forward(
    layer: Any, parts: lora.AdapterParts, original: Callable[[Tensor], Tensor], grad_queue: WeightGradQueue, x: Tensor
) -> Tensor:
    weight = parts.base.weight
    bias = parts.base.bias
    down = parts.down.weight
    are_plain = type(x) is Tensor and type(weight) in (nn.Parameter, PackedWeight) and type(down) is nn.Parameter
    trains_base = weight.requires_grad or (bias is not None and bias.requires_grad)
    if not are_plain or trains_base or layer.disable_adapters:
        return original(x)
    base = FrozenLinear(weight.T if isinstance(parts.base, Conv1D) else weight, bias)
    return adapted_linear(x, parts.dropout(x), base, down, parts.up.weight, parts.scale, grad_queue)
