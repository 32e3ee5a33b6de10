"""Timing each contender in fresh processes."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch.multiprocessing

import raypipe
from benchmarks.peers import Peer, serve
from benchmarks.workloads import CLIP, DEVICES, LEARNING_RATE, Timing, Workload


def time_raypipe(workload: Workload, **changes: Any) -> Timing:
    """With the default `alg`, cuts and `agg`."""
    with tempfile.TemporaryDirectory() as out:
        config = {
            "model": workload.model,
            "task": workload.task,
            "data": {"train": workload.rows, "shuffle": False},
            "device": workload.device,
            "stages": DEVICES,
            "batch": workload.batch,
            "steps": workload.steps,
            "precision": workload.precision,
            "optimizer": {"name": "adamw", "lr": LEARNING_RATE, "clip": CLIP, "schedule": "constant"},
            "out": out,
        }
        result = raypipe.train(config | changes, quiet=True)
        memory = pd.read_parquet(result.path / "stages.parquet").groupby("stage")["peak_memory"].max()
        forecast = json.loads((result.path / "plan.json").read_bytes())["step_seconds"]
    return Timing(list(result.steps["seconds"]), list(result.steps["loss"]), list(memory), forecast)


def time_peer(peer: Peer, workload: Workload, environment: Mapping[str, str] | None = None) -> Timing:
    (timing,) = time_peers([peer], workload, environment)
    return timing


def time_peers(
    peers: Sequence[Peer], workload: Workload, environment: Mapping[str, str] | None = None
) -> Iterator[Timing]:
    """One after the other, in the same processes."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        with patch.dict(os.environ, {**loopback, "TRANSFORMERS_VERBOSITY": "error", **(environment or {})}):
            arguments = (list(peers), workload, f"file://{folder}/meeting", results)
            processes = torch.multiprocessing.spawn(serve, arguments, peers[0].processes, join=False)
        ended = False
        while not ended:
            ended = processes.join(timeout=1)
            while not results.empty():
                yield results.get()
