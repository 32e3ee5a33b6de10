"""Mapping a function over a stream of items, in order and in bounded memory, on several processes if that pays."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import cloudpickle
import loky

from raypipe.errors import RunError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MIN_BYTES_FOR_PROCESSES = 16 << 20  # each process takes seconds to import torch
_MAX_DEFAULT_PROCESSES = 8
_PENDING_ITEMS_PER_PROCESS = 2
_PROCESS_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "CUDA_VISIBLE_DEVICES": "",
}

_mapped_function: Any = None
"""In a process of the pool, the function that it applies. It is sent once, not with every item."""


def choose_process_count(data_bytes: int) -> int:
    """Return the default of `data.workers` for a split of this size."""
    if data_bytes < _MIN_BYTES_FOR_PROCESSES:
        return 1
    return min(loky.cpu_count(), _MAX_DEFAULT_PROCESSES)


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], processes: int) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order. With one process, it is this one.

    The processes are fresh interpreters, because a fork would inherit the locks of torch's and Ray's threads and hang.
    They come from loky because, unlike those of `multiprocessing`, they don't run the user's script again.
    """
    if processes == 1:
        yield from map(function, items)
        return
    pool = loky.ProcessPoolExecutor(
        processes, initializer=_set_up_process, initargs=(cloudpickle.dumps(function),), env=dict(_PROCESS_ENVIRONMENT)
    )
    try:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(_call_mapped_function, item))
            if len(pending) > _PENDING_ITEMS_PER_PROCESS * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except loky.BrokenProcessPool:
        raise RunError(
            "A process that prepares the data died, perhaps for lack of memory. Lower data.workers."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _set_up_process(pickled_function: bytes) -> None:
    global _mapped_function
    _mapped_function = cloudpickle.loads(pickled_function)
    gc.freeze()  # loky collects garbage every second, which is slow with all the imports to go through


def _call_mapped_function(item: Any) -> Any:
    return _mapped_function(item)
