"""`raypipe predict`: running a model or a run's checkpoint on rows without labels, a chunk of rows at a time."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from raypipe.checkpoint.shards import load_stage_for_evaluation
from raypipe.commands.evaluate import forward_only
from raypipe.commands.stored_run import StoredRun
from raypipe.config import Config, Trait, json_settings, keys_with
from raypipe.config.keys import KEYS
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.data.batching import MicroBatcher
from raypipe.data.examples import Array, ExampleTable
from raypipe.engine.job import Job, Workload
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.errors import LinkSetupError, RunError, StageLostError, StageMemoryError
from raypipe.io.digests import fingerprint
from raypipe.io.ray_job_paths import locate_output
from raypipe.messages import plural
from raypipe.results.prediction_folder import PREDICTIONS_FILE, PredictionFolder, Predictions
from raypipe.results.run_folder import RECORD_FILE
from raypipe.runtime.launcher import Launcher
from raypipe.schedules.plan import Plan
from raypipe.tasks.predict.base import ExampleResult, RowPredictor
from raypipe.trainer.evaluation import can_use_kv_cache, generate_on_stage
from raypipe.trainer.planning import describe_plan_briefly, make_plan
from raypipe.trainer.preparation import PreparedRun, Purpose, prepare
from raypipe.trainer.python_objects import HubObjects
from raypipe.trainer.run_data import PREDICT_KEY
from raypipe.trainer.stages import fall_back_to_gloo, open_launcher, start_stages, warn_of_new_weights

_OPTIONAL_KEYS = ("data.image_folder", "data.processor", "label_threshold")
"""Some stored folders don't record these, so they are recorded only if they are set."""
_DEFAULT_NEW_TOKENS = 256
_BATCHES_PER_CHUNK = 4
"""The pipeline drains after each chunk, whose lines are then written."""

_ExampleRow = list[tuple[int, dict[str, Any]]]
"""The index and the metadata of each example of one row of the input."""


@dataclass(frozen=True)
class RunStep:
    """The checkpoint whose weights predict."""

    run: StoredRun
    step: int


def predict_rows(
    config: Config,
    objects: HubObjects,
    weights: RunStep | None,
    display: Display,
    log_capture: LogCapture,
    launcher: Launcher | None = None,
) -> Predictions:
    """Write a line for each row of `data.predict` that has none yet. Without `weights`, the model is used as it is."""
    prepared = _prepare(config, objects, weights, display)
    inputs = _describe_inputs(prepared, weights, config.seed)
    default_out = Path("runs", f"predictions-{fingerprint(inputs)[:8]}")  # the same command finds it again
    with PredictionFolder(locate_output(config.out or default_out)) as folder:
        folder.start(inputs)
        log_capture.write_to(folder.logs.local_path("logs/driver.log"))
        prediction = _PredictionRun(prepared, weights, config.seed, folder, display)
        if folder.line_count < prediction.row_count:
            try:
                with open_launcher(launcher, display) as launcher:
                    prediction.run(launcher)
            except KeyboardInterrupt as interrupt:
                interrupt.add_note(f"The same command goes on after row {folder.line_count:,}, in {folder.path}.")
                raise
        predictions = folder.finish()
    display.show_summary(f"Predictions for {plural(len(predictions), 'row')}: {folder.path / PREDICTIONS_FILE}")
    return predictions


def _prepare(config: Config, objects: HubObjects, weights: RunStep | None, display: Display) -> PreparedRun:
    if weights is None:
        config = config.with_changes(lora=None, freeze=["*"])
    else:
        config = config.with_changes(seed=weights.run.seed)  # another seed is only for sampling
    purpose = Purpose.EVALUATE_MODEL if weights is None else Purpose.LOAD_CHECKPOINTS
    prepared = prepare(forward_only(config), display, purpose, objects, predicts=True)
    if weights is not None:
        weights.run.check_model(prepared.fingerprints)
    workload = prepared.workload
    data = workload.config.data
    config = workload.config.with_changes(
        data=data.with_changes(max_target_length=data.max_target_length or _DEFAULT_NEW_TOKENS)
    )
    return replace(prepared, workload=replace(workload, config=config, graph=workload.graph.with_frozen_weights()))


def _describe_inputs(prepared: PreparedRun, weights: RunStep | None, seed: int) -> dict[str, Any]:
    """Return all that decides the predictions, by the name that a message gives it."""
    config = prepared.workload.config
    settings = json_settings(config) | {"seed": seed}
    keys = ["task", "data.max_length", "data.add_tokens", "frozen_precision"]
    keys += keys_with(Trait.CHANGES_EXAMPLES, Trait.CHANGES_SCORES)
    if config.generate and config.generate.do_sample:
        keys.append("seed")
    checkpoint = None if weights is None else weights.run.checkpoints.fingerprint(weights.step)
    given = {key: settings[key] for key in keys if key not in _OPTIONAL_KEYS or settings[key] != KEYS[key].default}
    return prepared.fingerprints | {"checkpoint": checkpoint, "classes": prepared.class_names} | given


class _PredictionRun:
    """Starts the stages, again after a fault, and takes the rows that have no line yet through them."""

    def __init__(
        self, prepared: PreparedRun, weights: RunStep | None, seed: int, folder: PredictionFolder, display: Display
    ) -> None:
        assert isinstance(prepared.workload.task, RowPredictor)
        self._prepared = prepared
        self._task = prepared.workload.task
        self._examples = prepared.workload.evals[PREDICT_KEY]
        self._weights = weights
        self._seed = seed
        self._folder = folder
        self._display = display
        self.row_count = sum(1 for _ in _iterate_rows(self._task, self._examples))

    def run(self, launcher: Launcher) -> None:
        """Predict for all the remaining rows."""
        workload = self._prepared.workload
        if self._folder.line_count:
            self._display.info(f"Resuming after row {self._folder.line_count:,}")
        restarts = 0
        while True:
            try:
                with ExitStack() as stages:
                    self._predict_remaining(*self._start_stages(workload, launcher, stages))
                return
            except LinkSetupError as error:
                workload = fall_back_to_gloo(error, workload, self._display)
            except StageLostError as error:
                is_out_of_memory = isinstance(error, StageMemoryError)
                if restarts == workload.config.retries or (is_out_of_memory and restarts):
                    fix = "with a lower eval_batch " if is_out_of_memory else ""
                    raise RunError(
                        f"{error} The same command {fix}goes on after row {self._folder.line_count:,}."
                    ) from None
                restarts += 1
                self._display.warn(f"{error} Starting again ({restarts} of {workload.config.retries}).")

    def _start_stages(self, workload: Workload, launcher: Launcher, stack: ExitStack) -> tuple[Job, Plan, Pipeline]:
        display = self._display
        devices = launcher.choose_devices(workload.config)
        job, pipeline = stack.enter_context(start_stages(launcher, workload, devices, display))
        plan = make_plan(job, pipeline, display)
        display.info(describe_plan_briefly(job, plan))
        display.start_phase("Loading the weights")
        if self._weights is not None:
            pipeline.check_visible(self._weights.run.path / RECORD_FILE)
        pipeline.load(job, plan, self._folder.path)
        if self._weights is None:
            warn_of_new_weights(job, pipeline, display, is_training=False)
        else:
            checkpoint = self._weights.run.checkpoints.folder(self._weights.step)
            pipeline.run_on_stages(partial(load_stage_for_evaluation, folder=checkpoint))
        display.info(f"Writing to out={self._folder.path}")
        return job, plan, pipeline

    def _predict_remaining(self, job: Job, plan: Plan, pipeline: Pipeline) -> None:
        batcher = MicroBatcher(job.config, self._examples, plan.agg * plan.replicas)
        use_cache = self._task.generates(self._examples) and can_use_kv_cache(job, plan, self._display)
        first_row, start_time = self._folder.line_count, time.monotonic()
        rows = islice(_iterate_rows(self._task, self._examples), first_row, None)
        self._display.show_progress("Predicting", first_row, self.row_count)

        while chunk := list(islice(rows, _BATCHES_PER_CHUNK * job.config.batch)):
            indices = np.array([index for index, _ in chain.from_iterable(chunk)])
            micro_batches = batcher.split_evaluation(indices[self._examples.label_counts[indices] > 0])
            outputs = self._run_model(pipeline, micro_batches, use_cache) if micro_batches else {}
            self._folder.append([self._make_line(row, outputs) for row in chunk])
            done = self._folder.line_count
            seconds_left = (time.monotonic() - start_time) * (self.row_count - done) / (done - first_row)
            self._display.show_progress("Predicting", done, self.row_count, seconds_left=seconds_left)

    def _run_model(self, pipeline: Pipeline, micro_batches: list[Array], use_cache: bool) -> dict[int, Array]:
        """Return each example's generated tokens or outputs, by its index."""
        if self._task.generates(self._examples):
            generate = partial(
                generate_on_stage, name=PREDICT_KEY, use_cache=use_cache, seed=self._seed, micro_batches=micro_batches
            )
            by_stage = pipeline.run_on_stages(generate)
        else:
            evaluate = partial(Stage.evaluate, name=PREDICT_KEY, micro_batches=micro_batches)
            by_stage = [result.outputs for result in pipeline.run_on_stages(evaluate)]
        return dict(chain.from_iterable(outputs.items() for outputs in by_stage))

    def _make_line(self, row: _ExampleRow, outputs: dict[int, Array]) -> dict[str, Any]:
        results = [ExampleResult(metadata, outputs[index]) for index, metadata in row if index in outputs]
        line = self._task.make_line(results, self._prepared.processor) if results else {"prediction": None}
        return {"where": row[0][1]["where"]} | line


def _iterate_rows(task: RowPredictor, examples: ExampleTable) -> Iterator[_ExampleRow]:
    row: _ExampleRow = []
    for index, metadata in enumerate(examples.iterate_metadata()):
        if row and task.starts_row(row[-1][1], metadata):
            yield row
            row = []
        row.append((index, metadata))
    yield row
