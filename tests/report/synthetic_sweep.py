"""Sweep folders with synthetic figures, written as a real sweep writes them."""

import math
from itertools import product

import numpy as np

from raypipe.results.sweep_tables import SweepTables, TrialRows, make_trial_rows
from raypipe.results.tables import RunTables

STEP_SECONDS = {"gpipe": 1.0, "zero_bubble": 0.8, "stale": 0.5, "pipedream": 0.6, "msnag": 0.7}
ACTIVITY_SHARES = {"forward": 0.3, "backward": 0.5, "update": 0.1, "idle": 0.1}
EPOCHS = 3
METRICS = ("acc", "ppl", "loss", "eval_loss", "total_time")


def write_sweep(folder, algs=("gpipe", "stale"), batches=(16, 32), aggs=(2,), seeds=range(2), steps=12, settings=()):
    """Write a sweep over these values, with further `settings` for all trials, and return its folder.

    Each of the three epochs ends in an evaluation. Accuracy there is 60, 70 and 80 plus the seed, and `eval_loss` is
    1 / step. A step takes the algorithm's `STEP_SECONDS` times batch / 16.
    """
    rng = np.random.default_rng(0)
    trials = []
    for number, (alg, batch, agg, seed) in enumerate(product(algs, batches, aggs, seeds)):
        tables = write_run_tables(folder / f"trial-{number}", alg, batch, seed, steps, rng)
        swept = {"model": "m", "task": "classification", "alg": alg, "batch": batch, "agg": agg, "seed": seed}
        rows = make_trial_rows(tables.folder.name, tables.folder, swept | dict(settings), "done")
        trials.append(TrialRows(rows.result | tables.metrics, tables.evals))
    SweepTables(folder).record_trials(trials, [])
    return folder


def write_run_tables(folder, alg, batch, seed, steps, rng):
    tables = RunTables(folder)
    seconds = STEP_SECONDS[alg] * batch / 16
    gap = None if alg == "gpipe" else 0.1
    for step in range(1, steps + 1):
        epoch = math.ceil(EPOCHS * step / steps)
        loss = rng.uniform(1, 1.2) / step**0.3
        tables.steps.append({"step": step, "epoch": epoch, "loss": loss, "labels": batch, "seconds": seconds})
        for stage in (0, 1):
            row = {"step": step, "stage": stage, "replica": 0, "grad_norm": rng.uniform(1, 2), "gap": gap}
            tables.stages.append(row | ACTIVITY_SHARES)
        if step % (steps // EPOCHS) == 0:
            scores = {"eval_loss": 1 / step, "acc": 50.0 + 10 * epoch + seed}
            tables.evals.append({"step": step, "epoch": epoch, "total_time": step * seconds, "set": "eval"} | scores)
    folder.mkdir(parents=True)
    tables.write()
    return tables


def write_trials(folder, trials, swept=()):
    """Write a sweep with a trial for each dict, and return its folder. The trials have no tables of their own.

    A dict holds settings by dotted key, any of `METRICS`, and perhaps a `status` and `shared`. If `swept` names the
    swept keys, each trial gets an evaluation, in whose table a real sweep records them.
    """
    all_rows = []
    for number, trial in enumerate(trials):
        name = f"trial-{number}"
        settings = {"model": "m", "task": "classification", "agg": 2} | trial
        result = make_trial_rows(name, folder / name, settings, trial.get("status", "done")).result
        result |= {"steps_done": 10, "total_time": 1.0, "shared": trial.get("shared", False)}
        result |= {metric: trial[metric] for metric in METRICS if metric in trial}
        evaluation = {"step": 10, "epoch": 1, "total_time": 1.0, "set": "eval", "eval_loss": 1.0}
        all_rows.append(TrialRows(result, [evaluation] if swept else []))
    SweepTables(folder).record_trials(all_rows, swept)
    return folder


def grid(axes):
    """Return a dict for each combination of the values that `axes` gives for each key."""
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
