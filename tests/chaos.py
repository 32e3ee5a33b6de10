"""Faults at random moments of real runs on three Ray nodes. Each run must end as an undisturbed one does.

python -m tests.chaos --faults 50 --seed 0
"""

import argparse
import json
import random
import re
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle, product
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil
import torch
import transformers
import yaml

from tests import zoo
from tests.cluster.nodes import Nodes
from tests.commands import kill_tree, write_config
from tests.harness import assert_same_weights, run, stage_processes, weights

FAULTS = ("stage killed", "stage frozen", "node removed", "driver killed")
PHASES = ("step", "evaluation", "save")
ALGS = ("sync", "stale", "gpipe", "aggmsnag_ws_ga")
SAVE_EVERY = 4
EVALUATE_EVERY = 6
_STEPS_PER_FAULT = 12
_TIMEOUT_SECONDS = 200


class Recovery(NamedTuple):
    """One fault, from which a run has recovered."""

    alg: str
    fault: str
    phase: str
    """What the run was doing at the time."""
    checkpoint_step: int
    """The step of the last complete checkpoint before the fault."""
    seconds: float
    """The time from the fault until the next step had ended."""


class FaultyRun:
    """A run into which faults are injected. It is watched from outside, through its folder, log and processes."""

    def __init__(self, nodes, worker_nodes, alg, config_file, out):
        self.nodes = nodes
        self.worker_nodes = worker_nodes
        self.alg = alg
        self.config_file = config_file
        self.out = out
        self.log = out.with_suffix(".log")
        self.saved_step_tables = []  # for each fault, the rows of steps.parquet that a checkpoint covered
        self._last_steps = {}  # by table: the time of its last change, and its last step
        self.start_driver()

    def start_driver(self):
        with self.log.open("a") as log:
            self.driver = self.nodes.raypipe("train", self.config_file, f"out={self.out}", stdout=log, stderr=log)

    def last_checkpoint_step(self):
        manifests = self.out.glob("checkpoints/*/manifest.json")
        return max((_step_of(manifest.parent) for manifest in manifests), default=0)

    def event_files_with_losses(self):
        """Return the TensorBoard files that hold a step. Each start or restart has a file of its own."""
        return {file for file in self.out.glob("tensorboard/*") if b"train/loss" in file.read_bytes()}

    def current_phase(self):
        last_started_checkpoint = max(map(_step_of, self.out.glob("checkpoints/step-*")), default=0)
        if last_started_checkpoint > self.last_checkpoint_step():
            return "save"
        trained_step = self._last_step_in("steps")
        evaluated_step = self._last_step_in("evals")
        if trained_step % EVALUATE_EVERY == 0 and trained_step > evaluated_step:
            return "evaluation"
        return "step"

    def wait_for(self, condition):
        """Return True once `condition()` holds, or False if the run ends first."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.driver.poll() is None:
            with suppress(FileNotFoundError):  # a checkpoint may be removed while it is listed
                if condition():
                    return True
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.004)
        assert self.driver.returncode == 0, self.log.read_text()
        return False

    def inject(self, fault, phase, rng):
        """Inject a fault during a phase, and return its `Recovery`. Return None if the run ends first."""
        stages = []
        for node in self.worker_nodes:
            stages += [(node, stage) for stage in stage_processes(node.pid)]
        node, stage = rng.choice(stages)
        node_processes = [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]
        if not self._wait_for_random_moment_in(phase, rng):
            return None

        checkpoint_step = self.last_checkpoint_step()
        earlier_event_files = set(self.out.glob("tensorboard/*"))
        log_length = len(self.log.read_text())
        if checkpoint_step:
            self.saved_step_tables.append(pd.read_parquet(self.out / "steps.parquet")[:checkpoint_step])

        start = time.monotonic()
        if fault == "driver killed":
            self.driver.kill()
            self.driver.wait()
            self.start_driver()
        elif fault == "node removed":
            self._replace_node(node, node_processes)
        elif fault == "stage killed":
            stage.send_signal(signal.SIGKILL)
        else:
            stage.send_signal(signal.SIGSTOP)

        assert self.wait_for(lambda: self.event_files_with_losses() - earlier_event_files), self.log.read_text()
        resumed_steps = re.findall(r"Resuming after step (\d+)", self.log.read_text()[log_length:])
        assert min(map(int, resumed_steps), default=0) >= checkpoint_step, self.log.read_text()
        return Recovery(self.alg, fault, phase, checkpoint_step, seconds=time.monotonic() - start)

    def _wait_for_random_moment_in(self, phase, rng):
        """Return True at such a moment, or False if the run ends first."""
        time.sleep(rng.uniform(0, 0.5))
        while self.wait_for(lambda: self.current_phase() == phase):
            time.sleep(rng.uniform(0, 0.03 if phase == "save" else 0.2))
            if self.current_phase() == phase and self.driver.poll() is None and not self._is_nearly_done():
                return True
        return False

    def _replace_node(self, node, node_processes):
        for process in node_processes:
            with suppress(psutil.Error):
                process.kill()
        kill_tree(node.pid)
        self.worker_nodes[self.worker_nodes.index(node)] = self.nodes.start_worker(1, wait=False)

    def _is_nearly_done(self):
        total_steps = json.loads((self.out / "run.json").read_text())["steps"]
        return self._last_step_in("steps") > total_steps - 2 * EVALUATE_EVERY

    def _last_step_in(self, table):
        """Return the last step in a table, which is read again only if it has changed."""
        path = self.out / f"{table}.parquet"
        if not path.exists():
            return 0
        changed_at = path.stat().st_mtime_ns
        read_at, last_step = self._last_steps.get(table, (None, 0))
        if changed_at != read_at:
            last_step = max(pd.read_parquet(path, columns=["step"])["step"], default=0)
            self._last_steps[table] = (changed_at, last_step)
        return last_step


def _step_of(checkpoint_folder):
    return int(checkpoint_folder.name.removeprefix("step-"))


def write_model_and_data(folder, steps):
    """Return the settings of a run that is large enough for a fault to hit a save or an evaluation."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=4, n_embd=256, n_head=4, vocab_size=zoo.VOCABULARY, n_positions=32, bos_token_id=1, eos_token_id=2
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "model")
    return {
        "model": str(folder / "model"),
        "task": "causal_lm",
        "data": {
            "train": zoo.write_rows(folder / "train.jsonl", zoo.ragged_rows(90, seed=90)),
            "eval": zoo.write_rows(folder / "eval.jsonl", zoo.ragged_rows(100, seed=100)),
        },
        "optimizer": {"lr": 1e-3},
        "batch": 8,
        "agg": 2,
        "steps": steps,
        "eval_every": EVALUATE_EVERY,
        "checkpoint": {"every": SAVE_EVERY},
        "stages": 2,
        "cpus_per_stage": 1,
        "retries": 1000,
        "freeze_timeout": 4,
    }


def run_with_faults(folder, faults, rng, algs=ALGS, max_faults_per_run=13):
    """Inject each (fault, phase) in `faults`, in as many runs as that takes, and yield each `Recovery`."""
    remaining = list(faults)
    faults_per_run = min(max_faults_per_run, len(remaining))
    settings = write_model_and_data(folder, steps=_STEPS_PER_FAULT * (faults_per_run + 1))
    with Nodes("127.0.0.2", RAYPIPE_CACHE=str(folder / "cache")) as nodes:  # on 127.0.0.1 Ray allows one node
        nodes.start_head(0)
        worker_nodes = [nodes.start_worker(1), nodes.start_worker(1)]
        for number, alg in enumerate(cycle(algs)):
            config_file = write_config(folder / f"{alg}.yaml", settings | {"alg": alg})
            faulty_run = FaultyRun(nodes, worker_nodes, alg, config_file, folder / f"{alg}-{number}")
            faulty_run.wait_for(faulty_run.event_files_with_losses)
            for fault, phase in remaining[:max_faults_per_run]:
                recovery = faulty_run.inject(fault, phase, rng)
                if recovery is None:
                    break
                remaining.pop(0)
                yield recovery
            faulty_run.wait_for(lambda: False)  # until it ends
            assert_as_if_undisturbed(faulty_run.out, faulty_run.saved_step_tables)
            if not remaining:
                return


def assert_as_if_undisturbed(out, saved_step_tables):
    """Assert that a run has the weights and tables of one without faults, and that it repeated no saved step."""
    settings = yaml.safe_load((out / "config.yaml").read_text())
    undisturbed = run(settings | {"out": f"{out}-undisturbed"}).path
    assert_same_weights(out / "model", weights(undisturbed / "model"), tolerance=0)
    for table, time_column in (("steps", "seconds"), ("evals", "total_time")):
        actual = pd.read_parquet(out / f"{table}.parquet").drop(columns=time_column)
        expected = pd.read_parquet(undisturbed / f"{table}.parquet").drop(columns=time_column)
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)

    final_steps = pd.read_parquet(out / "steps.parquet")
    for saved_steps in saved_step_tables:  # a step that was done again would have another time
        pd.testing.assert_frame_equal(final_steps[: len(saved_steps)], saved_steps, check_exact=True)


def draw_faults(count, rng):
    """Return (fault, phase) pairs in random order. No pair comes again until all have come."""
    all_pairs = list(product(FAULTS, PHASES))
    faults = []
    while len(faults) < count:
        faults += rng.sample(all_pairs, len(all_pairs))
    return faults[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # as in a stage

    rng = random.Random(arguments.seed)
    recoveries = []
    with tempfile.TemporaryDirectory() as folder:
        for recovery in run_with_faults(Path(folder), draw_faults(arguments.faults, rng), rng):
            recoveries.append(recovery)
            print(
                f"{len(recoveries):>3} {recovery.alg}: {recovery.fault} ({recovery.phase}), "
                f"trains again in {recovery.seconds:.1f} s",
                flush=True,
            )
    print(pd.DataFrame(recoveries).groupby("fault")["seconds"].agg(["count", "median", "max"]).round(1))
    faults_by_alg = Counter(recovery.alg for recovery in recoveries)
    print(f"Every run ended as an undisturbed one did. Faults by alg: {dict(faults_by_alg)}")


if __name__ == "__main__":
    main()
