"""Adafactor (Shazeer and Stern 2018) at a given learning rate, as the Trainer of transformers runs it."""

import math
from typing import Any

import torch
from torch import Tensor

_EPS = 1e-30
_DECAY_RATE = -0.8


class Adafactor(torch.optim.Optimizer):
    """Adafactor with the interface of torch's fused optimizers, so that it never asks the device for a value."""

    grad_scale: Tensor | None
    """What the gradients are divided by. The caller sets it before each step."""
    found_inf: Tensor
    """1.0 to skip the step, and otherwise 0.0. The caller sets it before each step."""

    def __init__(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the parameters that have a gradient, which is overwritten."""
        for group in self.param_groups:
            self._step_group(group)

    def _step_group(self, group: dict[str, Any]) -> None:
        # A skipped step is one of size zero, with a gradient of zero.
        is_skipped = self.found_inf.bool()
        step_mask = 1 - self.found_inf
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            gradient = parameter.grad.masked_fill_(is_skipped, 0)
            if self.grad_scale is not None:
                gradient.div_(torch.where(step_mask.bool(), self.grad_scale, 1))
            update = _compute_update_(self.state[parameter], gradient, step_mask)
            if group["weight_decay"]:
                update.add_(parameter, alpha=group["weight_decay"])
            parameter.addcmul_(update.masked_fill_(is_skipped, 0), step_mask, value=-group["lr"])


def count_state_elements(shape: tuple[int, ...]) -> int:
    """Return the size of Adafactor's state for a parameter: one number for each row and column of a matrix."""
    numel = math.prod(shape)
    if len(shape) < 2 or numel == 0:
        return numel
    return numel // shape[-1] + numel // shape[-2]


def _compute_update_(state: dict[str, Tensor], gradient: Tensor, step_mask: Tensor) -> Tensor:
    """Advance a parameter's state, and overwrite `gradient` with its update. `step_mask` is 0 in a skipped step."""
    is_factored = gradient.ndim > 1
    squares = gradient.square().add_(_EPS)
    second_moments = {"whole": squares}  # these keys name the state in checkpoints
    if is_factored:
        second_moments = {"rows": squares.mean(-1), "columns": squares.mean(-2)}
    del squares

    if not state:
        for key, moment in second_moments.items():
            state[key] = torch.zeros_like(moment)
        state["step"] = step_mask.new_zeros(())
    state["step"].add_(step_mask)
    one_minus_beta2 = state["step"].clamp(min=1).pow(_DECAY_RATE) * step_mask
    for key, moment in second_moments.items():
        state[key].mul_(1 - one_minus_beta2).addcmul_(moment, one_minus_beta2)

    if is_factored:
        row_factors = (state["rows"] / state["rows"].mean(-1, keepdim=True)).rsqrt_()
        gradient.mul_(row_factors.unsqueeze(-1)).mul_(state["columns"].rsqrt().unsqueeze(-2))
    else:
        gradient.mul_(state["whole"].rsqrt())
    root_mean_square = gradient.square().mean().sqrt_()
    return gradient.div_(root_mean_square.clamp_(min=1))
