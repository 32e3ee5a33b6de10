"""gloo as a CUDA build of torch has it: an all-reduce takes CUDA tensors, and a send or a receive does not."""

import torch.distributed as dist

from tests.emulated_cuda.kernels import host_view


def install():
    """Change the methods of `ProcessGroupGloo`."""
    group = dist.ProcessGroupGloo
    group.allreduce = _accepting_cuda(group.allreduce)
    group.send = _refusing_cuda(group.send)
    group.recv = _refusing_cuda(group.recv)


def _accepting_cuda(method):
    def call(group, tensors, *arguments):
        return method(group, [host_view(tensor) if tensor.is_cuda else tensor for tensor in tensors], *arguments)

    return call


def _refusing_cuda(method):
    def call(group, tensors, *arguments):
        if any(tensor.is_cuda for tensor in tensors):  # on a card, gloo would hand the device's address to a socket
            raise RuntimeError("gloo can't send or receive a CUDA tensor: Bad address")
        return method(group, tensors, *arguments)

    return call
