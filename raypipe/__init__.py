"""Pipeline-parallel fine-tuning of unmodified Hugging Face models on Ray."""

from raypipe.errors import ConfigError, RaypipeError, RunError
from raypipe.results.result import Result
from raypipe.run.api import evaluate, export, score, train
from raypipe.user_task import Task

__version__ = "0.1.0"
__all__ = ["ConfigError", "RaypipeError", "Result", "RunError", "Task", "evaluate", "export", "score", "train"]
