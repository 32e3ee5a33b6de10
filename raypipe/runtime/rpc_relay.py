"""Remote calls to stages in processes that are not raypipe's own actors, such as the workers of Ray Train.

Such a process can't be called, so it fetches its calls from a relay actor, and sends the results back there. The
relay's process imports this module, which is why this module does not import torch.
"""

import asyncio
import pickle
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray
from ray import cloudpickle

from raypipe.runtime.actor import StageActor
from raypipe.runtime.rpc import SIDE_THREAD_COUNTS, CallThread


@dataclass(frozen=True)
class _RelayedCall:
    """A call on its way to a worker."""

    call_id: int
    thread: CallThread
    request: bytes
    """The method's name and arguments, pickled."""


@dataclass(frozen=True)
class _PickledResult:
    """Unpickles as the value that it holds. So the relay can pass on values that it could not unpickle itself."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


class RpcRelay:
    """An async actor with a queue of calls and notifications for each worker."""

    def __init__(self) -> None:
        self._queues: dict[int, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._pending_results: dict[int, asyncio.Future[bytes]] = {}
        self._call_ids = count()

    async def call(self, worker: int, thread: CallThread, request: bytes) -> _PickledResult:
        """Queue a call for `worker`, and return its result once the worker has sent that."""
        call_id = next(self._call_ids)
        result = asyncio.get_running_loop().create_future()
        self._pending_results[call_id] = result
        self._queues[worker].put_nowait(_RelayedCall(call_id, thread, request))
        return _PickledResult(await result)

    async def notify(self, worker: int, notification: Any) -> None:
        """Queue a value for `worker`, to which it sends no result."""
        self._queues[worker].put_nowait(notification)

    async def fetch(self, worker: int) -> Any:
        """Wait for the next call or notification in the queue of `worker`, and return it."""
        return await self._queues[worker].get()

    async def set_result(self, call_id: int, pickled_result: bytes) -> None:
        """Complete a call."""
        self._pending_results.pop(call_id).set_result(pickled_result)


@dataclass(frozen=True)
class RelayClient:
    """The `StageClient` of a worker that runs `serve_relayed_calls`."""

    relay: Any
    worker: int
    node_id: None = None

    def submit(self, thread: CallThread, method: str, *args: Any) -> Any:
        return self.relay.call.remote(self.worker, thread, cloudpickle.dumps((method, args)))


def serve_relayed_calls(relay: Any, worker: int, on_notification: Callable[[Any], None]) -> None:
    """Act as the `StageActor` of `worker`, until it is notified with None.

    Calls run in other threads. Every other notification is passed to `on_notification`, in the caller's thread.
    """
    actor = StageActor()
    executors = {}
    for thread in CallThread:
        executors[thread] = ThreadPoolExecutor(SIDE_THREAD_COUNTS.get(thread, 1), f"raypipe-{thread}")

    def run_call(call: _RelayedCall) -> None:
        result = actor.call("call_pickled", call.request)  # through `call`, which reports a failure to unpickle too
        relay.set_result.remote(call.call_id, cloudpickle.dumps(result))

    try:
        while True:
            item = ray.get(relay.fetch.remote(worker))
            if item is None:
                return
            if isinstance(item, _RelayedCall):
                executors[item.thread].submit(run_call, item)
            else:
                on_notification(item)
    finally:
        for executor in executors.values():
            executor.shutdown(wait=False, cancel_futures=True)
