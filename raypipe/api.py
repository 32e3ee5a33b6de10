"""The Python entry points for a single run.

Each first reports the mistakes that can be seen without torch, and only then imports it, which takes seconds.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raypipe.commands.stored_run import StoredRun
from raypipe.config import load_config
from raypipe.config.loading import ConfigSource, read_overrides
from raypipe.console.display import Display, open_display
from raypipe.console.log_capture import LogCapture
from raypipe.errors import ConfigError
from raypipe.imports import gc_disabled
from raypipe.io.ray_job_paths import locate_output
from raypipe.io.storage import Location, LocationName, is_location_name, is_uri
from raypipe.results.prediction_folder import PredictionFolder, Predictions
from raypipe.results.run_folder import RunFolder, new_folder_name
from raypipe.results.tables import Result
from raypipe.tasks.user_task import Task
from raypipe.trainer.callbacks import Callback, check_callbacks
from raypipe.trainer.python_objects import HubObjects, ModuleObjects, extract_objects
from raypipe.trainer.validation import validate_config, validate_for_prediction, validate_settings


def train(
    config: ConfigSource = None,
    overrides: Iterable[str] = (),
    *,
    model: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    data: Any = None,
    eval_data: Any = None,
    task: Task | None = None,
    callbacks: Iterable[Callback] = (),
    quiet: bool = False,
) -> Result:
    """Fine-tune a model through a pipeline of Ray actors. The same call again resumes the run in `out`.

    `config` is a dict or the path of a YAML file, and `overrides` are `key=value` strings. `quiet` turns off the
    progress bar and the summary. Raises `ConfigError` for a bad config or bad data, and `RunError` if the run fails.

    `data` and `eval_data`, like `data.train` and `data.eval` in a dict, may be a `datasets.Dataset`, a DataFrame or a
    list of dicts. `task` may be a `raypipe.Task` of your own. Each of `callbacks` is a `raypipe.Callback`.

    To train any `torch.nn.Module`, leave `model`, `task` and the data paths out of the config, and pass the `model`,
    `data` as a sequence of (inputs, target) pairs, and `loss(output, targets)`, which returns the mean over the rows.
    `model` ends up with the trained weights.
    """
    callbacks = check_callbacks(callbacks)
    objects: ModuleObjects | HubObjects
    if model is not None or loss is not None:
        objects = ModuleObjects(model, loss, data, eval_data)
        request = validate_settings(load_config(config, overrides, placeholders=objects.placeholders()))
    else:
        settings, objects = extract_objects(config, {"data.train": data, "data.eval": eval_data, "task": task})
        request = validate_config(load_config(settings, overrides), objects)

    with RunFolder(locate_output(request.out or new_folder_name())) as folder:
        folder.check_settings(request)
        with _open_console(quiet) as (display, log_capture):
            with gc_disabled():
                from raypipe.trainer.trainer import Trainer
            log_capture.capture()
            try:
                return Trainer(request, folder, display, log_capture, objects=objects, callbacks=callbacks).train()
            except KeyboardInterrupt as interrupt:
                if folder.record is not None:
                    interrupt.add_note(f"The same settings, with out={folder.path}, resume from the last checkpoint.")
                raise


def train_loop(config: ConfigSource) -> None:
    """The training function for a `TorchTrainer` of Ray Train, whose `train_loop_config` is a raypipe config.

    Each worker is a stage. Metrics are reported at each evaluation and checkpoint, with the checkpoint as a run folder.
    """
    with gc_disabled():
        from raypipe.commands.ray_train import run_train_worker
    run_train_worker(config)


def evaluate(
    config: ConfigSource | LocationName = None,
    overrides: Iterable[str] = (),
    *,
    step: int | None = None,
    all_steps: bool = False,
    eval_data: Any = None,
    task: Task | None = None,
    quiet: bool = False,
) -> Result:
    """Score `model` on `data.eval` through the pipeline, and write evals.parquet under `out`.

    If `config` is a run folder, score its best or latest checkpoint, that of `step`, or all, into its evals.parquet.
    """
    if is_location_name(config) and _names_run_folder(config):
        if eval_data is not None or task is not None:
            raise ConfigError(f"A run folder takes no objects. Pass a config with model={config}/model.")
        return _evaluate_run(StoredRun(config), overrides, step, all_steps, quiet)
    if step is not None or all_steps:
        raise ConfigError("--step and --all choose among a run's checkpoints. Give its folder: raypipe eval RUN --all.")

    source: Any = config  # a location that is no run folder is a YAML file
    settings, objects = extract_objects(source, {"data.eval": eval_data, "task": task})
    request = load_config(settings, overrides, required_data="data.eval")
    if request.data.eval_split is None:
        request = request.with_changes(data=request.data.with_changes(train=None))
    request = validate_config(request, objects)
    with RunFolder(locate_output(request.out or new_folder_name()), "eval") as folder:
        folder.check_settings(request)
        with _open_console(quiet) as (display, log_capture):
            with gc_disabled():
                from raypipe.commands.evaluate import evaluate_model
            log_capture.capture()
            return evaluate_model(request.with_changes(out=str(folder.path)), objects, folder, display, log_capture)


def predict(
    config: ConfigSource | LocationName = None,
    overrides: Iterable[str] = (),
    *,
    data: Any = None,
    step: int | None = None,
    quiet: bool = False,
) -> Predictions:
    """Run `model` on the rows of `data.predict`, which need no labels, and write predictions.jsonl under `out`.

    If `config` is a run folder, use the checkpoint that it exported, or that of `step`. `data` may be a path, a
    `datasets.Dataset`, a DataFrame or a list of dicts. The same call again goes on where it was interrupted.
    """
    run = None
    if is_location_name(config) and _names_run_folder(config):
        run = StoredRun(config)
        (step,) = run.choose_steps(step, all_steps=False, display=Display())
        changes, objects = extract_objects(read_overrides(overrides), {"data.predict": data})
        request = run.config_for_prediction(changes, objects)
    elif step is not None:
        raise ConfigError("--step chooses among a run's checkpoints. Give its folder: raypipe predict RUN --step N.")
    else:
        source: Any = config  # a location that is no run folder is a YAML file
        settings, objects = extract_objects(source, {"data.predict": data})
        request = validate_for_prediction(load_config(settings, overrides, required_data="data.predict"), objects)
    if request.out is not None:
        with PredictionFolder(locate_output(request.out)):
            pass  # which refuses a folder that holds anything else

    with _open_console(quiet) as (display, log_capture):
        with gc_disabled():
            from raypipe.commands.predict import RunStep, predict_rows
        log_capture.capture()
        weights = None if run is None or step is None else RunStep(run, step)
        return predict_rows(request, objects, weights, display, log_capture)


def export(
    run: LocationName,
    destination: str | os.PathLike[str],
    *,
    step: int | None = None,
    export_precision: str | None = None,
    merge: bool | None = None,
    quiet: bool = False,
) -> Location:
    """Write a run's best or latest checkpoint, or that of `step`, as a Hugging Face folder. It must be new or empty.

    `export_precision` replaces the run's own setting of that name, and `merge` its `lora.merge`.
    """
    stored_run = StoredRun(run)
    path = locate_output(destination)
    exists = path.exists() or os.path.lexists(str(path))
    is_empty_folder = path.is_dir() and not any(path.iterdir())
    if exists and not is_empty_folder:
        raise ConfigError(f"{destination} exists already. Name a new or empty folder.")
    (chosen_step,) = stored_run.choose_steps(step, all_steps=False, display=Display())

    with _open_console(quiet) as (display, log_capture):
        with gc_disabled():
            from raypipe.commands.export import export_step
        log_capture.capture()
        export_step(stored_run, chosen_step, path, display, export_precision, merge)
    return path


def score(predictions: str | os.PathLike[str], data: str | os.PathLike[str]) -> dict[str, float]:
    """Return exact match and F1 of a JSON file of answers by id, against the questions in `data`. No model runs."""
    from raypipe.commands.score import score_answers

    return score_answers(Path(predictions), os.fspath(data), Display())


def describe_plan(config: ConfigSource = None, overrides: Iterable[str] = ()) -> str:
    """Return, as text, the plan that `train` would follow."""
    request = validate_config(load_config(config, overrides, required_data=None))
    with _open_console(quiet=False) as (display, log_capture):
        with gc_disabled():
            from raypipe.commands.plan import plan_and_describe
        log_capture.capture()
        return plan_and_describe(request, display)


def describe_data(
    config: ConfigSource = None, overrides: Iterable[str] = (), *, show: int = 0, colour: bool = False
) -> str:
    """Return, as text, each split's lengths, truncation and padding, and its first `show` examples."""
    request = validate_config(load_config(config, overrides, required_data=None))
    if request.data.train is None and request.data.eval is None:
        raise ConfigError("There is no data to describe. Set data.train or data.eval.")
    with _open_console(quiet=False) as (display, log_capture):
        with gc_disabled():
            from raypipe.commands.data import describe_splits
        log_capture.capture()
        return describe_splits(request, display, show, colour)


def _evaluate_run(run: StoredRun, overrides: Iterable[str], step: int | None, all_steps: bool, quiet: bool) -> Result:
    steps = run.choose_steps(step, all_steps, Display())
    config = run.config_for_evaluation(overrides)
    path = locate_output(config.out or run.path)
    is_own_folder = path == run.path
    with RunFolder(path, "train" if is_own_folder else "eval") as folder:
        if not is_own_folder:
            folder.check_settings(config)
        with _open_console(quiet) as (display, log_capture):
            with gc_disabled():
                from raypipe.commands.evaluate import evaluate_checkpoints
            log_capture.capture()
            return evaluate_checkpoints(run, steps, config, folder, display, log_capture)


def _names_run_folder(name: LocationName) -> bool:
    """Tell a run folder from a YAML file. A name that does not exist and has no suffix was meant as a folder."""
    if is_uri(name):
        return True
    path = Path(name).expanduser()  # type: ignore[arg-type]
    return path.is_dir() or not (path.exists() or path.suffix)


@contextmanager
def _open_console(quiet: bool) -> Iterator[tuple[Display, LogCapture]]:
    with open_display(quiet) as display, LogCapture() as log_capture:
        display.start_phase("Loading torch and transformers")
        yield display, log_capture
