"""Damage to the cache or to a run's files, and a full disk, lose as little as can be, and are named."""

import json
import shutil
import sys

import pandas as pd
import pytest

import raypipe
from raypipe import ConfigError
from raypipe.config.loading import read_settings
from tests import reference, samples
from tests.commands import finish, start
from tests.harness import assert_matches, assert_same_weights, evaluate_run, job_of, run, weights


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(min(4096, path.stat().st_size // 4)))


def drop_the_config(path):
    record = json.loads(path.read_text())
    del record["config"]
    path.write_text(json.dumps(record))


@pytest.mark.parametrize("damage", [truncate, zero_the_middle])
@pytest.mark.parametrize("pattern", ["rows/*.arrow", "rows/*.json", "rows/*.checksum", "labels/*.json"])
def test_damaged_rows_in_the_cache_are_prepared_again(tiny, tmp_path, monkeypatch, pattern, damage):
    monkeypatch.setenv("RAYPIPE_CACHE", str(tmp_path / "cache"))
    data = samples.write_split(tmp_path, "classification", "rows", 200)
    settings = {"model": tiny("classification"), "task": "classification", "data.train": data}
    examples = job_of(settings).train
    expected, inode = examples.table.to_pylist(), examples.path.stat().st_ino
    assert job_of(settings).train.path.stat().st_ino == inode, "sound rows were prepared again"
    (path,) = (tmp_path / "cache").glob(pattern)
    sound = path.read_bytes()
    damage(path)
    assert path.read_bytes() != sound
    assert job_of(settings).train.table.to_pylist() == expected
    assert path.read_bytes() == sound


@pytest.mark.sampled(3)
@pytest.mark.parametrize("lost", [["steps"], ["steps", "stages"], ["steps", "evals"]], ids=" and ".join)
def test_total_time_goes_on_after_a_table_is_lost_and_the_gap_is_reported(settings_for, rows, capsys, lost):
    settings = settings_for("gpt2", rows, rows[:2], steps=7, eval_every=2)
    first = run(settings | {"steps": 5})
    truncate(first.path / "steps.parquet")
    with pytest.raises(ConfigError, match=r"steps\.parquet is damaged.*move it away"):
        run(settings)
    for name in lost:
        (first.path / f"{name}.parquet").unlink()

    resumed = run(settings)
    assert "steps.parquet has lost 5 rows, from step 1 to step 5" in capsys.readouterr().err
    assert list(resumed.steps["step"]) == [6, 7]
    expected = first.steps["seconds"].sum() + resumed.steps["seconds"].cumsum()
    assert list(resumed.evals["total_time"][-2:]) == pytest.approx(list(expected))
    assert resumed.evals["total_time"].is_monotonic_increasing
    (row,) = raypipe.load_results(first.path).to_dict("records")
    assert (row["steps_done"], row["total_time"]) == (7, pytest.approx(expected[1]))

    evaluate_run(first.path, every=True)
    again = pd.read_parquet(first.path / "evals.parquet")
    assert again["total_time"].is_monotonic_increasing and again["total_time"].iloc[-1] == pytest.approx(expected[1])
    raypipe.train(settings)
    output = capsys.readouterr()
    assert "has lost 5 rows" in output.err and "Trained 7 steps" in output.out


def test_steps_that_no_table_has_timed_are_said_to_be_left_out(settings_for, rows, capsys):
    settings = settings_for("gpt2", rows, steps=3)
    folder = run(settings | {"steps": 2}).path
    for name in ("steps", "stages"):
        (folder / f"{name}.parquet").unlink()
    run(settings)
    assert "total_time leaves out those after step 0" in capsys.readouterr().err


@pytest.mark.sampled(3)
@pytest.mark.parametrize("damage", [truncate, drop_the_config, lambda path: path.unlink()], ids=["cut", "key", "gone"])
def test_a_damaged_record_is_named_and_the_checkpoints_stay_usable(settings_for, rows, tmp_path, capsys, damage):
    settings = settings_for("gpt2", rows, rows[:2])
    first = run(settings | {"steps": 2})
    record = first.path / "run.json"
    sound = record.read_bytes()
    damage(record)

    def assert_named():
        assert f"Warning: {record} is " in capsys.readouterr().err

    exported = raypipe.export(first.path, tmp_path / "exported", quiet=True)
    assert_same_weights(exported, weights(first.path / "model"), tolerance=0)
    assert_named()
    assert evaluate_run(first.path).metrics["eval_loss"] == pytest.approx(first.metrics["eval_loss"], rel=1e-5)
    assert_named()
    with pytest.raises(ConfigError, match="its seed is 0, not 1"):
        run(settings | {"seed": 1})
    run(settings | {"steps": 2})
    assert_named()
    assert record.read_bytes() == sound

    damage(record)
    resumed = run(settings)
    assert_named()
    assert list(resumed.steps["seconds"][:2]) == list(first.steps["seconds"])
    assert_matches(resumed, reference.train(settings, rows))
    assert json.loads(record.read_text())["finished"] == 5


def test_a_classifier_that_has_lost_both_records_is_repaired_by_its_config(tiny, tmp_path):
    first = run(samples.settings(tmp_path, tiny("masked_lm"), "classification", steps=2))
    expected = weights(first.path / "model")
    for name in ("run.json", "run.backup.json"):
        truncate(first.path / name)
    with pytest.raises(ConfigError, match=r"classes were lost.*raypipe train .*config\.yaml"):
        raypipe.export(first.path, tmp_path / "exported")

    hopeless = shutil.copytree(first.path, tmp_path / "hopeless")
    truncate(hopeless / "config.yaml")
    with pytest.raises(ConfigError, match=r"run\.json is damaged .* and config\.yaml beside it"):
        raypipe.export(hopeless, tmp_path / "exported")

    run(read_settings(first.path / "config.yaml"))
    assert_same_weights(raypipe.export(first.path, tmp_path / "exported", quiet=True), expected, tolerance=0)


def test_a_log_on_a_full_disk_prints_nothing_and_hides_no_error():
    code = """
import logging, pathlib
from raypipe.console.log_capture import LogCapture
import transformers.utils.logging
try:
    with LogCapture() as log_capture:
        log_capture.capture()
        logging.getLogger("raypipe").warning("early " * 10_000)
        log_capture.write_to(pathlib.Path("/dev/full"))
        logging.getLogger("raypipe").warning("late")
        raise RuntimeError("the cause")
except RuntimeError as error:
    print(error)
"""
    assert finish(start("-c", code, program=[sys.executable])) == "the cause\n"
