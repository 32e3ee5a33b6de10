"""Calls to stages in processes that are not raypipe's own actors, such as the workers of Ray Train."""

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

from raypipe.runtime.actor import SIDE_THREADS, CallThread, StageActor


@dataclass(frozen=True)
class _Sealed:
    """Unpickles as what it holds. So the switchboard passes on what it could not import or find."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)


class RpcRelay:
    """An actor that keeps each call until its stage fetches it, and each answer until it is there."""

    def __init__(self) -> None:
        self._queues: dict[int, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._numbers = count()

    async def call(self, worker: int, lane: CallThread, request: bytes) -> _Sealed:
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._queues[worker].put_nowait((number, lane, request))
        return _Sealed(await answer)

    async def fetch(self, worker: int) -> Any:
        return await self._queues[worker].get()

    async def answer(self, number: int, content: bytes) -> None:
        self._answers.pop(number).set_result(content)

    async def tell(self, worker: int, news: Any) -> None:
        self._queues[worker].put_nowait((None, None, news))


@dataclass(frozen=True)
class BoardLine:
    board: Any
    worker: int

    def __call__(self, lane: CallThread, method: str, *args: Any) -> Any:
        return self.board.call.remote(self.worker, lane, cloudpickle.dumps((method, args)))


def serve(board: Any, worker: int, on_news: Callable[[Any], bool]) -> None:
    """Be that worker's stage. What is told to it goes to `on_news`, in this thread, until that returns False."""
    stage = StageActor()
    lanes = {lane: ThreadPoolExecutor(SIDE_THREADS.get(lane, 1), f"raypipe-{lane}") for lane in CallThread}

    def attend(number: int, request: bytes) -> None:
        board.answer.remote(number, cloudpickle.dumps(stage.attempt("relayed", request)))

    try:
        while True:
            number, lane, content = ray.get(board.fetch.remote(worker))
            if number is not None:
                lanes[lane].submit(attend, number, content)
            elif not on_news(content):
                return
    finally:
        for each in lanes.values():
            each.shutdown(wait=False, cancel_futures=True)
