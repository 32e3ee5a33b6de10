"""Messages over gloo, through host memory. A thread for each link keeps it moving while the stage computes."""

import os
import pickle
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raypipe.errors import PeerLostError, first_line
from raypipe.transports.base import Header, Message, OnDevice, Pending, Wiring, payload

PATIENCE = timedelta(days=20)
"""A link is silent for as long as a stage loads, saves or computes. It is the driver that notices a dead stage."""
_GOODBYE = 0  # in the place of a header's size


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
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._group = gloo_group(dist.PrefixStore("gloo", wiring.store), wiring.stage, wiring.stages, wiring.host)
        self._writers: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "raypipe-send"))
        for peer in wiring.senders:
            threading.Thread(target=self._listen, args=(peer,), name="raypipe-receive", daemon=True).start()

    def send(self, peer: int, message: Message) -> Pending:
        parts = payload(message)
        copied = None
        if any(part.is_cuda for part in parts):
            parts = [part.to("cpu", non_blocking=True) for part in parts]
            copied = torch.cuda.current_stream().record_event()
        return self._writers[peer].submit(self._write, peer, Header.of(message), parts, copied)

    def receive(self, peer: int) -> Pending:
        return OnDevice(self._wiring.inbox.next_from(peer), self._wiring.device)

    def close(self) -> None:
        for peer in (receiver for sender, receiver in self._wiring.links if sender == self._wiring.stage):
            self._writers[peer].submit(self._transfer, self._group.send, peer, [torch.tensor([_GOODBYE])])
            self._writers[peer].shutdown(wait=False)

    def _write(self, peer: int, header: Header, parts: list[Tensor], copied: Any) -> None:
        # gloo takes a message of the wrong size without complaint, so the receiver is told every size first.
        encoded = torch.frombuffer(bytearray(pickle.dumps(header)), dtype=torch.uint8)
        if copied is not None:
            copied.synchronize()
        self._transfer(self._group.send, peer, [torch.tensor([len(encoded)]), encoded, *parts])

    def _listen(self, peer: int) -> None:
        for number in count():
            slot = self._wiring.inbox.slot(peer, number)
            try:
                slot.set_result(self._read(peer))
            except Exception as error:
                slot.set_exception(error.with_traceback(None))  # whose frames would keep this transport alive
                return

    def _read(self, peer: int) -> Message:
        size = torch.empty(1, dtype=torch.int64)
        self._transfer(self._group.recv, peer, [size])
        if int(size) == _GOODBYE:
            raise PeerLostError(f"Stage {peer} has closed its link.")
        encoded = torch.empty(int(size), dtype=torch.uint8)
        self._transfer(self._group.recv, peer, [encoded])
        message: Message = pickle.loads(encoded.numpy().tobytes()).allocate("cpu")
        self._transfer(self._group.recv, peer, payload(message))
        return message

    @staticmethod
    def _transfer(operation: Any, peer: int, parts: list[Tensor]) -> None:
        try:
            for work in [operation([part], peer, 0) for part in parts]:
                work.wait()
        except RuntimeError as error:
            raise PeerLostError(f"The link to stage {peer} broke: {first_line(error)}.") from error
