"""A run whose `out`, model and data are on a real S3 server."""

import json
import os
import pickle
from pathlib import Path

import pytest

import raypipe
from raypipe.errors import RunError
from raypipe.io import locks
from raypipe.io.atomic import write_text
from raypipe.io.cache import fetch_local_copy
from raypipe.io.storage import copy_file, copy_tree, list_files, locate
from raypipe.sweep.folder import SweepFolder
from tests.cluster.nodes import s3_server
from tests.harness import assert_same_weights, evaluate_run, run, weights

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture(scope="module")
def bucket(_weed, tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield locate("s3://runs")


@pytest.mark.extended
def test_a_run_in_a_bucket_resumes_and_is_read_as_one_in_a_folder(bucket, settings_for, rows, tmp_path, capsys):
    common = {
        "optimizer": {"name": "adamw", "lr": 0.01},
        "checkpoint": {"every": 2},
        "alg": "1f1b",
        "cuts": ["transformer.h.2"],
    }
    settings = settings_for("gpt2-dropout", rows, rows, **common)
    local = run(settings)
    copy_tree(locate(settings["model"]), bucket / "inputs/model")
    copy_file(locate(settings["data"]["train"]), bucket / "inputs/train.jsonl")
    settings |= {"out": "s3://runs/one", "model": "s3://runs/inputs/model"}
    settings["data"] |= {"train": "s3://runs/inputs/train.jsonl"}
    out = run(settings | {"steps": 4}).path
    copy_tree(out, tmp_path / "copy")
    altered = tmp_path / "copy/checkpoints/step-4/stage-0.safetensors"
    altered.write_bytes(altered.read_bytes()[:-4] + b"oops")
    copy_file(altered, out / "checkpoints/step-4/stage-0.safetensors")
    result = run(settings)
    warnings = capsys.readouterr().err
    assert "s3://runs/one/checkpoints/step-4 is damaged (stage-0.safetensors fails its checksum)" in warnings

    def list_without_events(folder):
        return [name for name in list_files(folder) if not name.startswith("tensorboard")]

    assert list_without_events(out) == list_without_events(local.path)
    assert any(name.startswith("tensorboard/events") for name in list_files(out))
    copy_tree(out / "model", tmp_path / "model")
    expected = weights(local.path / "model")
    assert_same_weights(tmp_path / "model", expected, tolerance=0)
    assert_same_weights(raypipe.export(out, tmp_path / "exported", quiet=True), expected, tolerance=0)
    assert evaluate_run("s3://runs/one").metrics["ppl"] == pytest.approx(local.metrics["ppl"], rel=1e-5)
    assert list(raypipe.load_results("s3://runs/one")["loss"]) == [result.metrics["loss"]] == [local.metrics["loss"]]
    assert list(raypipe.load_results(out)["folder"]) == ["s3://runs/one"]
    assert b"<table>" in raypipe.write_report("s3://runs/one", plots="none", quiet=True).read_bytes()
    with pytest.raises(raypipe.ConfigError, match="holds another run"):
        raypipe.train(settings | {"seed": 1})


def test_a_uri_with_options_survives_printing_and_pickling(bucket):
    query = f"scheme=http&region=us-east-1&endpoint_override={os.environ['AWS_ENDPOINT_URL'].removeprefix('http://')}"
    path = locate(f"s3://runs/options/?{query}") / "note.txt"
    write_text(path, "hello")
    assert str(path) == f"s3://runs/options/note.txt?{query}"
    for copy in (locate(str(path)), pickle.loads(pickle.dumps(path))):
        assert copy == path
        assert copy.read_text() == "hello"


@pytest.mark.extended
def test_a_download_is_repeated_when_the_object_has_changed(bucket):
    for text in ("first", "the second"):
        write_text(bucket / "changing/rows.txt", text)
        assert Path(fetch_local_copy("s3://runs/changing/rows.txt")).read_text() == text
        assert Path(fetch_local_copy("s3://runs/changing"), "rows.txt").read_text() == text


def test_a_live_lease_refuses_and_a_dead_one_does_not(bucket, monkeypatch):
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 0.5)
    record = {"shared": {}, "contents": {}}
    with SweepFolder(bucket / "leased") as first:
        first.claim(record)
        with pytest.raises(raypipe.ConfigError, match="still going"), SweepFolder(bucket / "leased"):
            pass
        first.lock._released.set()  # It stops renewing, as a killed or suspended process would.
        first.lock._heartbeat.join()
        with SweepFolder(bucket / "leased") as second:
            second.claim(record)
            with pytest.raises(RunError, match="taken over"):
                first.write_record(record)
    assert list_files(bucket / "leased") == ["sweep.backup.json", "sweep.json"]


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"out": "s3://absent/run"}, "there is no bucket absent"),
        ({"out": "s3://key:secret@runs/run"}, "holds credentials"),
        ({"out": "ftp://runs/run"}, "Name a folder, s3://BUCKET"),
        ({"model": "s3://runs/absent"}, "there is nothing at s3://runs/absent"),
    ],
)
def test_a_bad_uri_is_refused_at_once(bucket, settings_for, rows, change, fix):
    with pytest.raises(raypipe.ConfigError, match=fix) as caught:
        raypipe.train(settings_for("gpt2", rows) | change)
    assert "secret" not in str(caught.value)


def test_an_adapter_names_its_base_in_the_bucket_and_not_the_cached_copy(bucket, settings_for, rows):
    settings = settings_for("gpt2", rows, lora=True, steps=1)
    copy_tree(locate(settings["model"]), bucket / "inputs/base")
    result = run(settings | {"model": "s3://runs/inputs/base"})
    saved = json.loads((result.path / "adapter/adapter_config.json").read_text())
    assert saved["base_model_name_or_path"] == "s3://runs/inputs/base"
