"""The entry points. Mistakes that can be seen without torch are reported before its slow import."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raypipe.config import load_config
from raypipe.config.loading import ConfigSource
from raypipe.console.display import Display, open_display
from raypipe.console.log_capture import LogCapture
from raypipe.errors import ConfigError
from raypipe.imports import quick_imports
from raypipe.io.job_paths import output_location
from raypipe.io.storage import Location, Remote, is_uri
from raypipe.results.result import Result
from raypipe.results.run_folder import RunFolder, new_folder_name
from raypipe.tasks.user_task import Task
from raypipe.trainer.python_objects import HubObjects, ModuleObjects
from raypipe.trainer.stored_run import StoredRun
from raypipe.trainer.validation import validate_config


def train(
    config: ConfigSource = None,
    overrides: Iterable[str] = (),
    *,
    model: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    data: Any = None,
    eval_data: Any = None,
    task: Task | None = None,
    quiet: bool = False,
) -> Result:
    """Fine-tune a model through a pipeline of Ray actors. The same call again resumes the run in `out`.

    `config` is a dict or the path of a YAML file, and `overrides` are `key=value` strings. `quiet` turns off the
    progress bar and the summary. Raises `ConfigError` for a bad config or bad data, and `RunError` if the run fails.

    `data` and `eval_data`, like `data.train` and `data.eval` in a dict, may be a `datasets.Dataset`, a DataFrame or a
    list of dicts. `task` may be a `raypipe.Task` of your own.

    To train any `torch.nn.Module`, leave `model`, `task` and the data paths out of the config, and pass the `model`,
    `data` as a sequence of (inputs, target) pairs, and `loss(output, targets)`, which returns the mean over the rows.
    `model` ends up with the trained weights.
    """
    objects: ModuleObjects | HubObjects = ModuleObjects(model, loss, data, eval_data)
    if isinstance(objects, ModuleObjects) and (model is not None or loss is not None):
        settings = validate_config(load_config(config, overrides, given=objects.settings()), has_paths=False)
    else:
        named, objects = HubObjects.out_of(config, {"data.train": data, "data.eval": eval_data, "task": task})
        settings = validate_config(load_config(named, overrides), handed=objects)
    path = output_location(settings.out or new_folder_name())
    with RunFolder(path) as folder:
        folder.check_settings(settings)
        with _console(quiet) as (display, chatter):
            with quick_imports():
                from raypipe.trainer.session import run_training

            try:
                return run_training(settings.with_changes(out=str(path)), objects, folder, display, chatter)
            except KeyboardInterrupt as interrupt:
                if folder.record is not None:
                    interrupt.add_note(f"The same settings, with out={path}, resume from the last checkpoint.")
                raise


def train_loop(config: ConfigSource) -> None:
    """The training function for a `TorchTrainer` of Ray Train, whose `train_loop_config` is a raypipe config.

    Each worker is a stage. Metrics are reported at each evaluation and checkpoint, with the checkpoint as a run folder.
    """
    with quick_imports():
        from raypipe.commands.ray_train import take_part

    take_part(config)


def evaluate(
    config: ConfigSource | Remote = None,
    overrides: Iterable[str] = (),
    *,
    step: int | None = None,
    all_steps: bool = False,
    eval_data: Any = None,
    task: Task | None = None,
    quiet: bool = False,
) -> Result:
    """Score `model` on `data.eval` through the pipeline, and write evals.parquet under `out`.

    If `config` is a run folder, score its latest checkpoint, that of `step`, or all. The rows join its evals.parquet.
    """
    if isinstance(config, Remote) or (isinstance(config, str | os.PathLike) and _names_folder(config)):
        if eval_data is not None or task is not None:
            raise ConfigError(f"A run folder takes no objects. Pass a config with model={config}/model.")
        return _evaluate_run(StoredRun(config), overrides, step, all_steps, quiet)
    if step is not None or all_steps:
        raise ConfigError("--step and --all choose among a run's checkpoints. Give its folder: raypipe eval RUN --all.")
    named, handed = HubObjects.out_of(config, {"data.eval": eval_data, "task": task})
    settings = load_config(named, overrides, needs="data.eval")
    settings = validate_config(
        settings.with_changes(data=settings.data.model_copy(update={"train": None})), handed=handed
    )
    path = output_location(settings.out or new_folder_name())
    with RunFolder(path, "eval") as folder:
        folder.check_settings(settings)
        with _console(quiet) as (display, chatter):
            with quick_imports():
                from raypipe.commands.evaluate import score_model

            return score_model(settings.with_changes(out=str(path)), handed, folder, display, chatter)


def export(
    run: str | os.PathLike[str] | Remote,
    destination: str | os.PathLike[str],
    *,
    step: int | None = None,
    quiet: bool = False,
) -> Location:
    """Write a run's latest checkpoint, or that of `step`, as a Hugging Face folder. It must be new or empty."""
    past, path = StoredRun(run), output_location(destination)
    if (path.exists() or os.path.lexists(str(path))) and not (path.is_dir() and not any(path.iterdir())):
        raise ConfigError(f"{destination} exists already. Name a new or empty folder.")
    (chosen,) = past.steps(step, False, Display())
    with _console(quiet) as (display, chatter):
        with quick_imports():
            from raypipe.checkpoint.export import export_checkpoint

        export_checkpoint(past, chosen, path.resolve() if isinstance(path, Path) else path, display, chatter)
    return path


def score(predictions: str | os.PathLike[str], data: str | os.PathLike[str]) -> dict[str, float]:
    """Exact match and F1 of a JSON file of answers by id, against the questions in `data`. No model is involved."""
    from raypipe.commands.score import score_answers

    return score_answers(Path(predictions), os.fspath(data), Display())


def describe_plan(config: ConfigSource = None, overrides: Iterable[str] = ()) -> str:
    """The plan that `train` would follow, as text."""
    settings = validate_config(load_config(config, overrides, needs=None))
    with _console(quiet=False) as (display, chatter):
        with quick_imports():
            from raypipe.trainer.planning import run_planning

        return run_planning(settings, display, chatter)


def describe_data(config: ConfigSource = None, overrides: Iterable[str] = ()) -> str:
    """Each split's lengths, truncation and padding, as text."""
    settings = validate_config(load_config(config, overrides, needs=None))
    if settings.data.train is None and settings.data.eval is None:
        raise ConfigError("There is no data to describe. Set data.train or data.eval.")
    with _console(quiet=False) as (display, chatter):
        with quick_imports():
            from raypipe.commands.data import describe

        return describe(settings, display, chatter)


def _names_folder(path: str | os.PathLike[str]) -> bool:
    found = Path(path).expanduser()
    return is_uri(path) or found.is_dir() or not (found.exists() or found.suffix)


def _evaluate_run(run: StoredRun, overrides: Iterable[str], step: int | None, all_steps: bool, quiet: bool) -> Result:
    steps, settings = run.steps(step, all_steps, Display()), run.config(overrides)
    path = output_location(settings.out or run.path)
    with RunFolder(path, "train" if path == run.path else "eval") as folder:
        if path != run.path:
            folder.check_settings(settings)
        with _console(quiet) as (display, chatter):
            with quick_imports():
                from raypipe.commands.evaluate import score_checkpoints

            return score_checkpoints(run, steps, settings, folder, display, chatter)


@contextmanager
def _console(quiet: bool) -> Iterator[tuple[Display, LogCapture]]:
    with open_display(quiet) as display, LogCapture() as chatter:
        display.status("Loading torch and transformers")
        yield display, chatter
