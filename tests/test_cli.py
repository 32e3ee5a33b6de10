"""The `raypipe` command, in processes of its own."""

import glob
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import yaml
from typer.testing import CliRunner

from raypipe.cli import app
from tests import reference
from tests.commands import start
from tests.harness import assert_same_weights, run, snapshot, stage_processes, wait_until


@pytest.fixture
def config_file(settings_for, rows, tmp_path):
    def write(model="gpt2", **changes):
        settings = settings_for(model, rows, rows, device="cpu", **changes)
        path = tmp_path / f"{os.path.basename(settings['out'])}.yaml"
        path.write_text(yaml.safe_dump(settings))
        return path, settings

    return write


def test_importing_raypipe_imports_neither_ray_nor_torch():
    code = (
        "import sys, raypipe, raypipe.cli; print(sorted({'ray', 'torch'} & set(sys.modules)), callable(raypipe.train))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] True\n"


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("--steps", "Write settings as key=value"),
        ("stagse=2", "Did you mean stages?"),
        ("data.train=absent.txt", "Name a file, a glob or a folder"),
        ("data.train=empty.txt", "Name a file that holds text or rows"),
        ("model=nobody/no-such-model", "Check the spelling"),
        ("model=./absent", "there is no such folder"),
        ("agg=11", "Set agg to 10 or less"),
        ("stages=50", "Set stages to 8 or less"),
        ("alg=gpip", "Did you mean gpipe?"),
        ("task=causal", "Did you mean causal_lm?"),
        ("data.max_length=999", "Set data.max_length to 320 or less"),
        ("out=other", "Set that back to resume it, or choose another out"),
        ("out=.", "Name a new or empty folder"),
        ("out=empty.txt/run", "Choose another out"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(config_file, tmp_path, monkeypatch, override, fix):
    path, settings = config_file()
    run(settings | {"out": str(tmp_path / "other"), "seed": 1, "steps": 1})
    (tmp_path / "empty.txt").touch()
    monkeypatch.chdir(tmp_path)
    before = snapshot(tmp_path)
    result = CliRunner().invoke(app, ["train", str(path), override])
    assert result.exit_code == 2
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    assert fix in message
    assert result.stderr.endswith(f"{message}\n")
    assert snapshot(tmp_path) == before
    assert not os.path.exists(settings["out"])


@pytest.mark.slow
def test_two_runs_on_one_machine_do_not_clash_and_each_prints_only_its_own_lines(config_file, rows):
    runs = [config_file("gpt2"), config_file("llama")]
    for process, (_, settings) in zip([start("train", path) for path, _ in runs], runs, strict=True):
        summary, progress = process.communicate()
        assert process.returncode == 0, progress
        assert_same_weights(f"{settings['out']}/model", reference.train(settings, rows).model.state_dict())
        assert f"Model:   {settings['out']}/model" in summary
        assert re.search(r"^Training 5/5  recent loss [\d.]+  [\d,]+ tokens/s  0:00:00 left$", progress, re.MULTILINE)
        ours = (
            "Loading",
            "Checking",
            "Reading",
            "Preparing",
            "data.",
            "Starting",
            "Plan",
            "Training",
            "Evaluat",
            "Saving",
            "Writing",
        )
        first, *learnt = rows[0]["input_ids"]
        example = f"  {first}⟦ {' '.join(map(str, learnt))}⟧"
        assert [line for line in progress.splitlines() if not line.startswith(ours)] == [example]


@pytest.mark.extended
@pytest.mark.parametrize(("moment", "number"), [("Training", signal.SIGTERM), ("Starting Ray", signal.SIGINT)])
def test_a_signal_to_the_group_saves_and_leaves_no_process_behind(config_file, moment, number):
    path, settings = config_file(steps=100_000, eval_every=100_000, checkpoint={"every": 100_000})
    process = start("train", path)
    assert any(line.startswith(moment) for line in process.stderr)
    parent = psutil.Process(process.pid)
    wait_until(lambda: len(stage_processes(process.pid)) == 2 if moment == "Training" else len(parent.children()) > 2)
    family = parent.children(recursive=True)
    os.killpg(process.pid, number)  # as a terminal does, and `timeout`
    _, rest = process.communicate()
    assert process.returncode == 128 + number
    assert len(glob.glob(f"{settings['out']}/checkpoints/*/manifest.json")) == (moment == "Training")
    assert "Traceback" not in rest
    assert ("with out=" in rest) == (moment == "Training")
    wait_until(
        lambda: not [process for process in family if process.is_running() and process.status() != "zombie"], seconds=10
    )


@pytest.mark.slow
def test_plan_shows_each_stage_and_writes_nothing(config_file):
    path, settings = config_file(cuts=["transformer.h.2"])
    process = start("plan", path)
    table, errors = process.communicate()
    assert process.returncode == 0, errors
    assert re.search(r"^ +0 +16,480 +[\d.]+ .iB +\d+% +transformer.wte to transformer.h.1$", table, re.MULTILINE)
    assert "each hold a copy of transformer.wte.weight" in table
    assert not os.path.exists(settings["out"])
