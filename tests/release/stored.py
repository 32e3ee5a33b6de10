"""The run folders and sweeps that releases wrote, and what an undisturbed run of their settings should give.

`write_fixtures.py` describes the folders. They may come from another processor, so they are compared with an
independent reference within a tolerance, and not bit for bit with a new run.
"""

import csv
import functools
import json
import shutil
from pathlib import Path

import pandas as pd
import peft
import pytest
import transformers
import yaml

from tests import reference
from tests.harness import TOLERANCE, assert_same_weights
from tests.release.write_fixtures import ALGS, JOB_FOLDER, WRITTEN_IN
from tests.replay import Replay

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = sorted(path.name for path in FIXTURES.glob("release-*"))


def restore(release, name, root):
    """Copy a run or a sweep, such as "runs/finished-sync", under `root`. Return its folder and its settings."""
    source = FIXTURES / release
    shutil.copytree(source / "inputs", root / JOB_FOLDER, dirs_exist_ok=True)
    folder = shutil.copytree(source / name, root / name)
    settings_file = Path(shutil.copy(source / f"{name}.yaml", folder.parent))
    for path in [settings_file, *folder.rglob("*.json"), *folder.rglob("*.yaml")]:
        path.write_text(path.read_text().replace(str(WRITTEN_IN), str(root)))
    return folder, yaml.safe_load(settings_file.read_text())


def record_of(run):
    return json.loads((run / "run.json").read_text())


def saved_step(run):
    """The step of the run's latest checkpoint."""
    return max(json.loads(path.read_text())["step"] for path in run.glob("checkpoints/*/manifest.json"))


def step_times(run, steps):
    """How long each of the first steps took. A step that is trained again gets another time."""
    return list(pd.read_parquet(run / "steps.parquet")["seconds"][:steps])


def token_rows(release, split):
    inputs = FIXTURES / release / "inputs"
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs / "model")
    rows = []
    with (inputs / f"{split}.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            prompt = tokenizer(row["prompt"]).input_ids
            answer = [*tokenizer(row["completion"]).input_ids, tokenizer.eos_token_id]
            rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def undisturbed(release, run, steps):
    """The reference after `steps` steps of the algorithm of this run, with any adapter merged into its model."""
    config = record_of(run)["config"]
    return _train_reference(release, config["alg"] == ALGS["async"], config["lora"] is not None, steps)


@functools.cache
def _train_reference(release, is_asynchronous, has_lora, steps):
    source = FIXTURES / release
    settings = yaml.safe_load((source / "runs/finished-sync.yaml").read_text())
    settings |= {"model": source / "inputs/model", "steps": steps}

    def add_adapter(model):
        return peft.PeftModel.from_pretrained(model, source / "first-adapter", is_trainable=True).train()

    rows, prepare = token_rows(release, "train"), add_adapter if has_lora else None
    if is_asynchronous:
        trained = Replay(settings, rows, stash=True, predict="momentum", penalty=True, prepare=prepare)
    else:
        trained = reference.train(settings, rows, prepare=prepare)
    if has_lora:
        trained.model = trained.model.merge_and_unload()
    return trained


def eval_loss_of(release, trained):
    return reference.evaluation_loss(trained.model, token_rows(release, "dev"))


def assert_ended_as_if_undisturbed(release, run, steps):
    expected = undisturbed(release, run, steps)
    table, evals = pd.read_parquet(run / "steps.parquet"), pd.read_parquet(run / "evals.parquet")
    assert record_of(run)["finished"] == steps
    assert list(table["step"]) == list(range(1, steps + 1))
    assert list(table["loss"]) == pytest.approx(expected.losses, rel=TOLERANCE)
    assert list(table["grad_norm"]) == pytest.approx(expected.norms, rel=1e-4)
    assert list(table["lr"]) == pytest.approx(expected.lrs)
    assert list(evals["step"]) == list(range(4, steps + 1, 4))
    assert evals["eval_loss"].iloc[-1] == pytest.approx(eval_loss_of(release, expected), rel=TOLERANCE)
    assert_same_weights(run / "model", expected.model.state_dict())
