"""Messages over gloo, through host memory. A thread for each link keeps it moving while the stage computes."""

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
from raypipe.transports.base import Header, Message, OnDevice, PendingTransfer, Rendezvous, payload

PATIENCE = timedelta(days=20)
"""A link is silent for as long as a stage loads, saves or computes. It is the driver that notices a dead stage."""
_FRAME = 4096
"""The bytes of a message's first part, which has its header. Each further part costs a handshake and wakes a thread."""
_SIZE = struct.Struct("<Q")
_GOODBYE = b""  # in the place of a header


def gloo_group(store: Any, rank: int, size: int, host: str) -> Any:
    """A group of its own, which leaves `torch.distributed`'s default group to the user."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=host)]
    options._timeout = PATIENCE
    try:
        return gloo(store, rank, size, options)
    except RuntimeError as error:
        raise PeerLostError(
            f"The stages could not connect: {first_line(error)}. On a node with two networks, set GLOO_SOCKET_IFNAME."
        ) from error


class GlooTransport:
    def __init__(self, wiring: Rendezvous) -> None:
        self._wiring = wiring
        self._group = gloo_group(dist.PrefixStore("gloo", wiring.store), wiring.stage, wiring.stages, wiring.host)
        self._writers: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "raypipe-send"))
        for peer in wiring.senders:
            threading.Thread(target=self._listen, args=(peer,), name="raypipe-receive", daemon=True).start()

    def send(self, peer: int, message: Message) -> PendingTransfer:
        header, parts = Header.of(message), payload(message)
        if self._wiring.device.type == "cpu":  # no copy to wait for, and so no need to wait for another thread either
            return self._writers[peer].submit(_wait, peer, self._post(peer, header, parts))
        copied = None
        if any(part.is_cuda for part in parts):
            parts = [part.to("cpu", non_blocking=True) for part in parts]
            copied = torch.cuda.current_stream().record_event()

        def write() -> None:
            if copied is not None:
                copied.synchronize()
            _wait(peer, self._post(peer, header, parts))

        return self._writers[peer].submit(write)

    def receive(self, peer: int) -> PendingTransfer:
        return OnDevice(self._wiring.inbox.next_from(peer), self._wiring.device)

    def close(self) -> None:
        for peer in (receiver for sender, receiver in self._wiring.links if sender == self._wiring.stage):
            self._writers[peer].submit(self._say_goodbye, peer)
            self._writers[peer].shutdown(wait=False)

    def _say_goodbye(self, peer: int) -> None:
        _wait(peer, _start(self._group.send, peer, _framed(_GOODBYE)))

    def _post(self, peer: int, header: Header, parts: list[Tensor]) -> list[Any]:
        # gloo takes a message of the wrong size without complaint, so the receiver is told every size first.
        is_small = sum(map(len, parts)) <= _FRAME // 2
        head = pickle.dumps((header, [each.numpy().tobytes() for each in parts] if is_small else None))
        return _start(self._group.send, peer, _framed(head) + ([] if is_small else parts))

    def _listen(self, peer: int) -> None:
        for number in count():
            slot = self._wiring.inbox.slot(peer, number)
            try:
                slot.set_result(self._read(peer))
            except Exception as error:
                slot.set_exception(error.with_traceback(None))  # whose frames would keep this transport alive
                return

    def _read(self, peer: int) -> Message:
        head = self._read_frames(peer)
        if head == _GOODBYE:
            raise PeerLostError(f"Stage {peer} has closed its link.")
        header, enclosed = pickle.loads(head)
        message: Message = header.allocate("cpu")
        if enclosed is None:
            self._fill(peer, payload(message))
        for part, content in zip(payload(message), enclosed, strict=True) if enclosed else ():
            part.numpy().data[:] = content
        return message

    def _read_frames(self, peer: int) -> bytes:
        first = bytearray(_FRAME)
        self._fill(peer, [_as_tensor(first)])
        end = _SIZE.size + _SIZE.unpack_from(first)[0]
        if rest := bytearray(max(0, end - _FRAME)):
            self._fill(peer, [_as_tensor(rest)])
        return bytes((first + rest)[_SIZE.size : end])

    def _fill(self, peer: int, parts: list[Tensor]) -> None:
        _wait(peer, _start(self._group.recv, peer, parts))


def _start(operation: Any, peer: int, parts: list[Tensor]) -> list[Any]:
    with _link_to(peer):
        return [operation([part], peer, 0) for part in parts]


def _wait(peer: int, works: list[Any]) -> None:
    with _link_to(peer):
        for work in works:
            work.wait()


@contextmanager
def _link_to(peer: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"The link to stage {peer} broke: {first_line(error)}.") from error


def _framed(head: bytes) -> list[Tensor]:
    """A frame with the size and the start of `head`, and then any rest."""
    whole = bytearray(_SIZE.pack(len(head)) + head).ljust(_FRAME, b"\0")
    return [_as_tensor(each) for each in (whole[:_FRAME], whole[_FRAME:]) if each]


def _as_tensor(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
