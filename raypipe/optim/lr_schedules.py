"""Learning-rate schedules, which give the same values as the schedulers of transformers."""

import math
from collections.abc import Callable

from raypipe.config import OptimizerConfig

LR_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1.0 + math.cos(math.pi * progress)) / 2,
}
"""The factor on the learning rate, as a function of the progress from 0 after the warm-up to 1 at the run's end."""


def compute_lr(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """Return the learning rate of `step`, counted from 1. A warm-up rises linearly from zero."""
    is_step_count = config.warmup >= 1  # otherwise it is a fraction of the run
    warmup_steps = int(config.warmup) if is_step_count else math.ceil(config.warmup * total_steps)
    steps_done = step - 1
    if steps_done < warmup_steps:
        return config.lr * steps_done / warmup_steps
    progress = (steps_done - warmup_steps) / max(1, total_steps - warmup_steps)
    return config.lr * LR_SCHEDULES[config.schedule](progress)
