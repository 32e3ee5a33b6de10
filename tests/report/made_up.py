"""Sweep folders with made-up figures, written as a sweep writes them."""

import math
from itertools import product

import numpy as np

from raypipe.results.sweep_tables import SweepTables
from raypipe.results.tables import RunTables
from raypipe.results.trial_rows import trial_rows

PACE = {"gpipe": 1.0, "zero_bubble": 0.8, "stale": 0.5, "pipedream": 0.6, "msnag": 0.7}


def write_sweep(folder, algs=("gpipe", "stale"), batches=(16, 32), aggs=(2,), seeds=range(2), steps=12, more=()):
    """Accuracy is 60, 70 and 80 plus the seed at three evaluations. A step takes its `PACE` times batch / 16."""
    random, trials = np.random.default_rng(0), []
    for number, (alg, batch, agg, seed) in enumerate(product(algs, batches, aggs, seeds)):
        tables, seconds = RunTables(folder / f"trial-{number}"), PACE[alg] * batch / 16
        for step in range(1, steps + 1):
            place = {"step": step, "epoch": math.ceil(3 * step / steps)}
            tables.steps.append(
                place | {"loss": random.uniform(1, 1.2) / step**0.3, "labels": batch, "seconds": seconds}
            )
            shares = {
                "forward": 0.3,
                "backward": 0.5,
                "update": 0.1,
                "idle": 0.1,
                "gap": None if alg == "gpipe" else 0.1,
            }
            tables.stages += [
                {"step": step, "stage": each, "replica": 0, "grad_norm": random.uniform(1, 2)} | shares
                for each in (0, 1)
            ]
            if step % (steps // 3) == 0:
                scores = {"eval_loss": 1 / step, "acc": 50.0 + 10 * place["epoch"] + seed}
                tables.evals.append(place | {"total_time": step * seconds, "set": "eval"} | scores)
        tables.folder.mkdir(parents=True)
        tables.write()
        settings = {"model": "m", "task": "classification", "alg": alg, "batch": batch, "agg": agg, "seed": seed}
        row, _ = trial_rows(tables.folder.name, tables.folder, settings | dict(more), "done")
        trials.append((row | tables.metrics, tables.evals))
    SweepTables(folder).record(trials, [])
    return folder
