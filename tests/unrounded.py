"""Linear layers as a GPU trains them in half precision, in plain autograd and with nothing from raypipe.

Autocast rounds each weight gradient to half precision, and then adds it in float32. cuBLAS can leave the rounding out.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


def has_float32_output(device, dtype):
    """Return whether torch can add a product of `dtype` matrices to a float32 one on this device."""
    factor = torch.ones(8, 8, dtype=dtype, device=device)
    try:
        torch.addmm(factor.float(), factor, factor, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True


def leave_weight_grads_unrounded(model, dtype):
    """Make the linear layers of `model` compute their weight gradients in float32, from factors in `dtype`.

    Their outputs and all other gradients stay those of autocast. On a CPU, or a GPU that can't, nothing changes.
    """
    if model.device.type != "cuda" or not has_float32_output(model.device, dtype):
        return
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.forward = partial(_forward, module, dtype)


def _forward(layer, dtype, input):
    output = F.linear(input, layer.weight.detach(), layer.bias)
    with torch.autocast(input.device.type, enabled=False):
        precise = F.linear(input.detach().to(dtype).float(), layer.weight)
    return output + (precise - precise.detach()).to(dtype)  # a zero, through which the weight gets its gradient
