"""Finding each peer's best setting, by short trials."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, pairwise
from typing import TypeVar

import torch

from benchmarks.by_hand import Piece, layers_of
from benchmarks.contenders import time_peers
from benchmarks.peers import PLACEMENTS, Pipelining, Unsplit, collate, load_model
from benchmarks.workloads import DEVICES, Workload

P = TypeVar("P", Pipelining, Unsplit)
_CUTS, _FINALISTS, _FIRST_COUNT = 2, 3, 4


def best_unsplit(workload: Workload, processes: int) -> Unsplit:
    counts = (count for count in (1, 2, 4) if workload.batch % (count * processes) == 0)
    return _fastest([Unsplit(processes, count) for count in counts], workload, steps=3)[0]


def best_pipelining(workload: Workload) -> Pipelining:
    """First the schedule and the cuts, then the micro-batch count for the best few."""
    shortlist = _fastest(layouts(layer_seconds(workload)), workload, steps=2)[:_FINALISTS]
    counts = [count for count in (2, 4, 8) if workload.batch % count == 0]
    variants = [replace(each, micro_batches=count) for each in shortlist for count in counts]
    allowed = [each for each in variants if each.schedule != "DualPipeV" or each.micro_batches >= 2 * DEVICES]
    return _fastest(allowed, workload, steps=3)[0]


def layouts(costs: Sequence[float]) -> list[Pipelining]:
    """Every schedule, with the two sets of cuts that balance it best."""

    def strain(placement: Sequence[int], cuts: Sequence[int]) -> float:
        """The load of the busier process; and a little of the largest piece, since that sets the bubble."""
        pieces = [sum(costs[first:end]) for first, end in pairwise([0, *cuts, len(costs)])]
        loads = (sum(each for each, at in zip(pieces, placement, strict=True) if at == rank) for rank in (0, 1))
        return max(loads) + max(pieces) / _FIRST_COUNT

    found = []
    for schedule, placement in PLACEMENTS.items():
        every = {cuts: strain(placement, cuts) for cuts in combinations(range(1, len(costs)), len(placement) - 1)}
        found += [Pipelining(schedule, cuts, _FIRST_COUNT) for cuts in sorted(every, key=every.__getitem__)[:_CUTS]]
    return found


def layer_seconds(workload: Workload) -> list[float]:
    """Of each layer's forward pass on one micro-batch."""
    rows, device = workload.read(), torch.device(workload.device)
    inputs, _ = collate(rows[: workload.batch // _FIRST_COUNT], rows, workload.task, device)
    state, seconds = (inputs.pop("input_ids"),), []
    for layer in layers_of(load_model(workload).to(device)):
        ends = []
        for _ in range(6):
            output = Piece([layer], torch.no_grad)(*state, **inputs)
            torch.get_device_module(device).synchronize()
            ends.append(time.perf_counter())
        seconds.append(min(end - start for start, end in pairwise(ends)))
        state = output if isinstance(output, tuple) else (output,)
    return seconds


def _fastest(peers: Sequence[P], workload: Workload, steps: int) -> list[P]:
    """In order of their mean step, leaving out the first."""
    seconds = {}
    for peer, timing in zip(peers, time_peers(peers, replace(workload, steps=steps)), strict=True):
        seconds[peer] = sum(timing.seconds[1:]) / (steps - 1)
        print(f"Trial: {seconds[peer]:.3f} s  {peer}", flush=True)
    return sorted(seconds, key=seconds.__getitem__)
