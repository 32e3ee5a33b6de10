"""Running raypipe on a given pipeline, and comparing what it wrote with the reference."""

import json
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers

from raypipe.commands.evaluate import score_checkpoints, score_model
from raypipe.config import load_config
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.engine.pipeline import LocalPipeline
from raypipe.io.storage import locate
from raypipe.models.plain_module import load_exported
from raypipe.results.run_folder import RunFolder
from raypipe.trainer.plain_module import prepared_objects
from raypipe.trainer.preparation import prepare
from raypipe.trainer.python_objects import HubObjects, ModuleObjects
from raypipe.trainer.session import supervised, training
from raypipe.trainer.stored_run import StoredRun
from raypipe.trainer.trainer import to_the_end
from raypipe.trainer.validation import validate_config

TOLERANCE = 1e-5
LOCAL = {"device": "cpu", "transport": "gloo", "stages": 2}


def job_of(settings):
    return prepared_of(settings).job


def prepared_of(settings, display=None):
    named, handed = HubObjects.out_of(settings, {})
    return prepare(
        validate_config(load_config(named), handed=handed), Display() if display is None else display, handed=handed
    )


def run(settings, pipeline=None):
    """Train as `raypipe.train` does, with all stages in this thread unless `pipeline` is given."""
    prepared = prepared_of(LOCAL | settings)
    return _train(prepared, pipeline or LocalPipeline(prepared.job.config.device))


def run_supervised(settings, pipeline):
    """With restarts, for each of which `pipeline(config, say)` is entered."""
    prepared = prepared_of(LOCAL | settings)
    site = SimpleNamespace(decided=lambda config: config, pipeline=pipeline)
    with RunFolder(locate(settings["out"])) as folder, LogCapture() as chatter:
        return to_the_end(supervised(prepared, folder, Display(), chatter, lambda: nullcontext(site)))


def run_module(settings, model, loss, data, eval_data=None):
    objects = ModuleObjects(model, loss, data, eval_data)
    config = validate_config(load_config(LOCAL | settings, given=objects.settings()), has_paths=False)
    with prepared_objects(config, objects, Display()) as prepared:
        result = _train(prepared, LocalPipeline())
    load_exported(model, result.path / "model")
    return result


def _train(prepared, pipeline):
    with RunFolder(locate(prepared.job.config.out)) as folder, LogCapture() as chatter:
        folder.check_settings(prepared.job.config)
        return to_the_end(training(pipeline, prepared, folder, Display(), chatter))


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
    assert list(result.steps["lr"]) == pytest.approx(reference.rates)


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


@contextmanager
def _in_this_thread(job, display):
    yield replace(job, config=job.config.updated(**LOCAL | {"stages": job.config.stages or 2})), LocalPipeline()


def evaluate(settings, pipeline=None):
    """As `raypipe.evaluate` does with a config, with all stages in this thread unless `pipeline` is given."""
    named, handed = HubObjects.out_of(LOCAL | settings, {})
    config = validate_config(load_config(named, needs="data.eval"), handed=handed)
    stages = (lambda job, _: nullcontext((job, pipeline))) if pipeline else _in_this_thread
    with RunFolder(locate(config.out), "eval") as folder, LogCapture() as chatter:
        return score_model(config, handed, folder, Display(), chatter, stages)


def evaluate_run(path, overrides=(), step=None, every=False):
    past = StoredRun(path)
    with RunFolder(past.path) as folder, LogCapture() as chatter:
        steps, config = past.steps(step, every, Display()), past.config(overrides)
        return score_checkpoints(past, steps, config, folder, Display(), chatter, _in_this_thread)


def predictions(result, ending=".jsonl", name="eval"):
    text = (result.path / f"predictions/step-{result.evals['step'].max()}/{name}{ending}").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.split("\n")[:-1]] if ending == ".jsonl" else json.loads(text)
