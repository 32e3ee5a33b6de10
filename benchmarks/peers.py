"""The trainers that raypipe is compared with, written as a careful user of PyTorch would write them."""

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

from benchmarks.chat_peers import ChatPeer
from benchmarks.manual_split import Inputs, ManualSegment, split_into_layers
from benchmarks.workloads import (
    IGNORE_INDEX,
    LEARNING_RATE,
    MAX_GRAD_NORM,
    NUM_DEVICES,
    BenchmarkWorkload,
    Example,
    TrainStep,
)

_CONTIGUOUS = (0, 1)
_V_SHAPED = (0, 1, 1, 0)
_LOOPED = (0, 1, 0, 1)
PLACEMENTS = {
    "1F1B": _CONTIGUOUS,
    "GPipe": _CONTIGUOUS,
    "ZBVZeroBubble": _V_SHAPED,
    "DualPipeV": _V_SHAPED,
    "Interleaved1F1B": _LOOPED,
    "InterleavedZeroBubble": _LOOPED,
    "LoopedBFS": _LOOPED,
}
"""The rank that holds each segment, for each of torch's schedules."""

_AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "classification": "AutoModelForSequenceClassification",
    "seq2seq": "AutoModelForSeq2SeqLM",
}


@dataclass(frozen=True)
class PipeliningPeer:
    """`torch.distributed.pipelining`. Its shapes are fixed, so all examples are padded to the longest of the run."""

    schedule: str
    cuts: tuple[int, ...]
    """The index of the first layer of each segment but the first."""
    micro_batches: int
    processes = NUM_DEVICES

    def __str__(self) -> str:
        return f"pipelining: {self.schedule}, cuts {list(self.cuts)}, {self.micro_batches} micro-batches"

    def build_step(self, model: Any, workload: BenchmarkWorkload, rank: int, device: torch.device) -> TrainStep:
        """Move this rank's segments of `model` to `device`, and return the function that trains them."""
        segments = self._split_model(model, workload)
        local_modules = nn.ModuleList()
        remote_modules = nn.ModuleList()
        local_indices = []
        for index, segment in enumerate(segments):
            if PLACEMENTS[self.schedule][index] == rank:
                local_modules.append(segment)
                local_indices.append(index)
            else:
                remote_modules.append(segment)
        has_first_segment = 0 in local_indices
        has_last_segment = len(segments) - 1 in local_indices

        remote_parameters = set(remote_modules.parameters())
        tied_names = [name for name, parameter in local_modules.named_parameters() if parameter in remote_parameters]
        parameters = dict(local_modules.to(device).named_parameters())
        head_aliases = _alias_tied_head(model, segments[-1]) if has_last_segment else {}

        stages = [pipelining.PipelineStage(segments[index], index, len(segments), device) for index in local_indices]
        loss_weight = torch.ones((), device=device)
        schedule = get_schedule_class(self.schedule)(
            stages if len(stages) > 1 else stages[0],
            self.micro_batches,
            loss_fn=lambda logits, targets: _sum_cross_entropy(logits, targets) * loss_weight,
            scale_grads=False,  # it would scale a weight that two segments share twice
        )
        optimizer = _make_adamw(list(parameters.values()))
        all_examples = workload.read_examples()

        def train_step(examples: list[Example]) -> Tensor:
            inputs, targets = collate(examples, all_examples, workload.task, device)
            input_ids = inputs.pop("input_ids")
            loss_weight.fill_(1 / _count_targets(examples, workload.task))
            losses: list[Tensor] = []
            first_stage_args = [input_ids] if has_first_segment else []
            last_stage_kwargs: dict[str, Any] = {"target": targets, "losses": losses} if has_last_segment else {}
            schedule.step(*first_stage_args, return_outputs=False, **last_stage_kwargs, **inputs)

            for weight, alias in head_aliases.items():
                weight.grad += alias.grad
                alias.grad = None
            _sum_tied_gradients(parameters, tied_names)
            _clip_across_ranks(parameters, tied_names, rank)
            optimizer.step()
            optimizer.zero_grad()
            if not losses:
                return torch.zeros((), device=device)
            return torch.stack(losses).sum().detach()

        return train_step

    def _split_model(self, model: Any, workload: BenchmarkWorkload) -> list[ManualSegment]:
        layers = split_into_layers(model)
        bounds = pairwise([0, *self.cuts, len(layers)])
        return [ManualSegment(layers[start:end], partial(_autocast, workload)) for start, end in bounds]


def _alias_tied_head(model: Any, last_segment: ManualSegment) -> dict[Any, Any]:
    """Give the head a second parameter in the same memory, if the last segment uses its weight twice.

    A split backward pass fails on a weight that one segment uses twice. Return the alias by weight, or an empty dict.
    """
    head = model.get_output_embeddings()
    if head is None:
        return {}
    weight = head.weight
    uses = [name for name, parameter in last_segment.named_parameters(remove_duplicate=False) if parameter is weight]
    if len(uses) < 2:
        return {}
    head.weight = nn.Parameter(weight.data)
    return {weight: head.weight}


def _sum_tied_gradients(parameters: dict[str, nn.Parameter], tied_names: list[str]) -> None:
    """Sum the gradients of the weights that both ranks hold. Their names differ by rank, so they go by shape."""
    for name in sorted(tied_names, key=lambda name: parameters[name].shape):
        parameter = parameters[name]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad)


def _clip_across_ranks(parameters: dict[str, nn.Parameter], tied_names: list[str], rank: int) -> None:
    """Clip the gradients by the norm of the whole model's, in which a tied weight counts once."""
    gradients = []
    for name, parameter in parameters.items():
        if parameter.grad is not None and (rank == 0 or name not in tied_names):
            gradients.append(parameter.grad)
    squared_norm = nn.utils.get_total_norm(gradients).square()
    dist.all_reduce(squared_norm)
    nn.utils.clip_grads_with_norm_(parameters.values(), MAX_GRAD_NORM, squared_norm.sqrt())


@dataclass(frozen=True)
class UnsplitPeer:
    """The whole model in one process, or in two under DistributedDataParallel. Each micro-batch is padded alone."""

    processes: int
    micro_batches: int
    """The number of micro-batches that each process runs in a step."""
    sort_by_length: bool = False
    """Whether it sorts a step's examples by length, as raypipe does."""

    def __str__(self) -> str:
        name = "One process" if self.processes == 1 else "DistributedDataParallel"
        noun = "micro-batch" if self.micro_batches == 1 else "micro-batches"
        label = f"{name}, {self.micro_batches} {noun}"
        if self.sort_by_length:
            label += ", rows sorted"
        return label

    def build_step(self, model: Any, workload: BenchmarkWorkload, rank: int, device: torch.device) -> TrainStep:
        """Move `model` to `device`, and return the function that trains it on this rank's share of a batch."""
        model.to(device)
        model.config.use_cache = False
        if self.processes > 1:
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = _make_adamw(list(model.parameters()))
        micro_batch_size = workload.batch // self.processes // self.micro_batches

        def train_step(examples: list[Example]) -> Tensor:
            total_loss = torch.zeros((), device=device)
            loss_weight = self.processes / _count_targets(examples, workload.task)
            micro_batches = self._select_micro_batches(examples, micro_batch_size, rank)
            for micro_batch in micro_batches:
                model.require_backward_grad_sync = micro_batch is micro_batches[-1]
                inputs, targets = collate(micro_batch, micro_batch, workload.task, device)
                with _autocast(workload):
                    loss = _sum_cross_entropy(model(**inputs).logits, targets) * loss_weight
                loss.backward()
                total_loss += loss.detach()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
            return total_loss / self.processes

        return train_step

    def _select_micro_batches(self, examples: list[Example], size: int, rank: int) -> list[list[Example]]:
        """Return the micro-batches of `rank`. Ranks take them in the order 0, 1, 1, 0, to share the longer ones."""
        if self.sort_by_length:
            examples = sorted(examples, key=lambda example: len(example["input_ids"]))
        micro_batches = []
        for index, start in enumerate(range(0, len(examples), size)):
            owner = _V_SHAPED[index % len(_V_SHAPED)] % self.processes
            if owner == rank:
                micro_batches.append(examples[start : start + size])
        return micro_batches


Peer = PipeliningPeer | UnsplitPeer | ChatPeer


def load_model(workload: BenchmarkWorkload) -> Any:
    """Return the workload's model in training mode, in float32 unless its weights will be frozen."""
    torch.manual_seed(0)  # all processes must draw the same new head
    auto_class = getattr(transformers, _AUTO_CLASSES[workload.task])
    dtype = torch.bfloat16 if workload.lora_rank and workload.precision == "bf16" else torch.float32
    options: dict[str, Any] = {}
    if workload.is_quantized:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=dtype,  # FSDP2 shards only floating-point tensors
        )
        options["device_map"] = torch.cuda.current_device() if workload.device == "cuda" else "cpu"
    return auto_class.from_pretrained(workload.model, dtype=dtype, use_kernels=False, **options).train()


def collate(examples: list[Example], pad_like: list[Example], task: str, device: torch.device) -> tuple[Inputs, Tensor]:
    """Return the model's inputs and the targets for `examples`, padded to the longest example of `pad_like`."""

    def pad(get_values: Callable[[Example], list[int]], pad_value: int) -> Tensor:
        width = max(len(get_values(example)) for example in pad_like)
        rows = [values + [pad_value] * (width - len(values)) for values in map(get_values, examples)]
        return torch.tensor(rows, device=device)

    inputs = {"input_ids": pad(lambda example: example["input_ids"], 0)}
    targets = pad(partial(_get_targets, task), IGNORE_INDEX)
    if have_different_lengths(pad_like):
        inputs["attention_mask"] = pad(lambda example: [1] * len(example["input_ids"]), 0)
    if task == "seq2seq":
        inputs["decoder_input_ids"] = pad(lambda example: [0, *example["labels"][:-1]], 0)
    return inputs, targets


def have_different_lengths(examples: list[Example]) -> bool:
    """Return whether a batch of `examples` needs padding."""
    return len({len(example["input_ids"]) for example in examples}) > 1


def _get_targets(task: str, example: Example) -> list[int]:
    if task == "causal_lm":
        # Shifting the labels, and not the logits, saves a copy of the logits.
        return [*example["input_ids"][1:], IGNORE_INDEX]
    if task == "classification":
        return [example["label"]]
    return list(example["labels"])


def _count_targets(examples: list[Example], task: str) -> int:
    count = 0
    for example in examples:
        targets = _get_targets(task, example)
        count += len(targets) - targets.count(IGNORE_INDEX)
    return count


def _sum_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")


def _autocast(workload: BenchmarkWorkload) -> Any:
    return torch.autocast(workload.device, torch.bfloat16, enabled=workload.precision == "bf16")


def _make_adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0, fused=True)
