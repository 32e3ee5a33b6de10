"""The trainers of LoRA adapters that raypipe is compared with: peft in one process, and peft under FSDP2."""

from dataclasses import dataclass
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.workloads import IGNORE_INDEX, LEARNING_RATE, MAX_GRAD_NORM, BenchmarkWorkload, Example, TrainStep


@dataclass(frozen=True)
class LoraPeer:
    """A causal LM with adapters on every linear layer.

    It sorts a step's rows by length, passes no mask, and computes logits only where there is a label.
    """

    processes: int
    rows: int
    """The number of rows in a micro-batch."""
    sharded: bool = False
    """Whether it runs under FSDP2, which more than one process needs."""

    def __str__(self) -> str:
        name = "FSDP2" if self.sharded else "One process"
        return f"{name}, micro-batches of {self.rows}"

    def build_step(self, model: Any, workload: BenchmarkWorkload, rank: int, device: torch.device) -> TrainStep:
        """Add the adapters, move `model` to `device`, and return the function that trains it on this rank's rows."""
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length
        assert workload.lora_rank is not None
        config = peft.LoraConfig(r=workload.lora_rank, lora_alpha=2 * workload.lora_rank, target_modules="all-linear")
        module = _SummedLoss(peft.get_peft_model(model, config).get_base_model())
        for layer in module.modules():
            if hasattr(layer, "cast_input_dtype_enabled"):
                layer.cast_input_dtype_enabled = False  # type: ignore[assignment]  # autocast would cast it back
        if self.sharded:
            self._shard(module, workload, device)
        else:
            module.to(device)
        adapters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(adapters, LEARNING_RATE, weight_decay=0, fused=True)

        def train_step(examples: list[Example]) -> Tensor:
            total_loss = torch.zeros((), device=device)
            num_labels = sum(label != IGNORE_INDEX for example in examples for label in example["labels"][1:])
            examples = sorted(examples, key=lambda example: len(example["input_ids"]))
            micro_batches = [examples[start : start + self.rows] for start in range(0, len(examples), self.rows)]
            for micro_batch in micro_batches[rank :: self.processes]:
                with torch.autocast(device.type, torch.bfloat16, enabled=workload.precision == "bf16"):
                    loss = module(*_collate(micro_batch, device)) / num_labels
                (loss * self.processes).backward()  # FSDP2 averages over the ranks
                total_loss += loss.detach()
            nn.utils.clip_grad_norm_(adapters, MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
            return total_loss

        return train_step

    def _shard(self, module: "_SummedLoss", workload: BenchmarkWorkload, device: torch.device) -> None:
        mesh = init_device_mesh(device.type, (self.processes,))
        dtype = torch.bfloat16 if workload.precision == "bf16" else None
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for block in module.model.get_decoder().layers:
            # One process holds every weight anyway, so it keeps what it has gathered.
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=self.processes > 1)
        fully_shard(module, mesh=mesh, mp_policy=policy)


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
