"""Faults at random moments of real runs on three Ray nodes. Each run must end as an undisturbed one does.

python -m tests.chaos --faults 100 --seed 0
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
from safetensors.torch import load_file

from raypipe.results.tables import SPEED_COLUMNS, read_table
from tests import zoo
from tests.cluster.nodes import Nodes
from tests.commands import kill_tree, write_config
from tests.harness import assert_same_weights, run, stage_processes, weights

FAULTS = ("stage killed", "stage frozen", "node removed", "driver killed")
EARLY_PHASES = ("start-up", "planning", "loading")
PHASES = (*EARLY_PHASES, "step", "evaluation", "save", "export")
VARIANTS = {
    "sync": {"alg": "sync"},
    "sync with LoRA": {"alg": "sync", "lora": {"r": 64, "dropout": 0.1}},
    "stale": {"alg": "stale"},
    "gpipe": {"alg": "gpipe"},
    "pipedream with LoRA": {"alg": "pipedream", "lora": {"r": 64}},
    "aggmsnag_ws_ga": {"alg": "aggmsnag_ws_ga"},
}
SAVE_EVERY = 4
EVALUATE_EVERY = 6
_STEPS_PER_FAULT = 12
_TIMEOUT_SECONDS = 200
# The line of the log with which each phase begins. Steps, evaluations and saves are told apart by the run's folder.
_PHASE_BY_LINE = {
    "Starting 2 stages": "start-up",
    "Planning": "planning",
    "Loading the weights": "loading",
    "Writing to out": "training",
    "Writing the model": "export",
}
_PHASE_LINE = re.compile(f"^({'|'.join(_PHASE_BY_LINE)})", re.MULTILINE)
# A fault comes up to this long after its phase is first seen.
_MAX_DELAY_SECONDS = {"start-up": 3.0, "planning": 0.8, "loading": 0.2, "save": 0.03, "export": 0.03}


class Recovery(NamedTuple):
    """One fault, from which a run has recovered."""

    variant: str
    fault: str
    phase: str
    """What the run was doing at the time."""
    checkpoint_step: int
    """The step of the last complete checkpoint before the fault."""
    seconds: float | None
    """The time from the fault until a step, or the run, had ended. None if the next fault came sooner."""


class FaultyRun:
    """A run into which faults are injected. It is watched from outside, through its folder, log and processes."""

    def __init__(self, nodes, worker_nodes, variant, config_file, out):
        self.nodes = nodes
        self.worker_nodes = worker_nodes
        self.variant = variant
        self.config_file = config_file
        self.out = out
        self.log = out.with_suffix(".log")
        self.log.touch()
        self.saved_step_tables = []  # for each fault, the rows of steps.parquet that a checkpoint covered
        self._last_steps = {}  # by table: the time of its last change, and its last step
        self._begin_attempt()
        self.start_driver()

    def start_driver(self):
        with self.log.open("a") as log:
            self.driver = self.nodes.raypipe("train", self.config_file, f"out={self.out}", stdout=log, stderr=log)

    def last_checkpoint_step(self):
        manifests = self.out.glob("checkpoints/*/manifest.json")
        return max((_step_of(manifest.parent) for manifest in manifests), default=0)

    def current_phase(self):
        """Return the phase of the attempt that follows the last fault, or None until that attempt begins."""
        phases = [_PHASE_BY_LINE[line] for line in _PHASE_LINE.findall(self._read_new_log())]
        if "start-up" not in phases:
            return None
        if phases[-1] != "training":
            return phases[-1]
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

    def inject(self, fault, phase, next_phase, rng):
        """Inject a fault during a phase, and return its `Recovery`. Return None if the run ends first.

        If the next fault is to come before training does again, this returns at once.
        """
        target = self._wait_for_random_moment_in(phase, rng)
        if target is None:
            return None
        node, node_processes, stage = target
        checkpoint_step = self.last_checkpoint_step()
        start = time.monotonic()
        self._begin_attempt()
        if fault == "driver killed":
            self.driver.kill()
            self.driver.wait()
        elif fault == "node removed":
            self._replace_node(node, node_processes)
        else:
            with suppress(psutil.NoSuchProcess):  # at the very end of an export
                stage.send_signal(signal.SIGKILL if fault == "stage killed" else signal.SIGSTOP)
        came_too_late = self._is_finished()
        if checkpoint_step:
            self.saved_step_tables.append(read_table(self.out / "steps.parquet").to_pandas()[:checkpoint_step])
        if fault == "driver killed":
            self.start_driver()
        if came_too_late:
            return None

        seconds = None
        if next_phase not in EARLY_PHASES and (phase, next_phase) != ("export", "export"):
            self._wait_for_recovery(checkpoint_step)
            seconds = time.monotonic() - start
        return Recovery(self.variant, fault, phase, checkpoint_step, seconds)

    def _begin_attempt(self):
        """Take whatever the run has shown so far for that of earlier attempts."""
        self._attempt_start = time.clock_gettime(time.CLOCK_BOOTTIME)  # the clock by which processes are dated
        self._old_log_bytes = self.log.stat().st_size
        self._old_event_files = set(self.out.glob("tensorboard/*"))

    def _read_new_log(self):
        with self.log.open("rb") as log:
            log.seek(self._old_log_bytes)
            return log.read().decode(errors="replace")

    def _has_trained(self):
        """Return whether this attempt has ended a step. Each has a TensorBoard file of its own."""
        if self.current_phase() in (None, *EARLY_PHASES):
            return False
        new_files = set(self.out.glob("tensorboard/*")) - self._old_event_files
        return any(b"train/loss" in file.read_bytes() for file in new_files)

    def _wait_for_recovery(self, checkpoint_step):
        """Wait until a step or the run has ended, and assert that the run went back no further than its checkpoint."""
        self.wait_for(self._has_trained)
        if self.current_phase() is not None:  # a stage that is lost once it has written its part is not missed
            resumed_steps = re.findall(r"Resuming after step (\d+)", self._read_new_log())
            assert min(map(int, resumed_steps), default=0) >= checkpoint_step, self.log.read_text()

    def _wait_for_random_moment_in(self, phase, rng):
        """Return a node, its processes and its stage at such a moment, or None if the run ends first."""
        if phase == "planning":
            self._forget_measurements()
        if phase not in (*EARLY_PHASES, "export"):
            self.wait_for(self._has_trained)
            time.sleep(rng.uniform(0, 0.5))
        while self.wait_for(lambda: self.current_phase() and self._find_stages()):
            node, stage = rng.choice(self._find_stages())
            target = (node, [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)], stage)
            if phase in EARLY_PHASES:
                sooner_phases = EARLY_PHASES[: EARLY_PHASES.index(phase)]
                self.wait_for(lambda: self.current_phase() not in sooner_phases)  # noqa: B023
            elif not self.wait_for(lambda: self.current_phase() == phase):
                return None
            time.sleep(rng.uniform(0, _MAX_DELAY_SECONDS.get(phase, 0.2)))
            if self.current_phase() == phase and (phase in (*EARLY_PHASES, "export") or not self._is_nearly_done()):
                return target
            if phase in EARLY_PHASES:  # it is over, and comes again only with another attempt
                self._begin_attempt()
                self._forget_measurements()
                stage.kill()
        return None

    def _find_stages(self):
        """Return this attempt's stages, each with its node."""
        stages = []
        for node in self.worker_nodes:
            for stage in stage_processes(node.pid):
                with suppress(psutil.Error):
                    if stage.create_time() - psutil.boot_time() > self._attempt_start:
                        stages.append((node, stage))
        return stages

    def _forget_measurements(self):
        """Have the next attempt measure the devices again. From the cache, planning takes no time."""
        for file in Path(self.nodes.environment["RAYPIPE_CACHE"]).glob("costs/*.json"):
            file.unlink()

    def _replace_node(self, node, node_processes):
        for process in node_processes:
            with suppress(psutil.Error):
                process.kill()
        kill_tree(node.pid)
        self.worker_nodes[self.worker_nodes.index(node)] = self.nodes.start_worker(1, wait=False)

    def _read_record(self):
        record = self.out / "run.json"
        return json.loads(record.read_text()) if record.exists() else {}

    def _is_finished(self):
        return self._read_record().get("finished") is not None

    def _is_nearly_done(self):
        return self._last_step_in("steps") > self._read_record()["steps"] - 2 * EVALUATE_EVERY

    def _last_step_in(self, table):
        """Return the last step in a table, which is read again only if it has changed."""
        path = self.out / f"{table}.parquet"
        if not path.exists():
            return 0
        changed_at = path.stat().st_mtime_ns
        read_at, last_step = self._last_steps.get(table, (None, 0))
        if changed_at != read_at:
            last_step = max(read_table(path)["step"].to_pylist(), default=0)
            self._last_steps[table] = (changed_at, last_step)
        return last_step


def _step_of(checkpoint_folder):
    return int(checkpoint_folder.name.removeprefix("step-"))


def write_model_and_data(folder):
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
        "eval_every": EVALUATE_EVERY,
        "checkpoint": {"every": SAVE_EVERY},
        "stages": 2,
        "cpus_per_stage": 1,
        "retries": 1000,
        "freeze_timeout": 4,
    }


def run_with_faults(folder, faults, rng, variants=tuple(VARIANTS), max_faults_per_run=13):
    """Inject each (fault, phase) in `faults`, in as many runs as that takes, and yield each `Recovery`."""
    remaining = list(faults)
    settings = write_model_and_data(folder)
    with Nodes("127.0.0.2", RAYPIPE_CACHE=str(folder / "cache")) as nodes:  # on 127.0.0.1 Ray allows one node
        nodes.start_head(0)
        worker_nodes = [nodes.start_worker(1), nodes.start_worker(1)]
        for number, variant in enumerate(cycle(variants)):
            planned = sorted(remaining[:max_faults_per_run], key=lambda pair: pair[1] == "export")
            faults_in_training = sum(phase not in (*EARLY_PHASES, "export") for _, phase in planned)
            changes = VARIANTS[variant] | {"steps": _STEPS_PER_FAULT * (faults_in_training + 1)}
            config_file = write_config(folder / f"run-{number}.yaml", settings | changes)
            faulty_run = FaultyRun(nodes, worker_nodes, variant, config_file, folder / f"run-{number}")
            for (fault, phase), (_, next_phase) in zip(planned, [*planned[1:], (None, None)], strict=True):
                recovery = faulty_run.inject(fault, phase, next_phase, rng)
                if recovery is None:
                    break
                remaining.remove((fault, phase))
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
    if settings["lora"]:
        adapters = [load_file(folder / "adapter/adapter_model.safetensors") for folder in (out, undisturbed)]
        torch.testing.assert_close(*adapters, rtol=0, atol=0)
    for table, time_columns in (("steps", ["seconds", *SPEED_COLUMNS]), ("evals", ["total_time"])):
        actual = pd.read_parquet(out / f"{table}.parquet").drop(columns=time_columns)
        expected = pd.read_parquet(undisturbed / f"{table}.parquet").drop(columns=time_columns)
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
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # as in a stage

    rng = random.Random(arguments.seed)
    recoveries = []
    with tempfile.TemporaryDirectory() as folder:
        for recovery in run_with_faults(Path(folder), draw_faults(arguments.faults, rng), rng):
            recoveries.append(recovery)
            outcome = "" if recovery.seconds is None else f", recovered in {recovery.seconds:.1f} s"
            print(f"{len(recoveries):>3} {recovery.variant}: {recovery.fault} ({recovery.phase}){outcome}", flush=True)
    table = pd.DataFrame(recoveries)
    print(pd.crosstab(table["fault"], table["phase"]))
    print(table.groupby("fault")["seconds"].agg(["count", "median", "max"]).round(1))
    faults_by_variant = Counter(table["variant"])
    print(f"Every run ended as an undisturbed one did. Faults by kind of run: {dict(faults_by_variant)}")


if __name__ == "__main__":
    main()
