"""What the real clients of MLflow and of Weights & Biases record, and that their failures leave training alone."""

import json
import os
import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from raypipe import Callback, ConfigError
from raypipe.trackers import sender
from raypipe.trackers.clients import MlflowClient
from raypipe.trackers.protocol import Entry, TrackedRun
from tests import reference
from tests.harness import assert_matches, job_of, run, wait_until

_WANDB_BLOCK_BYTES = 32768


@pytest.fixture
def stores(monkeypatch, tmp_path):
    """Point both trackers at folders, and return a client of MLflow's."""
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(tmp_path / "mlruns"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        return mlflow.MlflowClient(str(tmp_path / "mlruns"))


def list_mlflow_runs(client):
    return client.search_runs([client.get_experiment_by_name("raypipe").experiment_id])


def read_mlflow(client, tracked, key):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(tracked.info.run_id, key))


def read_wandb(folder):
    """Return the run record and the history rows of each offline file, which is a log in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    files = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, position, pending, records = path.read_bytes(), 7, b"", []
        while position + 7 <= len(content):
            if _WANDB_BLOCK_BYTES - position % _WANDB_BLOCK_BYTES < 7:
                position += -position % _WANDB_BLOCK_BYTES
                continue
            _, length, kind = struct.unpack_from("<IHB", content, position)
            pending += content[position + 7 : position + 7 + length]
            position += 7 + length
            if kind in (1, 4):  # a whole record, or the last part of one
                records.append(Record.FromString(pending))
                pending = b""
        history = []
        for record in records:
            if record.HasField("history"):
                history.append(
                    {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
                )
        files.append((next(record.run for record in records if record.HasField("run")), history))
    return files


def test_a_resumed_run_continues_the_same_tracked_run_with_each_step_once(settings_for, rows, stores, tmp_path, capsys):
    settings = settings_for("llama", rows, rows, eval_every=2, best="ppl", report_to=["wandb", "mlflow"])
    run(settings | {"steps": 2})
    result = run(settings)
    losses = list(enumerate(result.steps["loss"], start=1))
    scores = list(zip(result.evals["step"], result.evals["ppl"], strict=True))
    assert "Warning" not in capsys.readouterr().err and not (result.path / "tensorboard").exists()

    (tracked,) = list_mlflow_runs(stores)
    assert (read_mlflow(stores, tracked, "train/loss"), read_mlflow(stores, tracked, "eval/ppl")) == (losses, scores)
    assert (tracked.info.status, tracked.info.run_name) == ("FINISHED", result.path.name)
    best = (result.metrics["best_step"], result.metrics["ppl"])
    assert (tracked.data.metrics["best/step"], tracked.data.metrics["best/ppl"]) == best
    assert (tracked.data.params["optimizer.lr"], tracked.data.params["task"]) == ("0.5", "causal_lm")

    (first, early), (second, late) = read_wandb(tmp_path)
    assert first.run_id == second.run_id and first.project == "raypipe"
    assert [(row["_step"], row["train/loss"]) for row in early + late] == losses
    assert [(row["_step"], row["eval/ppl"]) for row in early + late if "eval/ppl" in row] == scores
    assert (late[-1]["best/step"], late[-1]["best/ppl"]) == best
    assert {item.key: item.value_json for item in first.config.update}["batch"] == "10"


@pytest.mark.extended
def test_a_tracker_that_is_added_later_gets_the_earlier_steps_and_repeated_steps_count_once(
    settings_for, rows, stores, tmp_path
):
    class InterruptAt3(Callback):
        def on_step(self, run, metrics):
            if run.step == 3:
                # MLflow's client raises if it reads a folder while another process writes there.
                wait_until(lambda: any(tmp_path.glob("mlruns/*/*/metrics/train/loss")))
                raise KeyboardInterrupt

    settings = settings_for("llama", rows, checkpoint={"every": 2})
    run(settings | {"steps": 2})
    with pytest.raises(KeyboardInterrupt):
        run(settings | {"report_to": "mlflow"}, callbacks=[InterruptAt3()])
    assert list_mlflow_runs(stores)[0].info.status == "KILLED"
    result = run(settings | {"report_to": "mlflow"})
    (tracked,) = list_mlflow_runs(stores)
    assert read_mlflow(stores, tracked, "train/loss") == list(enumerate(result.steps["loss"], start=1))


@pytest.mark.extended
def test_a_trial_opens_its_run_in_an_mlflow_folder_while_another_is_halfway_through_a_write(
    stores, tmp_path, monkeypatch
):
    from mlflow.store.tracking import file_store

    def append_slowly(path, text):
        with open(path, "a") as file:
            time.sleep(1)
            file.write(text)

    def track(name):
        client = MlflowClient(TrackedRun(name, name, {"batch": 2}, "sweep", str(tmp_path)))
        client.log([Entry(1, {"loss": 0.5}, False)])
        client.finish("finished")

    monkeypatch.setattr(os, "environ", os.environ.copy())  # the client sets defaults there
    monkeypatch.setattr(file_store, "append_to", append_slowly)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(track, "first")
        wait_until(lambda: first.done() or any(tmp_path.glob("mlruns/*/*/metrics/loss")))
        track("second")
        first.result()
    metrics = {tracked.info.run_name: tracked.data.metrics for tracked in list_mlflow_runs(stores)}
    assert metrics == {"sweep": {}, "first": {"loss": 0.5}, "second": {"loss": 0.5}}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("name", "is_silent"), [("mlflow", False), ("mlflow", True), ("wandb", False)])
def test_with_the_server_down_a_run_ends_normally_with_one_warning(
    settings_for, rows, monkeypatch, capsys, name, is_silent
):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_silent:  # it accepts connections, and never answers
            server.listen()
        for variable in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setattr(sender, "FINAL_WAIT_SECONDS", 10)
        settings = settings_for("llama", rows, report_to=[name])
        before = set(psutil.Process().children(recursive=True))
        result = run(settings)
    assert_matches(result, reference.train(settings, rows))
    warnings = capsys.readouterr().err
    assert warnings.count("Warning:") == 1 and f"report_to={name} has failed" in warnings
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_missing_package_and_an_unknown_tracker_are_refused_at_once(settings_for, rows, monkeypatch):
    with pytest.raises(ConfigError, match="report_to"):
        job_of(settings_for("llama", rows, report_to=["comet"]))
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match=r"pip install 'raypipe\[wandb\]'"):
        job_of(settings_for("llama", rows, report_to="wandb"))
