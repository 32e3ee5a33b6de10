"""The other contenders, written as a careful user of PyTorch would write them."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.pipelining.schedules import get_schedule_class

from benchmarks.by_hand import Inputs, Piece, layers_of
from benchmarks.workloads import CLIP, DEVICES, IGNORED, LEARNING_RATE, Row, Timing, Workload
from raypipe.engine.memory import peak_memory, release_memory

Step = Callable[[list[Row]], Tensor]
"""Trains on a batch, and returns this process's part of its mean loss."""

V_SHAPED = (0, 1, 1, 0)
PLACEMENTS = {
    **dict.fromkeys(("1F1B", "GPipe"), (0, 1)),
    **dict.fromkeys(("ZBVZeroBubble", "DualPipeV"), V_SHAPED),
    **dict.fromkeys(("Interleaved1F1B", "InterleavedZeroBubble", "LoopedBFS"), (0, 1, 0, 1)),
}
"""By schedule, the process of each piece."""
_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "classification": "AutoModelForSequenceClassification",
    "seq2seq": "AutoModelForSeq2SeqLM",
}


@dataclass(frozen=True)
class Pipelining:
    """`torch.distributed.pipelining`. Its shapes are fixed, so all rows are padded to the longest of the run."""

    schedule: str
    cuts: tuple[int, ...]
    micro_batches: int
    processes = DEVICES

    def __str__(self) -> str:
        return f"pipelining: {self.schedule}, cuts {list(self.cuts)}, {self.micro_batches} micro-batches"

    def build(self, model: Any, workload: Workload, rank: int, device: torch.device) -> Step:
        layers, placement = layers_of(model), PLACEMENTS[self.schedule]
        spans = pairwise([0, *self.cuts, len(layers)])
        pieces = [Piece(layers[first:end], partial(_autocast, workload)) for first, end in spans]
        held = [nn.ModuleList(each for each, at in zip(pieces, placement, strict=True) if at == one) for one in (0, 1)]
        tied = [name for name, each in held[rank].named_parameters() if each in set(held[1 - rank].parameters())]
        own = {index: pieces[index].to(device) for index, at in enumerate(placement) if at == rank}
        parameters, every_row, is_last = dict(held[rank].named_parameters()), workload.read(), len(pieces) - 1 in own
        twins = _twin_head(model, pieces[-1]) if is_last else {}
        stages = [pipelining.PipelineStage(piece, index, len(pieces), device) for index, piece in own.items()]
        share = torch.ones((), device=device)
        schedule = get_schedule_class(self.schedule)(
            stages if len(stages) > 1 else stages[0],
            self.micro_batches,
            loss_fn=lambda logits, targets: _summed_loss(logits, targets) * share,
            scale_grads=False,  # it would scale a weight that two pieces share twice
        )
        optimizer = _adamw(list(parameters.values()))

        def step(rows: list[Row]) -> Tensor:
            inputs, targets = collate(rows, every_row, workload.task, device)
            share.fill_(1 / _count(rows, workload.task))
            ids, losses = inputs.pop("input_ids"), list[Tensor]()
            outputs: dict[str, Any] = {"target": targets, "losses": losses} if is_last else {}
            schedule.step(*[ids] * (0 in own), return_outputs=False, **outputs, **inputs)
            for weight, twin in twins.items():
                weight.grad += twin.grad
                twin.grad = None
            for name in sorted(tied, key=lambda name: parameters[name].shape):
                if parameters[name].grad is None:
                    parameters[name].grad = torch.zeros_like(parameters[name])
                dist.all_reduce(parameters[name].grad)
            counted = (each.grad for name, each in parameters.items() if rank == 0 or name not in tied)
            square = nn.utils.get_total_norm([each for each in counted if each is not None]).square()
            dist.all_reduce(square)
            nn.utils.clip_grads_with_norm_(parameters.values(), CLIP, square.sqrt())
            optimizer.step()
            optimizer.zero_grad()
            return torch.stack(losses).sum().detach() if losses else torch.zeros((), device=device)

        return step


@dataclass(frozen=True)
class Unsplit:
    """The whole model in one process, or in two under DistributedDataParallel. Each micro-batch has its own width."""

    processes: int
    micro_batches: int
    sorts: bool = False
    """Whether it sorts a step's rows by length, as raypipe does."""

    def __str__(self) -> str:
        name = "One process" if self.processes == 1 else "DistributedDataParallel"
        return (
            f"{name}, {self.micro_batches} micro-batch{'es' * (self.micro_batches > 1)}{', rows sorted' * self.sorts}"
        )

    def build(self, model: Any, workload: Workload, rank: int, device: torch.device) -> Step:
        model.to(device).config.use_cache = False
        if self.processes > 1:
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer, size = _adamw(list(model.parameters())), workload.batch // self.processes // self.micro_batches

        def step(rows: list[Row]) -> Tensor:
            total, share = torch.zeros((), device=device), self.processes / _count(rows, workload.task)
            rows = sorted(rows, key=lambda row: len(row["input_ids"])) if self.sorts else rows
            every = [rows[start : start + size] for start in range(0, len(rows), size)]
            # Dealt there and back, so that neither process gets all the longer ones.
            parts = [part for at, part in enumerate(every) if V_SHAPED[at % 4] % self.processes == rank]
            for part in parts:
                model.require_backward_grad_sync = part is parts[-1]
                inputs, targets = collate(part, part, workload.task, device)
                with _autocast(workload):
                    loss = _summed_loss(model(**inputs).logits, targets) * share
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
        timing = _time(peer.build(load_model(workload), workload, rank, device), workload, device)
        if rank == 0:
            results.put(timing)
    dist.destroy_process_group()


def load_model(workload: Workload) -> Any:
    torch.manual_seed(0)  # all processes must draw the same new head
    auto = getattr(transformers, _CLASSES[workload.task])
    return auto.from_pretrained(workload.model, dtype=torch.float32, use_kernels=False).train()


def collate(rows: list[Row], widest: list[Row], task: str, device: torch.device) -> tuple[Inputs, Tensor]:
    """The inputs and the targets of `rows`, padded to the longest of `widest`."""

    def padded(column: Callable[[Row], list[int]], filler: int) -> Tensor:
        width = max(len(column(row)) for row in widest)
        return torch.tensor([column(row) + [filler] * (width - len(column(row))) for row in rows], device=device)

    inputs, targets = {"input_ids": padded(lambda row: row["input_ids"], 0)}, padded(partial(_targets, task), IGNORED)
    if len({len(row["input_ids"]) for row in widest}) > 1:
        inputs["attention_mask"] = padded(lambda row: [1] * len(row["input_ids"]), 0)
    if task == "seq2seq":
        inputs["decoder_input_ids"] = padded(lambda row: [0, *row["labels"][:-1]], 0)
    return inputs, targets


def _twin_head(model: Any, piece: Piece) -> dict[Any, Any]:
    """A split backward pass fails on a weight that one piece uses twice. So the head gets a twin in the same memory."""
    head = model.get_output_embeddings()
    if head is None or sum(each is head.weight for _, each in piece.named_parameters(remove_duplicate=False)) < 2:
        return {}
    weight, head.weight = head.weight, nn.Parameter(head.weight.data)
    return {weight: head.weight}


def _time(step: Step, workload: Workload, device: torch.device) -> Timing:
    timing, rows = Timing([], [], [0] * dist.get_world_size()), workload.read()
    release_memory(device)
    for first in range(0, workload.steps * workload.batch, workload.batch):
        start = time.perf_counter()
        loss = step(rows[first : first + workload.batch])
        dist.all_reduce(loss)
        timing.losses.append(loss.item())
        timing.seconds.append(time.perf_counter() - start)
    dist.all_gather_object(timing.memory, peak_memory(device))
    return timing


def _autocast(workload: Workload) -> Any:
    return torch.autocast(workload.device, torch.bfloat16, enabled=workload.precision == "bf16")


def _adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0, fused=True)


def _targets(task: str, row: Row) -> list[int]:
    """Shifting the labels, and not the logits, saves a copy of those."""
    if task == "causal_lm":
        return [*row["input_ids"][1:], IGNORED]
    return [row["label"]] if task == "classification" else list(row["labels"])


def _count(rows: list[Row], task: str) -> int:
    return sum(len(targets) - targets.count(IGNORED) for targets in map(partial(_targets, task), rows))


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")
