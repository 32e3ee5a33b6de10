"""The operators for which a CPU has no kernel, or one that accepts less than CUDA's does.

They compute on host views, so that their temporaries don't count as device memory.
"""

import torch

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_aten = torch.ops.aten
_registrations = torch.library.Library("aten", "IMPL", "CUDA")  # they last as long as this object


def install():
    """Register these kernels for CUDA tensors."""
    kernels = {
        "mm.dtype": _mm,
        "mm.dtype_out": _mm,
        "addmm.dtype": _addmm,
        "addmm.dtype_out": _addmm,
        "_softmax": _softmax_kernel(_aten._softmax.out),
        "_log_softmax": _softmax_kernel(_aten._log_softmax.out),
        "_softmax_backward_data": _softmax_backward_kernel(_aten._softmax_backward_data),
        "_log_softmax_backward_data": _softmax_backward_kernel(_aten._log_softmax_backward_data),
        "histc": _histc,
        "record_stream": lambda tensor, stream: None,  # freed memory is never still in use
    }
    for name, kernel in kernels.items():
        _registrations.impl(name, kernel)


def host_view(tensor):
    """Return a host tensor over a CUDA tensor's memory. No card has this, and it is not counted as a wait."""
    return torch.ops.emulated_cuda.host_view(tensor.detach())


def _host_views(*tensors):
    devices = list(dict.fromkeys(str(tensor.device) for tensor in tensors))
    if len(devices) > 1:
        found = " and ".join(devices)
        raise RuntimeError(f"Expected all tensors to be on the same device, but found at least two devices, {found}!")
    return [host_view(tensor) for tensor in tensors]


def _to_device(result, like, dtype):
    return torch.empty(result.shape, dtype=dtype, device=like.device).copy_(result, non_blocking=True)


def _mm(mat1, mat2, out_dtype, *, out=None):
    return _addmm(mat1.new_zeros((), dtype=out_dtype), mat1, mat2, out_dtype, beta=0, out=out)


def _addmm(bias, mat1, mat2, out_dtype, *, beta=1, alpha=1, out=None):
    """A product of half-precision matrices that is summed and returned in float32."""
    if mat1.dtype != mat2.dtype:
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {mat1.dtype} and {mat2.dtype}")
    if out_dtype != mat1.dtype and not (out_dtype == torch.float32 and mat1.dtype in _HALF_DTYPES):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if bias.dtype not in (out_dtype, mat1.dtype):
        raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")

    operands = [view.to(out_dtype) for view in _host_views(bias, mat1, mat2)]
    with torch.autocast("cpu", enabled=False):
        result = torch.addmm(*operands, beta=beta, alpha=alpha)
    if out is None:
        return _to_device(result, mat1, out_dtype)
    _, out_view = _host_views(mat1, out.resize_(result.shape))
    out_view.copy_(result)
    return out


def _softmax_kernel(out_operator):
    """Only on CUDA does a softmax of float16 return float32 without a cast before it."""

    def kernel(logits, dim, half_to_float):
        if half_to_float:
            result = out_operator(host_view(logits).float(), dim, False, out=torch.empty(0, dtype=torch.float32))
            return _to_device(result, logits, torch.float32)
        return out_operator(logits, dim, False, out=logits.new_empty(logits.shape))

    return kernel


def _softmax_backward_kernel(operator):
    def kernel(grad_output, output, dim, input_dtype):
        result = operator(*_host_views(grad_output, output), dim, output.dtype)
        return _to_device(result, output, input_dtype)

    return kernel


def _histc(values, bins=100, min=0, max=0):
    """Only CUDA's takes integers. Without a range, it first reads the extremes."""
    if min == max:
        torch.ops.emulated_cuda.report_host_wait()
    return _to_device(torch.histc(host_view(values).double(), bins, min, max), values, values.dtype)
