"""Pipeline-parallel fine-tuning of unmodified Hugging Face models on Ray."""

from raypipe.api import evaluate, export, predict, score, train, train_loop
from raypipe.errors import ConfigError, RaypipeError, RunError
from raypipe.report.api import write_report
from raypipe.results.loading import load_evals, load_results
from raypipe.results.prediction_folder import Predictions
from raypipe.results.tables import Result
from raypipe.sweep.api import run_sweep, trainable
from raypipe.tasks.user_task import Task
from raypipe.trainer.callbacks import Callback, RunState
from raypipe.version import VERSION

__version__ = VERSION
__all__ = [
    "Callback",
    "ConfigError",
    "Predictions",
    "RaypipeError",
    "Result",
    "RunError",
    "RunState",
    "Task",
    "evaluate",
    "export",
    "load_evals",
    "load_results",
    "predict",
    "run_sweep",
    "score",
    "train",
    "train_loop",
    "trainable",
    "write_report",
]
