"""Adafactor (Shazeer and Stern 2018) at a given rate, as the Trainer of transformers runs it."""

from typing import Any

import torch
from torch import Tensor

_FLOOR = 1e-30
_DECAY = -0.8


def state_size(shape: tuple[int, ...]) -> int:
    count = torch.Size(shape).numel()
    return count if len(shape) < 2 or not count else count // shape[-1] + count // shape[-2]


class Adafactor(torch.optim.Optimizer):
    """Like torch's fused optimizers it reads `grad_scale` and `found_inf`, and never asks the device for a value."""

    grad_scale: Tensor | None
    found_inf: Tensor

    def __init__(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        taken = 1 - self.found_inf  # a skipped step is one of size zero, with a gradient of zero
        for parameter in group["params"]:
            if parameter.grad is not None:
                gradient = parameter.grad.masked_fill_(self.found_inf.bool(), 0)
                if self.grad_scale is not None:
                    gradient.div_(torch.where(taken.bool(), self.grad_scale, 1))
                update = self._update(self.state[parameter], gradient, taken)
                if group["weight_decay"]:
                    update.add_(parameter, alpha=group["weight_decay"])
                parameter.addcmul_(update.masked_fill_(self.found_inf.bool(), 0), taken, value=-group["lr"])

    @staticmethod
    def _update(state: dict[str, Tensor], gradient: Tensor, taken: Tensor) -> Tensor:
        """Written over `gradient`."""
        square = gradient.square().add_(_FLOOR)
        means = {"rows": square.mean(-1), "columns": square.mean(-2)} if gradient.ndim > 1 else {"whole": square}
        del square
        if not state:
            state.update({name: torch.zeros_like(mean) for name, mean in means.items()}, step=taken.new_zeros(()))
        share = state["step"].add_(taken).clamp(min=1).pow(_DECAY) * taken
        for name, mean in means.items():
            state[name].mul_(1 - share).addcmul_(mean, share)
        if gradient.ndim > 1:
            rows = (state["rows"] / state["rows"].mean(-1, keepdim=True)).rsqrt_()
            gradient.mul_(rows.unsqueeze(-1)).mul_(state["columns"].rsqrt().unsqueeze(-2))
        else:
            gradient.mul_(state["whole"].rsqrt())
        return gradient.div_(gradient.square().mean().sqrt_().clamp_(min=1))
