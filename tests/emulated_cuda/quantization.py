"""The CUDA back end of bitsandbytes, which this file replaces. It runs the CPU's kernels on host views."""

import torch
from torch.utils._pytree import tree_map_only

from tests.emulated_cuda.kernels import host_view

_OPERATORS = ("quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise", "int8_vectorwise_quant")
_registrations = torch.library.Library("bitsandbytes", "IMPL", "CUDA")  # they last as long as this object


def _make_kernel(operator):
    def kernel(*arguments):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        if len({tensor.device for tensor in tensors}) > 1 or not all(tensor.is_contiguous() for tensor in tensors):
            raise RuntimeError(f"{operator} reads its tensors through pointers: they must be contiguous, on one device")

        def to_device(result):
            on_device = torch.empty(result.shape, dtype=result.dtype, device=tensors[0].device)
            host_view(on_device).copy_(result)
            return on_device

        return tree_map_only(torch.Tensor, to_device, operator(*tree_map_only(torch.Tensor, host_view, arguments)))

    return kernel


for _name in _OPERATORS:
    _registrations.impl(_name, _make_kernel(getattr(torch.ops.bitsandbytes, _name).default))
