"""Timing a contender, which is raypipe or one of its peers, in fresh processes."""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
import torch.distributed as dist
import torch.multiprocessing

import raypipe
from benchmarks.peers import Peer, load_model
from benchmarks.workloads import LEARNING_RATE, MAX_GRAD_NORM, NUM_DEVICES, BenchmarkWorkload, Timing, TrainStep
from raypipe.engine.cpu_heap import FAST_HEAP, LEAN_HEAP
from raypipe.engine.memory import peak_memory, release_memory

_PEER_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


def time_raypipe(workload: BenchmarkWorkload, **overrides: Any) -> Timing:
    """Time raypipe with its default `alg`, cuts and `agg`. Its cache is empty, so it plans as a first run does."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, RAYPIPE_CACHE=f"{folder}/cache"):
        config = {
            "model": workload.model,
            "task": workload.task,
            "data": {"train": workload.data_path, "shuffle": False},
            "device": workload.device,
            "stages": NUM_DEVICES,
            "batch": workload.batch,
            "steps": workload.steps,
            "precision": workload.precision,
            "optimizer": {"name": "adamw", "lr": LEARNING_RATE, "clip": MAX_GRAD_NORM, "schedule": "constant"},
            "out": f"{folder}/run",
        }
        if workload.lora_rank:
            config["lora"] = {"r": workload.lora_rank, "alpha": 2 * workload.lora_rank, "merge": False}
            config["frozen_precision"] = "nf4" if workload.is_quantized else workload.precision
        result = raypipe.train(config | overrides, quiet=True)
        stages = pd.read_parquet(result.path / "stages.parquet")
        plan = json.loads((result.path / "plan.json").read_bytes())
    return Timing(
        seconds=list(result.steps["seconds"]),
        losses=list(result.steps["loss"]),
        peak_bytes=list(stages.groupby("stage")["peak_memory"].max()),
        forecast_seconds=plan["step_seconds"],
        forecast_bytes=[stage["memory"] for stage in plan["forecast"]],
    )


def time_peer(peer: Peer, workload: BenchmarkWorkload) -> Timing:
    """Time one peer."""
    (timing,) = time_peers([peer], workload)
    return timing


def time_peers(peers: Sequence[Peer], workload: BenchmarkWorkload) -> Iterator[Timing]:
    """Yield the timing of each peer. They run in turn in the same processes, so all must use the same number."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    heap = LEAN_HEAP if workload.has_lean_heap else FAST_HEAP
    with tempfile.TemporaryDirectory() as folder:
        with patch.dict(os.environ, _PEER_ENVIRONMENT | heap.environment):
            arguments = (list(peers), workload, f"file://{folder}/rendezvous", results)
            processes = torch.multiprocessing.spawn(_run_rank, arguments, peers[0].processes, join=False)
        finished = False
        while not finished:
            finished = processes.join(timeout=1)
            while not results.empty():
                yield results.get()


def _run_rank(rank: int, peers: list[Peer], workload: BenchmarkWorkload, init_method: str, results: Any) -> None:
    """Train with each peer as one of its processes. Rank 0 puts the timings on the queue `results`."""
    world_size = peers[0].processes
    cores = sorted(os.sched_getaffinity(0))
    torch.set_num_threads(max(1, len(cores) // world_size))
    if workload.device == "cpu" and len(cores) == world_size:  # as raypipe's stages do
        os.sched_setaffinity(0, [cores[rank]])
    if workload.device == "cuda":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        backend = "nccl"
    else:
        device = torch.device("cpu")
        backend = "gloo"
    dist.init_process_group(backend, init_method, rank=rank, world_size=world_size)
    for peer in peers:
        # A variable for the model would keep the other rank's layers in memory, and count them in the peak.
        timing = _time_steps(peer.build_step(load_model(workload), workload, rank, device), workload, device)
        if rank == 0:
            results.put(timing)
    dist.destroy_process_group()


def _time_steps(train_step: TrainStep, workload: BenchmarkWorkload, device: torch.device) -> Timing:
    timing = Timing(seconds=[], losses=[], peak_bytes=[0] * dist.get_world_size())
    examples = workload.read_examples()
    release_memory(device)
    for offset in range(0, workload.steps * workload.batch, workload.batch):
        start_time = time.perf_counter()
        loss = train_step(examples[offset : offset + workload.batch])
        dist.all_reduce(loss)
        timing.losses.append(loss.item())
        timing.seconds.append(time.perf_counter() - start_time)
    dist.all_gather_object(timing.peak_bytes, peak_memory(device))
    return timing
