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
from itertools import count, cycle, product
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

KINDS = ("stage killed", "stage frozen", "node removed", "driver killed")
MOMENTS = ("step", "evaluation", "save")
ALGS = ("sync", "stale", "gpipe", "aggmsnag_ws_ga")
SAVE_EVERY, EVALUATE_EVERY = 4, 6
_PATIENCE = 200


class Fault(NamedTuple):
    alg: str
    kind: str
    moment: str
    checkpoint: int
    seconds: float
    """Until the next step had ended."""


class Victim:
    """One run under attack, seen from outside: through its folder, its log and its processes."""

    def __init__(self, nodes, workers, config, out):
        self.nodes, self.workers, self.config, self.out = nodes, workers, config, out
        self.log, self.seen = out.with_suffix(".log"), {}
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.driver = self.nodes.raypipe("train", self.config, f"out={self.out}", stdout=log, stderr=log)

    def committed(self):
        return max((int(each.parent.name[5:]) for each in self.out.glob("checkpoints/*/manifest.json")), default=0)

    def boards(self):
        """Each start or restart has its own file of scalars."""
        return {each for each in self.out.glob("tensorboard/*") if b"train/loss" in each.read_bytes()}

    def moment(self):
        begun = max((int(each.name[5:]) for each in self.out.glob("checkpoints/step-*")), default=0)
        if begun > self.committed():
            return "save"
        steps, evals = (self._last_step(each) for each in ("steps", "evals"))
        return "evaluation" if steps % EVALUATE_EVERY == 0 and steps > evals else "step"

    def wait_for(self, condition):
        """False if the run ends first."""
        deadline = time.monotonic() + _PATIENCE
        while self.driver.poll() is None:
            with suppress(FileNotFoundError):  # a checkpoint may go while it is listed
                if condition():
                    return True
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.004)
        assert self.driver.returncode == 0, self.log.read_text()
        return False

    def strike(self, kind, moment, draw):
        """Returns the checkpoint that it had, the steps up to there, and the seconds until it trained again."""
        stages = [(node, stage) for node in self.workers for stage in stage_processes(node.pid)]
        node, stage = draw.choice(stages)
        family = [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]
        time.sleep(draw.uniform(0, 0.5))
        while self.wait_for(lambda: self.moment() == moment):
            time.sleep(draw.uniform(0, 0.03 if moment == "save" else 0.2))
            if self.moment() == moment and self.driver.poll() is None and not self.is_nearly_done():
                break
        else:
            return None
        checkpoint, boards, said = self.committed(), set(self.out.glob("tensorboard/*")), len(self.log.read_text())
        done, began = pd.read_parquet(self.out / "steps.parquet")[:checkpoint] if checkpoint else None, time.monotonic()
        if kind == "driver killed":
            self.driver.kill()
            self.driver.wait()
            self.start()
        elif kind == "node removed":
            for each in family:
                with suppress(psutil.Error):
                    each.kill()
            kill_tree(node.pid)
            self.workers[self.workers.index(node)] = self.nodes.worker(1, wait=False)
        else:
            stage.send_signal(signal.SIGKILL if kind == "stage killed" else signal.SIGSTOP)
        assert self.wait_for(lambda: self.boards() - boards), self.log.read_text()
        resumed = re.findall(r"Resuming after step (\d+)", self.log.read_text()[said:])
        assert min(map(int, resumed), default=0) >= checkpoint, self.log.read_text()
        return checkpoint, done, time.monotonic() - began

    def is_nearly_done(self):
        return self._last_step("steps") > json.loads((self.out / "run.json").read_text())["steps"] - 2 * EVALUATE_EVERY

    def _last_step(self, table):
        path, seen = self.out / f"{table}.parquet", self.seen
        stamp = path.stat().st_mtime_ns if path.exists() else None
        if stamp is not None and seen.get(table, (None,))[0] != stamp:
            seen[table] = stamp, max(pd.read_parquet(path, columns=["step"])["step"], default=0)
        return seen[table][1] if stamp else 0


def settings_in(folder, steps):
    """Large enough for a save and an evaluation to be hit."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=4, n_embd=256, n_head=4, vocab_size=zoo.VOCABULARY, n_positions=32, bos_token_id=1, eos_token_id=2
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "model")
    data = {
        name: zoo.write_rows(folder / f"{name}.jsonl", zoo.ragged_rows(size, size))
        for name, size in (("train", 90), ("eval", 100))
    }
    length = {"batch": 8, "agg": 2, "steps": steps, "eval_every": EVALUATE_EVERY, "checkpoint": {"every": SAVE_EVERY}}
    devices = {"stages": 2, "cpus_per_stage": 1, "retries": 1000, "freeze_timeout": 4}
    return (
        {"model": str(folder / "model"), "task": "causal_lm", "data": data, "optimizer": {"lr": 1e-3}}
        | length
        | devices
    )


def chaos(folder, faults, draw, algs=ALGS, per_run=13):
    """`faults` has a kind and a moment for each. Yields each one once its run has trained on."""
    faults, settings = list(faults), settings_in(folder, 12 * min(per_run, len(faults)) + 12)
    with Nodes("127.0.0.2", RAYPIPE_CACHE=str(folder / "cache")) as nodes:  # on 127.0.0.1 Ray allows one node
        nodes.head(0)
        workers = [nodes.worker(1), nodes.worker(1)]
        for number, alg in zip(count(), cycle(algs)):
            config = write_config(folder / f"{alg}.yaml", settings | {"alg": alg})
            victim, kept = Victim(nodes, workers, config, folder / f"{alg}-{number}"), []
            victim.wait_for(victim.boards)
            while faults and len(kept) < per_run and (outcome := victim.strike(*faults[0], draw)):
                kept.append(outcome[1])
                yield Fault(alg, *faults.pop(0), outcome[0], outcome[2])
            victim.wait_for(lambda: False)
            assert_undisturbed(victim.out, kept)
            if not faults:
                return


def assert_undisturbed(out, kept):
    calm = run(yaml.safe_load((out / "config.yaml").read_text()) | {"out": f"{out}-calm"}).path
    assert_same_weights(out / "model", weights(calm / "model"), tolerance=0)
    for name, times in (("steps", "seconds"), ("evals", "total_time")):
        ours, theirs = (pd.read_parquet(each / f"{name}.parquet").drop(columns=times) for each in (out, calm))
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)
    for done in (each for each in kept if each is not None):  # a step that was done again would have another time
        pd.testing.assert_frame_equal(pd.read_parquet(out / "steps.parquet")[: len(done)], done, check_exact=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # as in a stage
    draw, kinds = random.Random(arguments.seed), list(product(KINDS, MOMENTS))
    faults = [each for _ in range(0, arguments.faults, len(kinds)) for each in draw.sample(kinds, len(kinds))]
    with tempfile.TemporaryDirectory() as folder:
        done = []
        for each in chaos(Path(folder), faults[: arguments.faults], draw):
            done.append(each)
            print(
                f"{len(done):>3} {each.alg}: {each.kind} ({each.moment}), trains again in {each.seconds:.1f} s",
                flush=True,
            )
    print(pd.DataFrame(done).groupby("kind")["seconds"].agg(["count", "median", "max"]).round(1))
    print(f"Every run ended as an undisturbed one did. Faults by alg: {dict(Counter(each.alg for each in done))}")


if __name__ == "__main__":
    main()
