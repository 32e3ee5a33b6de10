"""NAdam (Dozat 2016) with decoupled weight decay, as `torch.optim.NAdam` defines it."""

from typing import Any

import torch
from torch import Tensor

from raypipe.optim.numerics import sqrt_add_eps_

_MOMENTUM_DECAY = 4e-3


class NAdamW(torch.optim.Optimizer):
    """NAdam with the interface of torch's fused optimizers.

    torch's own has no fused form, so it can't clip or skip a step without asking the device for a value.
    """

    grad_scale: Tensor | None
    """What the gradients are divided by. The caller sets it before each step."""
    found_inf: Tensor
    """1.0 to skip the step, and otherwise 0.0. The caller sets it before each step."""

    def __init__(
        self, parameters: list[Tensor], lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the parameters that have a gradient, which is overwritten."""
        for group in self.param_groups:
            self._step_group(group)

    def _step_group(self, group: dict[str, Any]) -> None:
        # A skipped step is one of size zero, with a gradient of zero.
        is_skipped = self.found_inf.bool()
        step_mask = 1 - self.found_inf.double()
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            if self.grad_scale is not None:
                parameter.grad.div_(self.grad_scale)
            gradient = parameter.grad.masked_fill_(is_skipped, 0)
            update = _compute_update_(self.state[parameter], gradient, step_mask, group)
            parameter.mul_(1 - group["lr"] * group["weight_decay"] * step_mask).sub_(update)


def _compute_update_(state: dict[str, Tensor], gradient: Tensor, step_mask: Tensor, group: dict[str, Any]) -> Tensor:
    """Advance a parameter's state, and overwrite `gradient` with its update. `step_mask` is 0 in a skipped step."""
    if not state:
        state["exp_avg"] = torch.zeros_like(gradient)
        state["exp_avg_sq"] = torch.zeros_like(gradient)
        state["step"] = step_mask.new_zeros(())
        state["mu_product"] = step_mask.new_ones(())
    beta1, beta2 = group["betas"]
    step = state["step"] + 1
    mu = _compute_momentum(beta1, step)
    mu_next = _compute_momentum(beta1, step + 1)
    mu_product = state["mu_product"] * mu

    state["step"].add_(step_mask)
    state["mu_product"].lerp_(mu_product, step_mask)
    state["exp_avg"].mul_(1 - (1 - beta1) * step_mask).add_(gradient, alpha=1 - beta1)
    state["exp_avg_sq"].mul_(1 - (1 - beta2) * step_mask).addcmul_(gradient, gradient, value=1 - beta2)

    lr = group["lr"] * step_mask
    gradient.mul_(lr * (1 - mu) / (1 - mu_product))
    gradient.addcmul_(state["exp_avg"], (lr * mu_next / (1 - mu_product * mu_next)).to(gradient.dtype))
    return gradient.div_(sqrt_add_eps_(state["exp_avg_sq"] / (1 - beta2**step), group["eps"]))


def _compute_momentum(beta1: float, step: Tensor) -> Tensor:
    """Return NAdam's momentum coefficient, mu, which rises from half of `beta1` towards `beta1`."""
    return beta1 * (1 - 0.5 * 0.96 ** (step * _MOMENTUM_DECAY))
