"""The optimizers that a config can name, and the wrapper that adds clipping, step skipping and loss scaling to them.

None of this asks the device for a value. Clipping and unscaling are one division inside the optimizer, and a step is
skipped by a flag on the device, as `torch.amp.GradScaler` does with a fused optimizer.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raypipe.config import OptimizerConfig
from raypipe.ops.randomness import derive_seed
from raypipe.optim import adafactor
from raypipe.optim.low_precision import SCRATCH_BYTES_PER_ELEMENT, TILE_ELEMENTS, LowPrecisionUpdater, StepSettings
from raypipe.optim.nadamw import NAdamW
from raypipe.optim.rounding import ADAM_STATE_CODES, STATE_BLOCK_SIZE, EightBitCode

_CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_FP32_BYTES = 4
_MIN_NUMEL_FOR_8_BITS = 4096  # as in bitsandbytes: biases and norms keep their state in float32

# The defaults of torch.amp.GradScaler.
_LOSS_SCALE_GROWTH = 2.0
_LOSS_SCALE_BACKOFF = 0.5
_LOSS_SCALE_GROWTH_STEPS = 2000


class StageOptimizer:
    """Updates one stage's trained parameters, and gives access to their state by parameter name."""

    def __init__(
        self, parameters: dict[str, Tensor], config: OptimizerConfig, no_decay: Collection[str] = (), seed: int = 0
    ) -> None:
        """`no_decay` names the parameters that get no weight decay. `seed` is that of stochastic rounding."""
        self.parameters = parameters
        self.config = config
        self._no_decay = no_decay
        self._seed = seed
        spec = OPTIMIZERS[config.name]
        build = partial(spec.build, config=config)

        self._low_precision: dict[str, LowPrecisionUpdater] = {}
        """The updaters of the parameters that are in bf16, or whose state has 8 bits."""
        ordinary = {}
        for name, parameter in parameters.items():
            codes = spec.choose_state_codes(parameter.numel())
            if codes or parameter.dtype is torch.bfloat16:
                self._low_precision[name] = LowPrecisionUpdater(parameter, build, spec.is_elementwise, codes)
            else:
                ordinary[name] = parameter
        # torch refuses an empty list, which is what a wholly frozen stage has.
        self._optimizer: Any = build(list(ordinary.values()) or [torch.zeros(0)])
        if no_decay and ordinary:
            self._group_by_weight_decay(ordinary)

    def _group_by_weight_decay(self, parameters: dict[str, Tensor]) -> None:
        """Replace the optimizer's one parameter group by one for each value of the weight decay."""
        tensors_by_decay: dict[float, list[Tensor]] = {}
        for name, parameter in parameters.items():
            tensors_by_decay.setdefault(self.weight_decay_of(name), []).append(parameter)
        options = self._optimizer.param_groups.pop()
        for weight_decay, tensors in tensors_by_decay.items():
            self._optimizer.add_param_group(options | {"params": tensors, "weight_decay": weight_decay})

    def weight_decay_of(self, name: str) -> float:
        """Return the weight decay of the parameter `name`."""
        return 0.0 if name in self._no_decay else self.config.weight_decay

    def step(
        self, number: int, lr: float, grad_norm: Tensor, loss_scale: Tensor | None = None, model_fraction: float = 1.0
    ) -> None:
        """Clip the gradients and update the parameters that have one. If `grad_norm` is not finite, change nothing.

        `number` is that of the step. With the seed and a parameter's name, it decides any stochastic rounding.

        The gradients are `loss_scale` times too large, while `grad_norm` is their true norm. It is the norm over
        `model_fraction` of the trained weights: all of them, unless segments step by themselves.
        """
        divisor = self.compute_clip_divisor(grad_norm, model_fraction)
        if divisor is None:
            divisor = loss_scale
        elif loss_scale is not None:
            divisor = divisor * loss_scale
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        # These are the two attributes through which torch's GradScaler drives a fused optimizer.
        found_inf = (~grad_norm.float().isfinite()).float()
        self._optimizer.found_inf = found_inf
        self._optimizer.grad_scale = divisor
        self._optimizer.step()
        for name, updater in self._low_precision.items():
            seed = derive_seed(self._seed, "rounding", name, number)
            updater.step(StepSettings(lr, self.weight_decay_of(name), divisor, found_inf, seed))

    def zero_grad(self) -> None:
        """Set all gradients to None."""
        for parameter in self.parameters.values():
            parameter.grad = None

    def compute_clip_divisor(self, grad_norm: Tensor, model_fraction: float) -> Tensor | None:
        """Return what clipping divides the gradients by, or None if clipping is off.

        A part of the model is clipped to `clip * sqrt(model_fraction)`. The limits of all parts then combine to `clip`,
        just as their norms combine to the norm of the whole.
        """
        if self.config.clip is None:
            return None
        max_norm = self.config.clip * math.sqrt(model_fraction)
        return ((grad_norm.float() + _CLIP_EPS) / max_norm).clamp(min=1)

    def get_state(self, name: str) -> dict[str, Tensor]:
        """Return the optimizer's state tensors for the parameter `name`, without copying them."""
        if name in self._low_precision:
            return dict(self._low_precision[name].state)
        return dict(self._optimizer.state.get(self.parameters[name], {}))

    def load_state(self, name: str, state: dict[str, Tensor]) -> None:
        """Set the optimizer's state for the parameter `name` to a copy of `state`."""
        parameter = self.parameters[name]
        copy = {key: value.to(parameter.device, copy=True) for key, value in state.items()}
        if name in self._low_precision:
            self._low_precision[name].state = copy
        else:
            self._optimizer.state[parameter] = copy

    def clone(self, names: list[str]) -> "StageOptimizer":
        """Return an independent optimizer over copies of the parameters `names` and of their state."""
        parameters = {name: self.parameters[name].detach().clone() for name in names}
        optimizer = StageOptimizer(parameters, self.config, self._no_decay, self._seed)
        for name in names:
            optimizer.load_state(name, self.get_state(name))
        return optimizer


class LossScaler:
    """The dynamic loss scale of fp16: halved by an overflow, and doubled after many steps without one.

    Every stage sees the same gradient norm, so all keep the same scale. It never leaves the device.
    """

    def __init__(self, initial_scale: float, device: torch.device) -> None:
        self.scale = torch.full((), initial_scale, device=device)
        self._steps_without_overflow = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, grad_norm: Tensor) -> None:
        """Adjust the scale after a step. A `grad_norm` that is not finite means an overflow."""
        overflow = (~grad_norm.isfinite()).float()
        torch._amp_update_scale_(
            self.scale,
            self._steps_without_overflow,
            overflow,
            _LOSS_SCALE_GROWTH,
            _LOSS_SCALE_BACKOFF,
            _LOSS_SCALE_GROWTH_STEPS,
        )
        self.scale.clamp_(min=1)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the scaler's own tensors under their keys in a checkpoint. Copying into them restores it."""
        return {"#loss_scale": self.scale, "#loss_scale_streak": self._steps_without_overflow}


@dataclass(frozen=True)
class OptimizerSpec:
    """How to build one kind of optimizer, and what the planner and the config's checks need to know about it."""

    build: Callable[..., torch.optim.Optimizer]
    """`build(parameters, config)` builds the optimizer. It must honour the attributes `grad_scale` and `found_inf`."""
    state_size: Callable[[OptimizerConfig, tuple[int, ...]], int]
    """Returns the number of elements in its state for a parameter of a given shape."""
    settings: tuple[str, ...]
    """The config keys that this optimizer reads, among those that only some optimizers read."""
    scratch_copies: int = 0
    """The number of temporary tensors of a parameter's size that an update holds at once."""
    is_elementwise: bool = True
    """Whether it updates each element without regard to the others."""
    state_codes: Mapping[str, EightBitCode] = field(default_factory=dict)
    """How it holds its state in 8 bits, by key, if it does."""

    def choose_state_codes(self, numel: int) -> Mapping[str, EightBitCode]:
        """Return the `state_codes` for a parameter of this size."""
        return self.state_codes if numel >= _MIN_NUMEL_FOR_8_BITS else {}

    def count_state_bytes(self, config: OptimizerConfig, shape: tuple[int, ...]) -> int:
        """Return the memory of its state for a parameter of this shape."""
        elements = self.state_size(config, shape)
        if self.choose_state_codes(math.prod(shape)):
            return elements + _FP32_BYTES * math.ceil(elements / STATE_BLOCK_SIZE)
        return _FP32_BYTES * elements

    def count_scratch_bytes(self, numel: int, dtype: torch.dtype, device_type: str) -> int:
        """Return the memory that the update of a parameter takes while it runs."""
        if dtype is not torch.bfloat16 and not self.choose_state_codes(numel):
            return _FP32_BYTES * numel * self.scratch_copies
        if self.is_elementwise:
            return SCRATCH_BYTES_PER_ELEMENT * min(numel, TILE_ELEMENTS[device_type])
        return _FP32_BYTES * numel * (self.scratch_copies + 2)  # the weight and its gradient are widened whole


def _build_sgd(parameters: list[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD(
        parameters, config.lr, config.momentum, weight_decay=config.weight_decay, nesterov=config.nesterov, fused=True
    )
    if config.momentum:
        # Left to itself the kernel makes these on its first call, and leaves them unfilled if that step is skipped.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _build_adam(parameters: list[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, config.lr, config.betas, config.eps, config.weight_decay, fused=True)


def _build_adamw(parameters: list[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, config.lr, config.betas, config.eps, config.weight_decay, fused=True)


def _build_nadamw(parameters: list[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    return NAdamW(parameters, config.lr, config.betas, config.eps, config.weight_decay)


def _build_adafactor(parameters: list[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    return adafactor.Adafactor(parameters, config.lr, config.weight_decay)


def _count_sgd_state(config: OptimizerConfig, shape: tuple[int, ...]) -> int:
    return math.prod(shape) if config.momentum else 0


def _count_adam_state(config: OptimizerConfig, shape: tuple[int, ...]) -> int:
    return 2 * math.prod(shape)


def _count_adafactor_state(config: OptimizerConfig, shape: tuple[int, ...]) -> int:
    return adafactor.count_state_elements(shape)


OPTIMIZERS = {
    "sgd": OptimizerSpec(_build_sgd, _count_sgd_state, settings=("momentum", "nesterov")),
    "adam": OptimizerSpec(_build_adam, _count_adam_state, settings=("betas", "eps")),
    "adamw": OptimizerSpec(_build_adamw, _count_adam_state, settings=("betas", "eps")),
    "adamw8bit": OptimizerSpec(
        _build_adamw, _count_adam_state, settings=("betas", "eps"), state_codes=ADAM_STATE_CODES
    ),
    "nadamw": OptimizerSpec(_build_nadamw, _count_adam_state, settings=("betas", "eps"), scratch_copies=1),
    "adafactor": OptimizerSpec(
        _build_adafactor, _count_adafactor_state, settings=(), scratch_copies=1, is_elementwise=False
    ),
}
"""The optimizers, by their value of `optimizer.name`."""
