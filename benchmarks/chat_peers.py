"""The trainers of chat models that raypipe is compared with: FSDP2, DistributedDataParallel and one process."""

from dataclasses import dataclass
from typing import Any, Literal

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.workloads import IGNORE_INDEX, LEARNING_RATE, MAX_GRAD_NORM, BenchmarkWorkload, Example, TrainStep

Method = Literal["FSDP2", "FSDP2 without resharding", "DistributedDataParallel", "One process"]
"""Only under the first can a model be larger than a device. Without resharding, each holds all weights in a step."""


@dataclass(frozen=True)
class ChatPeer:
    """A causal LM that is trained in full, or through adapters on every linear layer.

    It sorts a step's rows by length, passes no mask, computes logits only where there is a label, and reduces the
    gradients once in a step.
    """

    method: Method
    processes: int
    rows: int
    """The number of rows in a micro-batch."""

    def __str__(self) -> str:
        return f"{self.method}, micro-batches of {self.rows}"

    @property
    def _is_sharded(self) -> bool:
        return self.method.startswith("FSDP2")

    @property
    def _reshards(self) -> bool:
        return self.method == "FSDP2" and self.processes > 1  # one process holds every weight anyway

    def build_step(self, model: Any, workload: BenchmarkWorkload, rank: int, device: torch.device) -> TrainStep:
        """Add any adapters, move `model` to `device`, and return the function that trains it on this rank's rows."""
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length
        if workload.lora_rank:
            model = _add_adapters(model, workload.lora_rank)
        module = self._distribute(_SummedLoss(model), workload, device)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)

        def train_step(examples: list[Example]) -> Tensor:
            total_loss = torch.zeros((), device=device)
            num_labels = sum(label != IGNORE_INDEX for example in examples for label in example["labels"][1:])
            micro_batches = self._select_micro_batches(examples, rank)
            for micro_batch in micro_batches:
                self._set_gradient_sync(module, micro_batch is micro_batches[-1])
                with torch.autocast(device.type, torch.bfloat16, enabled=workload.precision == "bf16"):
                    loss = module(*_collate(micro_batch, device)) / num_labels
                (loss * self.processes).backward()  # the gradients are averaged over the ranks
                total_loss += loss.detach()
            nn.utils.clip_grad_norm_(trained, MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
            return total_loss

        return train_step

    def _select_micro_batches(self, examples: list[Example], rank: int) -> list[list[Example]]:
        """Return the micro-batches of `rank`, from the rows sorted by length.

        Under FSDP2 the ranks wait for each other at every block, so they take neighbouring micro-batches. Otherwise
        every other turn goes in reverse, which evens out their sums.
        """
        examples = sorted(examples, key=lambda example: len(example["input_ids"]))
        micro_batches = [examples[start : start + self.rows] for start in range(0, len(examples), self.rows)]
        selected = []
        for turn, start in enumerate(range(0, len(micro_batches), self.processes)):
            is_reversed = turn % 2 == 1 and not self._is_sharded
            selected.append(micro_batches[start + (self.processes - 1 - rank if is_reversed else rank)])
        return selected

    def _distribute(self, module: "_SummedLoss", workload: BenchmarkWorkload, device: torch.device) -> nn.Module:
        if self.method == "One process":
            return module.to(device)
        if self.method == "DistributedDataParallel":
            return nn.parallel.DistributedDataParallel(
                module.to(device), gradient_as_bucket_view=True, forward_sync_buffers=False, init_sync=False
            )
        mesh = init_device_mesh(device.type, (self.processes,))
        dtype = torch.bfloat16 if workload.precision == "bf16" else None
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for block in module.model.get_decoder().layers:
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=self._reshards)
        fully_shard(module, mesh=mesh, mp_policy=policy)
        return module

    def _set_gradient_sync(self, module: Any, is_last: bool) -> None:
        if self._is_sharded:
            module.set_requires_gradient_sync(is_last)
            module.set_reshard_after_backward(is_last or self._reshards)
        else:
            module.require_backward_grad_sync = is_last


def _add_adapters(model: Any, rank: int) -> Any:
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = peft.get_peft_model(model, config).get_base_model()
    for layer in model.modules():
        if hasattr(layer, "cast_input_dtype_enabled"):
            layer.cast_input_dtype_enabled = False  # autocast would cast it back
    return model


class _SummedLoss(nn.Module):
    """A causal LM's cross-entropy, summed over the labelled positions."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        hidden = self.model.get_decoder()(input_ids=input_ids, use_cache=False).last_hidden_state
        logits = self.model.get_output_embeddings()(hidden.flatten(0, 1).index_select(0, positions))
        return F.cross_entropy(logits.float(), targets, reduction="sum")


def _collate(examples: list[Example], device: torch.device) -> list[Tensor]:
    """Return the ids padded on the right, the flat positions that predict a label, and those labels."""
    input_ids = nn.utils.rnn.pad_sequence([torch.tensor(example["input_ids"]) for example in examples], True)
    shifted = [torch.tensor([*example["labels"][1:], IGNORE_INDEX]) for example in examples]
    labels = nn.utils.rnn.pad_sequence(shifted, True, IGNORE_INDEX).flatten()
    positions = (labels != IGNORE_INDEX).nonzero()[:, 0]
    return [tensor.to(device, non_blocking=True) for tensor in (input_ids, positions, labels[positions])]
