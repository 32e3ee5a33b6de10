"""Benchmarks of raypipe's speed and memory use. docs/benchmarks.md gives their commands and results.

`python -m benchmarks` compares raypipe with its peers, the other ways to train a model on the same two devices. Read
`__main__.py` first, then `peers.py`. `asynchronous`, `lifetime`, `memory`, `overhead`, `plans`, `preparation` and
`simulation` measure raypipe alone, and each runs as `python -m benchmarks.NAME`.
"""
