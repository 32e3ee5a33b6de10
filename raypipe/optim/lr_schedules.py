"""Learning-rate schedules. They give the rates of the schedulers in transformers."""

import math
from collections.abc import Callable

from raypipe.config import OptimizerConfig

LR_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1.0 + math.cos(math.pi * progress)) / 2,
}


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1, in a run of `steps`. A warm-up starts from zero."""
    warmup = int(config.warmup) if config.warmup >= 1 else math.ceil(config.warmup * steps)
    done = step - 1
    if done < warmup:
        return config.lr * done / warmup
    return config.lr * LR_SCHEDULES[config.schedule]((done - warmup) / max(1, steps - warmup))
