"""`task=orpo`: Odds Ratio Preference Optimization (Hong et al., 2024), which needs no reference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.tasks.preference.policy_task import PairedPolicyTask

_MAX_LOG_PROB = -1e-7
"""An answer that float32 finds certain would have infinite odds."""


class ORPOTask(PairedPolicyTask):
    """Learns the chosen answer, and raises its odds over those of the rejected one."""

    def compute_pair_losses(self, log_ratios: Tensor, lengths: Tensor, is_training: bool) -> tuple[Tensor, Tensor]:
        """Return the loss, and each answer's mean log-probability by the token."""
        log_probs = log_ratios / lengths
        log_odds = log_probs - torch.log(-torch.expm1(log_probs.clamp(max=_MAX_LOG_PROB)))
        odds_losses = -F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        return -log_probs[:, 0] + self.config.preference.beta * odds_losses, log_probs
