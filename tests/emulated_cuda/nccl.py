"""An emulated `ProcessGroupNCCL`, carried over gloo on loopback.

As with NCCL, a communicator connects at its first operation, has no tags, and runs its operations in order beside the
caller. Unlike NCCL's, `Work.wait` holds up the host, since there is no stream to hold up.

`EMULATED_NCCL_FAULT` makes the first operation of a communicator fail: `hang` blocks for ever, `p2p` raises the
error of cards without peer access, and `abort` prints a network error and ends the process, as torch's watchdog thread
does. `NCCL_P2P_DISABLE=1` cures them all.
"""

import itertools
import os
import queue
import threading
import weakref
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.emulated_cuda.kernels import host_view

VERSION = (2, 29, 7)
_TAG = 0
_POLL_SECONDS = 0.05


class LogEntry(NamedTuple):
    """One call that this process made."""

    operation: str
    """"send", "recv", "allreduce", "wait" (for one of those), "shutdown" or "abort"."""
    communicator: int
    """The communicator's `number`: this process counts them in the order in which it creates them."""
    stream: int
    """The `stream_id` of the caller's current stream. The default stream's is 0."""


log = []
"""A `LogEntry` for every call so far. A test may clear it."""

_communicator_numbers = itertools.count()
_communicators = weakref.WeakSet()


def install():
    """Add NCCL to torch. `init_process_group` does not get it."""
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    torch.cuda.nccl.version = lambda: VERSION


def wait_for_transfers():
    """Block until every communicator has finished its operations, as `torch.cuda.synchronize` does."""
    for communicator in list(_communicators):
        communicator.drain()


def _record(operation, communicator_number):
    log.append(LogEntry(operation, communicator_number, torch.cuda.current_stream().stream_id))


class Work:
    """An operation that a communicator has queued."""

    def __init__(self, communicator_number, aborted):
        self._communicator_number = communicator_number
        self._aborted = aborted
        self._finished = threading.Event()
        self._error = None

    def is_completed(self):
        return self._finished.is_set() or self._aborted.is_set()

    def wait(self, timeout=None):
        _record("wait", self._communicator_number)
        self.block()
        if not self._finished.is_set():
            raise dist.DistBackendError("NCCL communicator was aborted.")
        if self._error is not None:
            raise _nccl_error("remote process exited or there was a network error", "ncclRemoteError", self._error)
        return True

    def block(self):
        """Return once the operation has finished, failed or been aborted."""
        while not self.is_completed():
            self._finished.wait(_POLL_SECONDS)

    def run(self, start):
        """Carry out the operation. `start` returns gloo's `Work` for it."""
        try:
            start().wait()
        except RuntimeError as error:
            self._error = str(error)
        self._finished.set()


class ProcessGroupNCCL:
    """One rank's end of a communicator."""

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream
            self._timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options=None):
        self.options = options or self.Options()
        self.number = next(_communicator_numbers)
        self._store = dist.PrefixStore("emulated nccl", store)
        self._rank = rank
        self._size = size
        self._gloo = None
        self._queue = queue.SimpleQueue()
        self._last_work = None
        self._aborted = threading.Event()
        self._is_closed = False
        self._end_thread = weakref.finalize(self, self._queue.put, None)
        self._end_thread.atexit = False  # a thread that wakes while Python exits can crash it
        _communicators.add(self)

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def send(self, tensors, peer, tag):
        return self._enqueue("send", tensors, peer, _TAG)

    def recv(self, tensors, peer, tag):
        return self._enqueue("recv", tensors, peer, _TAG)

    def allreduce(self, tensors, *options):
        return self._enqueue("allreduce", tensors, *options)

    def shutdown(self):
        """Wait for the queued operations, and close."""
        _record("shutdown", self.number)
        self.drain()
        self._close()

    def abort(self):
        """Give up the queued operations, and close."""
        _record("abort", self.number)
        self._aborted.set()
        self._close()

    def drain(self):
        """Block until the queued operations have ended. NCCL has no such method."""
        if self._last_work is not None:
            self._last_work.block()

    def _close(self):
        self._is_closed = True
        self._gloo = None
        self._end_thread()

    def _enqueue(self, operation, tensors, *arguments):
        (tensor,) = tensors
        if not tensor.is_cuda:
            raise ValueError("Tensors must be CUDA and dense")
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        if self._is_closed:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self._rank}.")
        _record(operation, self.number)
        if self._gloo is None:
            self._connect(tensor.device)
        self._last_work = Work(self.number, self._aborted)
        self._queue.put((self._last_work, partial(getattr(self._gloo, operation), [host_view(tensor)], *arguments)))
        return self._last_work

    def _connect(self, device):
        """Block until every rank has reached its first operation."""
        _inject_fault()
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = self.options._timeout
        card = f"{torch.cuda.get_device_properties(device).uuid} of host {os.environ.get('NCCL_HOSTID', 'localhost')}"
        self._store.set(f"card {self._rank}", card)
        gloo = dist.ProcessGroupGloo(self._store, self._rank, self._size, options)

        cards = {self._store.get(f"card {rank}") for rank in range(self._size)}
        if len(cards) < self._size:
            raise _nccl_error("invalid usage", "ncclInvalidUsage", f"Duplicate GPU detected : two ranks are on {card}")
        self._gloo = gloo
        threading.Thread(target=_run_in_order, args=(self._queue,), name="emulated-nccl", daemon=True).start()


def _run_in_order(operations):
    """A communicator's thread. It ends at None, and holds no tensor while it is idle."""
    while (operation := operations.get()) is not None:
        work, start = operation
        work.run(start)
        del operation, start


def _inject_fault():
    fault = os.environ.get("EMULATED_NCCL_FAULT")
    if fault not in (None, "", "hang", "p2p", "abort"):
        raise ValueError(f"EMULATED_NCCL_FAULT={fault} is none of hang, p2p and abort.")
    if os.environ.get("NCCL_P2P_DISABLE") == "1":
        return
    if fault == "hang":
        threading.Event().wait()
    if fault == "abort":
        error = _nccl_error("there was a network error", "ncclRemoteError", "NET/IB: Got completion with error 12")
        os.write(2, f"  what():  Process group watchdog thread terminated with exception: {error}\n".encode())
        os._exit(134)
    if fault == "p2p":
        cause = "Cuda failure 217 'peer access is not supported between these two devices'"
        raise _nccl_error(
            "unhandled cuda error (run with NCCL_DEBUG=INFO for details)", "ncclUnhandledCudaError", cause
        )


_EXPLANATIONS = {
    "ncclUnhandledCudaError": "Call to CUDA function failed.",
    "ncclInvalidUsage": "This usually reflects invalid usage of NCCL library.",
    "ncclRemoteError": "A call failed possibly due to a network error or a remote process exiting prematurely.",
}


def _nccl_error(summary, code, cause):
    """Return an error in the layout that torch gives NCCL's, where only the last line has the cause."""
    version = ".".join(map(str, VERSION))
    return dist.DistBackendError(
        f"NCCL error in: torch/csrc/distributed/c10d/NCCLUtils.cpp:93, {summary}, NCCL version {version}\n"
        f"{code}: {_EXPLANATIONS[code]}\nLast error:\n{cause}"
    )
