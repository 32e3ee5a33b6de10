"""The reference model's log-probabilities, for `dpo` and `kto`.

The reference is the model as the run starts, so the stages compute them before they train or restore anything, and no
second model is held. They are kept in the cache, where other runs find them, and in the run folder, from which a
resumed run gets the very same numbers on any machine.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from raypipe.console.display import Display
from raypipe.data.batching import MicroBatcher
from raypipe.data.examples import Array, ExampleTable
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage, StageProgress
from raypipe.errors import ConfigError
from raypipe.io.cache import is_intact, record_checksums
from raypipe.io.digests import fingerprint
from raypipe.io.locks import cache_lock
from raypipe.io.storage import Location, cache_folder
from raypipe.models import lora
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import read_table, write_table
from raypipe.schedules.plan import Plan

_MICRO_BATCHES_PER_SAVE = 256
_COLUMNS = ("first", "second")


def give_reference(
    job: Job, plan: Plan, pipeline: Pipeline, fingerprints: Mapping[str, str], folder: RunFolder, display: Display
) -> None:
    """If the task needs them, give the stages the log-probabilities under the weights that they have just loaded."""
    if not job.task.needs_reference:
        return
    reference_pass = _ReferencePass(job, pipeline, _identify_model(job, pipeline, fingerprints), folder, display)
    micro_batch_count = plan.agg * plan.replicas
    train = reference_pass.complete(None, _list_training_micro_batches(job, micro_batch_count)) if job.steps else None
    evals = {}
    for name, examples in job.evals.items():
        evals[name] = reference_pass.complete(
            name, MicroBatcher(job.config, examples, micro_batch_count).split_evaluation()
        )
    pipeline.run_on_stages(partial(Stage.set_reference, train=train, evals=evals))


def _identify_model(job: Job, pipeline: Pipeline, fingerprints: Mapping[str, str]) -> str:
    """Return a fingerprint of the model as it starts. New adapters change nothing, so they play no part."""
    config = job.config
    files = {name: value for name, value in fingerprints.items() if name.startswith("model/")}
    formats = {}
    for name, weight in job.graph.weights.items():
        if not lora.is_adapter(name):
            formats[lora.base_name(name)] = [weight.shape, str(weight.dtype), repr(weight.packing)]
    has_random_weights = config.data.add_tokens or any(pipeline.run_on_stages(Stage.newly_initialized_weights))
    return fingerprint(files, formats, config.device, config.precision, config.seed if has_random_weights else None)


def _list_training_micro_batches(job: Job, micro_batch_count: int) -> list[Array]:
    """Return each example that the run trains on once, with those that share its first micro-batch.

    The first step then repeats the reference's arithmetic, so its log-ratios are zero in any precision.
    """
    batcher = job.make_batcher(micro_batch_count)
    is_listed = np.zeros(len(job.train), bool)
    listed_count = 0
    micro_batches = []
    for step in range(1, job.steps + 1):
        examples = job.order.get_step_indices(step)
        if is_listed[examples].all():
            continue
        for indices in batcher.split_step(examples):
            new = np.array(list(dict.fromkeys(indices[~is_listed[indices]])), int)
            is_listed[new] = True
            listed_count += len(new)
            micro_batches.append(new)
        if listed_count == len(is_listed):
            break
    return micro_batches


@dataclass(frozen=True)
class _ReferencePass:
    """Finds or computes the log-probabilities of one set of examples after another."""

    job: Job
    pipeline: Pipeline
    model_fingerprint: str
    folder: RunFolder
    display: Display

    def complete(self, name: str | None, micro_batches: list[Array]) -> Array:
        """Return a row for each example of the evaluation set `name`, or with None of the training set.

        Only the examples of `micro_batches` are sure to have values. Others may be NaN.
        """
        examples = self.job.get_examples(name)
        key = fingerprint(self.model_fingerprint, [path.name for path in examples.paths])  # they are named by content
        kept_path = self.folder.reference / f"{key}.parquet"
        values = _read(kept_path, examples)
        if not _find_missing(values, micro_batches):
            return values

        title = "Reference pass" if name is None else f"Reference pass ({name})"
        self.display.start_phase(title)
        cached_path = cache_folder("reference") / kept_path.name
        with cache_lock(key):  # Of several trials that start together, only one computes.
            if is_intact(cached_path):
                values = np.where(np.isnan(values), _read(cached_path, examples), values)
            missing = _find_missing(values, micro_batches)
            for start in range(0, len(missing), _MICRO_BATCHES_PER_SAVE):
                self._compute(
                    values, name, missing[start : start + _MICRO_BATCHES_PER_SAVE], (title, start, len(missing))
                )
                _write(values, cached_path)
                record_checksums(cached_path)
        self.folder.lock.ensure_held()
        self.folder.reference.mkdir(exist_ok=True)
        _write(values, kept_path)
        return values

    def _compute(self, values: Array, name: str | None, micro_batches: list[Array], bar: tuple[str, int, int]) -> None:
        """Fill in `values` for `micro_batches`. `bar` is the progress bar's title, its count so far, and its total."""
        title, done, total = bar

        def show_progress(progress: list[StageProgress]) -> None:
            self.display.show_progress(title, done + sum(stage.evaluated for stage in progress), total)

        self.pipeline.run_on_stages(Stage.reset_progress)
        outputs = self.pipeline.run_on_stages(
            partial(Stage.evaluate, name=name, micro_batches=micro_batches), show_progress
        )
        for index, log_probs in chain.from_iterable(output.outputs.items() for output in outputs):
            values[index] = log_probs


def _find_missing(values: Array, micro_batches: list[Array]) -> list[Array]:
    is_missing = np.isnan(values.sum(1))
    return [indices[is_missing[indices]] for indices in micro_batches if is_missing[indices].any()]


def _read(path: Location, examples: ExampleTable) -> Array:
    """Return the stored values. A file that is missing or damaged has none, since they can be computed again."""
    with suppress(FileNotFoundError, ConfigError):
        table = read_table(path)
        return np.stack([table[column].to_numpy() for column in _COLUMNS], axis=1)
    return np.full((len(examples), len(_COLUMNS)), np.nan)


def _write(values: Array, path: Location) -> None:
    write_table(pa.table(dict(zip(_COLUMNS, values.T, strict=True))), path)
