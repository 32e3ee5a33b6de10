"""Messages over gloo, through host memory. Threads keep the links moving while the stage computes.

gloo accepts a message of the wrong size without complaint, so the receiver is told every size first. A message is:

1. A frame of fixed size, with the length of the pickled header and as much of that header as fits.
2. The rest of the header, if there is any.
3. One buffer for each tensor. Each send costs a handshake and wakes a thread, so the tensors of a small message
   travel inside the header instead.
"""

import os
import pickle
import struct
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raypipe.errors import PeerLostError
from raypipe.messages import first_line
from raypipe.transports.base import (
    Message,
    MessageHeader,
    PendingHostReceive,
    PendingTransfer,
    Rendezvous,
    as_byte_buffers,
)

LINK_TIMEOUT = timedelta(days=20)
"""A link is silent for as long as a stage loads, saves or computes. It is the driver that notices a dead stage."""

_FRAME_BYTES = 4096
_MAX_INLINE_BYTES = _FRAME_BYTES // 2
_LENGTH_PREFIX = struct.Struct("<Q")
_END_OF_STREAM = b""  # sent in the place of a header
_TAG = 0


def new_gloo_group(store: Any, rank: int, world_size: int, host: str) -> Any:
    """Return a gloo process group that listens on `host`. `torch.distributed`'s default group is left to the user."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if interface:
        options._devices = [gloo.create_device(interface=interface)]
    else:
        options._devices = [gloo.create_device(hostname=host)]
    options._timeout = LINK_TIMEOUT
    try:
        return gloo(store, rank, world_size, options)
    except RuntimeError as error:
        raise PeerLostError(f"gloo could not connect: {first_line(error)}.") from error


class GlooTransport:
    """A `Transport` with one thread for each outgoing link, and one that reads ahead on each incoming link."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        store = dist.PrefixStore("gloo", rendezvous.store)
        self._group = new_gloo_group(store, rendezvous.rank, rendezvous.world_size, rendezvous.host)
        self._send_threads: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "raypipe-send"))
        for peer in rendezvous.senders:
            threading.Thread(target=self._receive_loop, args=(peer,), name="raypipe-receive", daemon=True).start()

    def send(self, peer: int, message: Message) -> PendingTransfer:
        header = MessageHeader.from_message(message)
        buffers = as_byte_buffers(message)
        if self._rendezvous.device.type == "cpu":
            # There is no copy to wait for, so the send can start without waiting for the other thread.
            return self._send_threads[peer].submit(_wait_all, peer, self._start_send(peer, header, buffers))

        copy_done = None
        if any(buffer.is_cuda for buffer in buffers):
            buffers = [buffer.to("cpu", non_blocking=True) for buffer in buffers]
            copy_done = torch.cuda.current_stream().record_event()

        def send_after_copy() -> None:
            if copy_done is not None:
                copy_done.synchronize()
            _wait_all(peer, self._start_send(peer, header, buffers))

        return self._send_threads[peer].submit(send_after_copy)

    def receive(self, peer: int) -> PendingTransfer:
        return PendingHostReceive(self._rendezvous.inbox.next_from(peer), self._rendezvous.device)

    def close(self) -> None:
        for peer in self._rendezvous.receivers:
            self._send_threads[peer].submit(self._send_end_of_stream, peer)
            self._send_threads[peer].shutdown(wait=False)

    def _send_end_of_stream(self, peer: int) -> None:
        _wait_all(peer, _start_all(self._group.send, peer, _frame_header(_END_OF_STREAM)))

    def _start_send(self, peer: int, header: MessageHeader, buffers: list[Tensor]) -> list[Any]:
        """Start sending a message whose buffers are in host memory, and return gloo's `Work` objects."""
        inline_data = None
        if sum(map(len, buffers)) <= _MAX_INLINE_BYTES:
            inline_data = [buffer.numpy().tobytes() for buffer in buffers]
            buffers = []
        frames = _frame_header(pickle.dumps((header, inline_data)))
        return _start_all(self._group.send, peer, frames + buffers)

    def _receive_loop(self, peer: int) -> None:
        """Put every message from `peer` into the inbox, until the link closes or breaks."""
        for sequence_number in count():
            future = self._rendezvous.inbox.get_future(peer, sequence_number)
            try:
                future.set_result(self._receive_message(peer))
            except Exception as error:
                future.set_exception(error.with_traceback(None))  # a traceback would keep this transport alive
                return

    def _receive_message(self, peer: int) -> Message:
        pickled_header = self._receive_header(peer)
        if pickled_header == _END_OF_STREAM:
            raise PeerLostError(f"Stage {peer} has closed its link.")
        header, inline_data = pickle.loads(pickled_header)
        message: Message = header.allocate("cpu")
        if inline_data is None:
            self._receive_into(peer, as_byte_buffers(message))
        elif inline_data:
            for buffer, data in zip(as_byte_buffers(message), inline_data, strict=True):
                buffer.numpy().data[:] = data
        return message

    def _receive_header(self, peer: int) -> bytes:
        frame = bytearray(_FRAME_BYTES)
        self._receive_into(peer, [_as_tensor(frame)])
        header_end = _LENGTH_PREFIX.size + _LENGTH_PREFIX.unpack_from(frame)[0]
        overflow = bytearray(max(0, header_end - _FRAME_BYTES))
        if overflow:
            self._receive_into(peer, [_as_tensor(overflow)])
        return bytes((frame + overflow)[_LENGTH_PREFIX.size : header_end])

    def _receive_into(self, peer: int, buffers: list[Tensor]) -> None:
        _wait_all(peer, _start_all(self._group.recv, peer, buffers))


def _start_all(operation: Any, peer: int, buffers: list[Tensor]) -> list[Any]:
    """Start a group's `send` or `recv` on each buffer, and return gloo's `Work` objects."""
    with _translate_link_errors(peer):
        return [operation([buffer], peer, _TAG) for buffer in buffers]


def _wait_all(peer: int, works: list[Any]) -> None:
    with _translate_link_errors(peer):
        for work in works:
            work.wait()


@contextmanager
def _translate_link_errors(peer: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"The link to stage {peer} broke: {first_line(error)}.") from error


def _frame_header(pickled_header: bytes) -> list[Tensor]:
    """Return the frame of fixed size, followed by the rest of the header if it does not fit."""
    data = bytearray(_LENGTH_PREFIX.pack(len(pickled_header)) + pickled_header).ljust(_FRAME_BYTES, b"\0")
    frames = [_as_tensor(data[:_FRAME_BYTES])]
    if len(data) > _FRAME_BYTES:
        frames.append(_as_tensor(data[_FRAME_BYTES:]))
    return frames


def _as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
