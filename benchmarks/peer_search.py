"""Finding each peer's fastest settings by short trials."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, pairwise
from typing import TypeVar

import torch

from benchmarks.chat_peers import ChatPeer, Method
from benchmarks.contenders import time_peers
from benchmarks.manual_split import ManualSegment, split_into_layers
from benchmarks.peers import PLACEMENTS, Peer, PipeliningPeer, UnsplitPeer, collate, load_model
from benchmarks.workloads import NUM_DEVICES, BenchmarkWorkload

PeerT = TypeVar("PeerT", bound=Peer)

_CUTS_PER_SCHEDULE = 2
_NUM_FINALISTS = 3
_INITIAL_MICRO_BATCHES = 4
_RUNS_PER_LAYER = 6


def find_best_chat_peer(workload: BenchmarkWorkload, method: Method, processes: int) -> ChatPeer:
    """Return the peer with the fastest number of rows in a micro-batch."""
    share = workload.batch // processes
    candidates = [ChatPeer(method, processes, rows) for rows in range(1, share + 1) if share % rows == 0]
    return rank_by_speed(candidates, workload, steps=4)[0]


def find_best_unsplit(workload: BenchmarkWorkload, processes: int, sort_by_length: bool) -> UnsplitPeer:
    """Return the unsplit peer with the fastest number of micro-batches."""
    candidates = []
    for micro_batches in (1, 2, 4):
        if workload.batch % (micro_batches * processes) == 0:
            candidates.append(UnsplitPeer(processes, micro_batches, sort_by_length))
    return rank_by_speed(candidates, workload, steps=3)[0]


def find_best_pipelining(workload: BenchmarkWorkload) -> PipeliningPeer:
    """Return the fastest pipelining peer: try schedules and cuts, then numbers of micro-batches for the best few."""
    layouts = list_layouts(measure_layer_seconds(workload))
    finalists = rank_by_speed(layouts, workload, steps=2)[:_NUM_FINALISTS]
    candidates = []
    for finalist in finalists:
        for micro_batches in (2, 4, 8):
            too_few = finalist.schedule == "DualPipeV" and micro_batches < 2 * NUM_DEVICES
            if workload.batch % micro_batches == 0 and not too_few:
                candidates.append(replace(finalist, micro_batches=micro_batches))
    return rank_by_speed(candidates, workload, steps=3)[0]


def list_layouts(layer_seconds: Sequence[float]) -> list[PipeliningPeer]:
    """Return a peer for every schedule with each of the sets of cuts that balance it best."""
    layouts = []
    for schedule, placement in PLACEMENTS.items():
        possible_cuts = combinations(range(1, len(layer_seconds)), len(placement) - 1)
        ranked_cuts = sorted(possible_cuts, key=partial(_estimate_cost, layer_seconds, placement))
        for cuts in ranked_cuts[:_CUTS_PER_SCHEDULE]:
            layouts.append(PipeliningPeer(schedule, cuts, _INITIAL_MICRO_BATCHES))
    return layouts


def _estimate_cost(layer_seconds: Sequence[float], placement: Sequence[int], cuts: Sequence[int]) -> float:
    """Return the load of the busier rank, plus a fraction of the longest segment, since that sets the bubble."""
    segment_seconds = [sum(layer_seconds[start:end]) for start, end in pairwise([0, *cuts, len(layer_seconds)])]
    rank_seconds = [0.0] * NUM_DEVICES
    for rank, seconds in zip(placement, segment_seconds, strict=True):
        rank_seconds[rank] += seconds
    return max(rank_seconds) + max(segment_seconds) / _INITIAL_MICRO_BATCHES


def measure_layer_seconds(workload: BenchmarkWorkload) -> list[float]:
    """Return the duration of each layer's forward pass on one micro-batch: the shortest, after one to warm up."""
    examples = workload.read_examples()
    device = torch.device(workload.device)
    inputs, _ = collate(examples[: workload.batch // _INITIAL_MICRO_BATCHES], examples, workload.task, device)
    activations = (inputs.pop("input_ids"),)
    layer_seconds = []
    for layer in split_into_layers(load_model(workload).to(device)):
        end_times = []
        for _ in range(_RUNS_PER_LAYER):
            output = ManualSegment([layer], torch.no_grad)(*activations, **inputs)
            torch.get_device_module(device).synchronize()
            end_times.append(time.perf_counter())
        layer_seconds.append(min(end - start for start, end in pairwise(end_times)))
        activations = output if isinstance(output, tuple) else (output,)
    return layer_seconds


def rank_by_speed(peers: Sequence[PeerT], workload: BenchmarkWorkload, steps: int) -> list[PeerT]:
    """Run each peer for `steps` steps, and return them from fastest to slowest. The first step doesn't count."""
    step_seconds = {}
    timings = time_peers(peers, replace(workload, steps=min(steps, workload.steps)))
    for peer, timing in zip(peers, timings, strict=True):
        step_seconds[peer] = statistics.mean(timing.seconds[1:])
        print(f"Trial: {step_seconds[peer]:.3f} s  {peer}", flush=True)
    return sorted(step_seconds, key=lambda peer: step_seconds[peer])
