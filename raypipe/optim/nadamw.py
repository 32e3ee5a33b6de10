"""NAdam (Dozat 2016) with decoupled weight decay, as `torch.optim.NAdam` defines it."""

from typing import Any

import torch
from torch import Tensor

from raypipe.optim.roots import root_plus_

_MOMENTUM_DECAY = 4e-3


class NAdamW(torch.optim.Optimizer):
    """torch's own has no fused form, so it can't clip or skip a step without asking the device."""

    grad_scale: Tensor | None
    found_inf: Tensor

    def __init__(
        self, parameters: list[Tensor], lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        skipped = self.found_inf.bool()
        taken = 1 - self.found_inf.double()  # a skipped step is one of size zero, with a gradient of zero
        for parameter in group["params"]:
            if parameter.grad is not None:
                if self.grad_scale is not None:
                    parameter.grad.div_(self.grad_scale)
                update = self._update(self.state[parameter], parameter.grad.masked_fill_(skipped, 0), taken, group)
                parameter.mul_(1 - group["lr"] * group["weight_decay"] * taken).sub_(update)

    @staticmethod
    def _update(state: dict[str, Tensor], gradient: Tensor, taken: Tensor, group: dict[str, Any]) -> Tensor:
        """Written over `gradient`."""
        if not state:
            state.update(exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
            state.update(step=taken.new_zeros(()), mu_product=taken.new_ones(()))
        (first, second), step = group["betas"], state["step"] + 1
        now, following = (first * (1 - 0.5 * 0.96 ** (each * _MOMENTUM_DECAY)) for each in (step, step + 1))
        product = state["mu_product"] * now
        state["step"].add_(taken)
        state["mu_product"].lerp_(product, taken)
        state["exp_avg"].mul_(1 - (1 - first) * taken).add_(gradient, alpha=1 - first)
        state["exp_avg_sq"].mul_(1 - (1 - second) * taken).addcmul_(gradient, gradient, value=1 - second)
        rate = group["lr"] * taken
        gradient.mul_(rate * (1 - now) / (1 - product))
        gradient.addcmul_(state["exp_avg"], (rate * following / (1 - product * following)).to(gradient.dtype))
        return gradient.div_(root_plus_(state["exp_avg_sq"] / (1 - second**step), group["eps"]))
