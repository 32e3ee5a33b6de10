"""`task=dpo`: Direct Preference Optimization (Rafailov et al., 2023), and IPO (Azar et al., 2023)."""

import torch.nn.functional as F
from torch import Tensor

from raypipe.tasks.preference.policy_task import PairedPolicyTask


class DPOTask(PairedPolicyTask):
    """Makes the chosen answer likelier than the reference finds it, by more than it does the rejected one."""

    task_settings = (*PairedPolicyTask.task_settings, "preference.loss", "label_smoothing")
    needs_reference = True

    def compute_pair_losses(self, log_ratios: Tensor, lengths: Tensor, is_training: bool) -> tuple[Tensor, Tensor]:
        """Return the sigmoid loss or IPO's, and the log-ratios."""
        beta = self.config.preference.beta
        if self.config.preference.loss == "ipo":
            chosen, rejected = (log_ratios / lengths).unbind(1)  # by the token, or long answers would swamp the target
            return (chosen - rejected - 1 / (2 * beta)).square(), log_ratios
        margins = beta * (log_ratios[:, 0] - log_ratios[:, 1])
        smoothing = self.label_smoothing if is_training else 0.0
        return -(1 - smoothing) * F.logsigmoid(margins) - smoothing * F.logsigmoid(-margins), log_ratios
