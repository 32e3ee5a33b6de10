"""Pipeline schedules, as data: the instructions that each stage executes, in order.

Start with `synchronous.py`, which has GPipe, 1F1B and the others, each with its timeline. `asynchronous.py` has the
schedule that never flushes, and `algorithms.py` the algorithms that run on it.

`build.py` turns a `Plan` (`plan.py`) into a `Program` (`program.py`), with `merge.py` to order each stage's passes.
`combined.py` orders the passes of several trials that share a pipeline.
`check.py` proves that a program cannot deadlock, and `simulate.py` predicts its time and memory.

The config imports this package, so it must import neither the config nor torch.
"""

from raypipe.schedules.synchronous import SCHEDULES

__all__ = ["SCHEDULES"]
