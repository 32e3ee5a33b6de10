"""The other contenders, written as a careful user of PyTorch would write them for GPT-2."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.pipelining.schedules import get_schedule_class
from transformers import GPT2LMHeadModel

from benchmarks.workload import CLIP, DEVICES, LEARNING_RATE, Timing, Workload

Step = Callable[[Tensor], Tensor]
"""Trains on a batch, and returns this process's part of its mean loss."""

SINGLE = ("1F1B", "GPipe")
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
LOOPED = ("Interleaved1F1B", "InterleavedZeroBubble", "LoopedBFS")


@dataclass(frozen=True)
class Pipelining:
    """`torch.distributed.pipelining`. The model's pieces are the embeddings, each block, and the head."""

    schedule: str
    cuts: tuple[int, ...]
    micro_batches: int
    processes = DEVICES

    def __str__(self) -> str:
        return (
            f"torch.distributed.pipelining {self.schedule}, cuts {list(self.cuts)}, {self.micro_batches} micro-batches"
        )

    @property
    def placement(self) -> list[int]:
        return [0, 1] if self.schedule in SINGLE else [0, 1, 1, 0] if self.schedule in V_SHAPED else [0, 1, 0, 1]

    def build(self, model: Any, rank: int, device: torch.device) -> Step:
        spans = list(pairwise([0, *self.cuts, len(model.transformer.h) + 2]))
        own = {index: _Piece(model, *spans[index]).to(device) for index, at in enumerate(self.placement) if at == rank}
        stages = [pipelining.PipelineStage(piece, index, len(spans), device) for index, piece in own.items()]
        schedule = get_schedule_class(self.schedule)(
            stages[0] if self.schedule in SINGLE else stages,
            self.micro_batches,
            loss_fn=lambda logits, targets: _mean_loss(logits, targets) / self.micro_batches,
            scale_grads=False,  # it would scale a weight that two pieces share twice
        )
        parameters = list(nn.ModuleList(own.values()).parameters())
        optimizer, tied = _adamw(parameters), model.lm_head.weight
        apart = self.placement[0] != self.placement[-1]

        def step(ids: Tensor) -> Tensor:
            losses: list[Tensor] = []
            inputs = [ids] if 0 in own else []
            outputs: dict[str, Any] = {"target": _targets(ids), "losses": losses} if len(spans) - 1 in own else {}
            schedule.step(*inputs, return_outputs=False, **outputs)
            if apart:
                dist.all_reduce(tied.grad)
            counted = [each.grad for each in parameters if each.grad is not None and not (each is tied and rank == 1)]
            square = nn.utils.get_total_norm(counted).square()
            dist.all_reduce(square)
            nn.utils.clip_grads_with_norm_(parameters, CLIP, square.sqrt())
            optimizer.step()
            optimizer.zero_grad()
            return torch.stack(losses).sum().detach() if losses else torch.zeros((), device=device)

        return step


@dataclass(frozen=True)
class Unsplit:
    """The whole model in one process, or in each of two under DistributedDataParallel."""

    processes: int
    micro_batches: int

    def __str__(self) -> str:
        name = "One process" if self.processes == 1 else "DistributedDataParallel"
        return f"{name}, {self.micro_batches} micro-batch{'es' * (self.micro_batches > 1)}"

    def build(self, model: Any, rank: int, device: torch.device) -> Step:
        model.to(device)
        if self.processes > 1:
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = _adamw(list(model.parameters()))

        def step(ids: Tensor) -> Tensor:
            total = torch.zeros((), device=device)
            parts = ids.chunk(self.processes)[rank].chunk(self.micro_batches)
            for part in parts:
                model.require_backward_grad_sync = part is parts[-1]
                loss = _mean_loss(model(input_ids=part, use_cache=False).logits, _targets(part)) / len(parts)
                loss.backward()
                total += loss.detach()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            return total / self.processes

        return step


Peer = Pipelining | Unsplit


def serve(rank: int, peers: list[Peer], workload: Workload, meeting: str, results: Any) -> None:
    """One process's part in timing each of `peers`, which all use as many processes."""
    processes = peers[0].processes
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // processes))
    device = torch.device("cuda", rank) if workload.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", meeting, rank=rank, world_size=processes)
    for peer in peers:
        model = GPT2LMHeadModel.from_pretrained(workload.model, dtype=torch.float32, use_kernels=False).train()
        timing = _time(peer.build(model, rank, device), workload, device)
        if rank == 0:
            results.put(timing)
    dist.destroy_process_group()


def _time(step: Step, workload: Workload, device: torch.device) -> Timing:
    timing = Timing([], [])
    for ids in workload.batches():
        start = time.perf_counter()
        loss = step(ids.to(device))
        dist.all_reduce(loss)
        timing.losses.append(loss.item())
        timing.seconds.append(time.perf_counter() - start)
    return timing


class _Piece(nn.Module):
    def __init__(self, model: Any, first: int, end: int) -> None:
        super().__init__()
        body = model.transformer
        self.embeddings = nn.ModuleList([body.wte, body.wpe, body.drop] if first == 0 else [])
        self.blocks = nn.ModuleList(body.h[max(first - 1, 0) : end - 1])
        self.head = nn.Sequential(body.ln_f, model.lm_head) if end == len(body.h) + 2 else nn.Identity()

    def forward(self, hidden: Tensor) -> Tensor:
        if self.embeddings:
            words, positions, dropout = self.embeddings
            hidden = dropout(words(hidden) + positions(torch.arange(hidden.shape[1], device=hidden.device)))
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def _adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0, fused=True)


def _targets(ids: Tensor) -> Tensor:
    """Shifting the labels, and not the logits, saves a copy of those."""
    return F.pad(ids[:, 1:], (0, 1), value=-100)


def _mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
