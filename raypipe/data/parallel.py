"""A function over a stream of items, in order and in bounded memory, on several processes if that pays."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import cloudpickle
import loky

from raypipe.errors import RunError

A = TypeVar("A")
B = TypeVar("B")

_WORTHWHILE_BYTES = 16 << 20  # a worker takes seconds to import torch
_MOST_BY_DEFAULT = 8
_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
_function: Any = None


def default_workers(size: int) -> int:
    return 1 if size < _WORTHWHILE_BYTES else min(loky.cpu_count(), _MOST_BY_DEFAULT)


def parallel_map(function: Callable[[A], B], items: Iterable[A], workers: int) -> Iterator[B]:
    """Workers are fresh interpreters: a fork would inherit the locks of torch's and Ray's threads, and hang. Unlike
    those of `multiprocessing`, they don't run the user's script again."""
    if workers == 1:
        yield from map(function, items)
        return
    environment = _ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_adopt, initargs=(cloudpickle.dumps(function),), env=environment
    )
    try:
        pending: deque[Any] = deque()
        for item in items:
            pending.append(pool.submit(_apply, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except loky.BrokenProcessPool:
        raise RunError(
            "A process that prepares the data died, perhaps for lack of memory. Lower data.workers."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _adopt(pickled: bytes) -> None:
    global _function
    _function = cloudpickle.loads(pickled)
    gc.freeze()  # loky collects garbage every second, which is slow with all the imports to go through


def _apply(item: Any) -> Any:
    return _function(item)
