"""Running raypipe on a given pipeline, and comparing what it wrote with the reference."""

import json
import time
from contextlib import nullcontext, suppress

import psutil
import pytest
import torch
import transformers

from raypipe.commands.evaluate import evaluate_checkpoints, evaluate_model
from raypipe.commands.export import export_step
from raypipe.commands.predict import predict_rows
from raypipe.commands.stored_run import StoredRun
from raypipe.config import Devices, load_config
from raypipe.config.resolved import resolve
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.io.storage import locate
from raypipe.results.run_folder import RunFolder
from raypipe.runtime.launcher import start_actor_pipeline
from raypipe.trainer.preparation import prepare
from raypipe.trainer.python_objects import ModuleObjects, extract_objects
from raypipe.trainer.trainer import Trainer
from raypipe.trainer.validation import validate_config, validate_for_prediction, validate_settings

TOLERANCE = 1e-5
LOCAL = {"device": "cpu", "transport": "gloo", "stages": 2}


class RecordingDisplay(Display):
    """Keeps all that the user is told."""

    def __init__(self):
        self.warnings = []
        self.text = ""

    def info(self, text):
        self.text += f"{text}\n"

    def warn(self, text):
        self.warnings.append(text)
        self.info(text)


def devices_of(config):
    return Devices.of(config, config.device or "cpu", config.stages or 2)


class GivenLauncher:
    """Gives the trainer the pipeline that `start(config, devices, say)` yields."""

    def __init__(self, start):
        self.choose_devices = devices_of
        self.start = start


def launcher_of(pipeline=None):
    """Always the same pipeline, or by default a new one in this thread."""
    return GivenLauncher(lambda config, devices, say: nullcontext(pipeline or LocalPipeline(devices.device)))


def start_actors(config, resources=None):
    """A context manager for a pipeline of real actors, each with a quarter of a core by default."""
    return start_actor_pipeline(config, devices_of(config), resources or {"CPU": 0.25}, print)


def config_of(settings, required_data="data.train"):
    """The validated config, and the Python objects among the settings."""
    settings, objects = extract_objects(settings)
    return validate_config(load_config(settings, required_data=required_data), objects), objects


def prepared_of(settings, display=None):
    config, objects = config_of(settings)
    return prepare(config, Display() if display is None else display, objects=objects)


def job_of(settings):
    workload = prepared_of(settings).workload
    return workload.to_job(resolve(workload.config, devices_of(workload.config)))


def run(settings, pipeline=None, **options):
    """Train as `raypipe.train` does, with all stages in this thread unless `pipeline` is given."""
    return _train(*config_of(LOCAL | settings), launcher_of(pipeline), **options)


def run_with_restarts(settings, start):
    """`start(config, devices, say)` is entered for each attempt, and yields its pipeline."""
    return _train(*config_of(LOCAL | settings), GivenLauncher(start))


def run_module(settings, model, loss, data, eval_data=None):
    objects = ModuleObjects(model, loss, data, eval_data)
    config = validate_settings(load_config(LOCAL | settings, placeholders=objects.placeholders()))
    return _train(config, objects, launcher_of())


def _train(config, objects, launcher, **options):
    with RunFolder(locate(config.out)) as folder, LogCapture() as log_capture:
        return Trainer(config, folder, Display(), log_capture, objects=objects, launcher=launcher, **options).train()


def observed(hook):
    """A pipeline in this thread that calls `hook(pipeline)` once the stages exist."""

    class Observed(LocalPipeline):
        def load(self, *arguments):
            super().load(*arguments)
            hook(self)

    return Observed()


def weights(folder):
    (kind,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True, use_kernels=False)
    assert not any(report.values()), report
    return model.state_dict()


def assert_same_weights(folder, expected, tolerance=TOLERANCE):
    expected = {key: tensor.cpu() for key, tensor in expected.items()}
    torch.testing.assert_close(weights(folder), expected, rtol=0, atol=tolerance)


def assert_matches(result, reference):
    assert_same_weights(result.path / "model", reference.model.state_dict())
    assert list(result.steps["step"]) == list(range(1, len(reference.losses) + 1))
    assert list(result.steps["loss"]) == pytest.approx(reference.losses, rel=TOLERANCE)
    assert list(result.steps["grad_norm"]) == pytest.approx(reference.norms, rel=1e-4)
    assert list(result.steps["lr"]) == pytest.approx(reference.lrs)


def stage_processes(parent=None):
    """The live stage actors under a process, by default this one."""
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::StageActor"):
                found.append(process)
    return found


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def snapshot(folder):
    """Every file under `folder`, with its content and the time of its last change."""
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def evaluate(settings, pipeline=None):
    """As `raypipe.evaluate` does with a config, with all stages in this thread unless `pipeline` is given."""
    config, objects = config_of(LOCAL | settings, required_data="data.eval")
    with RunFolder(locate(config.out), "eval") as folder, LogCapture() as log_capture:
        log_capture.capture()
        return evaluate_model(config, objects, folder, Display(), log_capture, launcher_of(pipeline))


def predict(settings):
    """As `raypipe.predict` does with a config, with all stages in this thread."""
    settings, objects = extract_objects(LOCAL | settings)
    config = validate_for_prediction(load_config(settings, required_data="data.predict"), objects)
    with LogCapture() as log_capture:
        return list(predict_rows(config, objects, None, Display(), log_capture, launcher_of()))


def evaluate_run(path, overrides=(), step=None, every=False):
    stored = StoredRun(path)
    steps = stored.choose_steps(step, every, Display())
    config = stored.config_for_evaluation(overrides)
    with RunFolder(stored.path) as folder, LogCapture() as log_capture:
        log_capture.capture()
        return evaluate_checkpoints(stored, steps, config, folder, Display(), log_capture, launcher_of())


def export_run(path, destination, precision=None):
    """Export a run's latest checkpoint as `raypipe export` does, and return `destination`."""
    stored = StoredRun(path)
    (step,) = stored.choose_steps(None, False, Display())
    export_step(stored, step, destination, Display(), precision)
    return destination


def predictions(result, ending=".jsonl", name="eval"):
    text = (result.path / f"predictions/step-{result.evals['step'].max()}/{name}{ending}").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.split("\n")[:-1]] if ending == ".jsonl" else json.loads(text)
