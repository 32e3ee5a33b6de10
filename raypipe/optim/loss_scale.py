"""The dynamic loss scale of fp16. Every stage sees the same gradient norm, so all keep the same scale."""

import torch
from torch import Tensor

_GROWTH_INTERVAL = 2000


class LossScaler:
    """Halved by an overflow, doubled after many steps without one. It never leaves the device."""

    def __init__(self, initial: float, device: torch.device) -> None:
        self.value = torch.full((), initial, device=device)
        self.streak = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, norm: Tensor) -> None:
        overflow = (~norm.isfinite()).float()
        torch._amp_update_scale_(self.value, self.streak, overflow, 2.0, 0.5, _GROWTH_INTERVAL)
        self.value.clamp_(min=1)

    def state(self) -> dict[str, Tensor]:
        return {"#loss_scale": self.value, "#loss_scale_streak": self.streak}
