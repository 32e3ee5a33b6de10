"""Timing each contender in fresh processes, and the settings that the peers get to choose from."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch.multiprocessing

import raypipe
from benchmarks.peers import LOOPED, SINGLE, V_SHAPED, Peer, Pipelining, serve
from benchmarks.workload import CLIP, DEVICES, LEARNING_RATE, Timing, Workload


def time_raypipe(workload: Workload, **changes: Any) -> Timing:
    """With the default `alg`, cuts and `agg`."""
    with tempfile.TemporaryDirectory() as out:
        config = {
            "model": workload.model,
            "task": "causal_lm",
            "data": {"train": workload.rows, "shuffle": False},
            "device": workload.device,
            "stages": DEVICES,
            "batch": workload.batch,
            "steps": workload.steps,
            "precision": "fp32",
            "optimizer": {"name": "adamw", "lr": LEARNING_RATE, "clip": CLIP, "schedule": "constant"},
            "out": out,
        }
        steps = raypipe.train(config | changes, quiet=True).steps
    return Timing(list(steps["seconds"]), list(steps["loss"]))


def time_peers(peers: list[Peer], workload: Workload, environment: Mapping[str, str] | None = None) -> Iterator[Timing]:
    """One after the other, in the same processes."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        with patch.dict(os.environ, {**loopback, "TRANSFORMERS_VERBOSITY": "error", **(environment or {})}):
            arguments = (peers, workload, f"file://{folder}/meeting", results)
            processes = torch.multiprocessing.spawn(serve, arguments, peers[0].processes, join=False)
        ended = False
        while not ended:
            ended = processes.join(timeout=1)
            while not results.empty():
                yield results.get()


def layouts(blocks: int, micro_batches: int) -> list[Pipelining]:
    """Every schedule, with the cuts that leave the head's process from none to half of the blocks."""
    head = blocks + 1
    found = []
    for spare in sorted({0, 1, 2, blocks // 2} & {*range(blocks - 1)}):
        found += [Pipelining(name, (head - spare,), micro_batches) for name in SINGLE]
        # The head's process also holds the embeddings, and the spare blocks go with those or with the head.
        for early in sorted({0, spare}) if spare < 3 else ():
            first, last = 1 + early, head - (spare - early)
            found += [Pipelining(name, (first, (first + last) // 2, last), micro_batches) for name in V_SHAPED]
        # Or it holds the second piece of four, which can't be empty.
        if 0 < spare < 3:
            first = 1 + (blocks - spare) // 2
            found += [Pipelining(name, (first, first + spare, head), micro_batches) for name in LOOPED]
    return found
