"""Tasks: how files become rows, rows become micro-batches, and a model's output becomes a loss and metrics."""

from raypipe.tasks.base import Task
from raypipe.tasks.causal_lm import CausalLM

TASKS: dict[str, Task] = {"causal_lm": CausalLM()}
