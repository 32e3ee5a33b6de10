"""The metrics of the tasks on pairs, from the rewards of the chosen and the rejected answers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raypipe.data.examples import ExampleTable
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import EvalOutput, Scores


def sum_rewards(rewards: Tensor) -> Tensor:
    """Return the sums that `describe_rewards` reads, given a row of the two rewards for each pair."""
    chosen, rejected = rewards.detach().double().unbind(1)
    return torch.stack([torch.ones_like(chosen), chosen, rejected, (chosen > rejected).double()]).sum(1)


def describe_rewards(sums: Sequence[float]) -> dict[str, float]:
    """Return the means over the pairs. `acc` is the percentage whose chosen answer has the higher reward."""
    count, chosen, rejected, correct = sums
    return {
        "acc": 100 * correct / count,
        "margin": (chosen - rejected) / count,
        "chosen_reward": chosen / count,
        "rejected_reward": rejected / count,
    }


def make_loss_output(losses: Tensor, outputs: Tensor, statistics: Tensor, loss_weight: LossWeight) -> LossOutput:
    """Return the result of `compute_loss`, given each example's loss and what an evaluation keeps of it."""
    total = losses.sum()
    if loss_weight is None:
        return LossOutput(total, objective=None, outputs=outputs)
    return LossOutput(total.detach(), total * loss_weight, statistics=statistics)


def stack_outputs(eval_output: EvalOutput) -> Tensor:
    """Return the outputs of an evaluation with a row for each example."""
    return torch.from_numpy(np.stack([eval_output.outputs[index] for index in range(len(eval_output.outputs))]))


def score_pairs(examples: ExampleTable, rewards: Tensor) -> Scores:
    """Return an evaluation's metrics, and a line with the two rewards for each pair."""
    lines = []
    for metadata, (chosen, rejected) in zip(examples.read_metadata(), rewards.tolist(), strict=True):
        lines.append({"where": metadata["where"], "chosen_reward": chosen, "rejected_reward": rejected})
    return Scores(describe_rewards(sum_rewards(rewards).tolist()), {".jsonl": lines})
