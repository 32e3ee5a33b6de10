"""Writing a model as a Hugging Face folder, and its adapter if it has one: at a run's end, or from a checkpoint."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from raypipe.checkpoint.model_files import write_index
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.io.atomic import PARTIAL_SUFFIX, make_empty_folder, write_json
from raypipe.io.storage import Location, cache_folder, copy_tree, remove_tree
from raypipe.io.tensor_files import write_tensors
from raypipe.models import lora
from raypipe.models.loading import CPU
from raypipe.models.trainable import modules_to_save
from raypipe.results.run_folder import RunFolder
from raypipe.schedules.plan import Plan
from raypipe.trainer.preparation import PreparedRun, Purpose, prepare
from raypipe.trainer.stored_run import StoredRun
from raypipe.transports.local import local_transports

Each = Callable[[Callable[[Stage], Any]], list[Any]]
"""Calls a method on every stage."""


def export(prepared: PreparedRun, pipeline: Pipeline, folder: RunFolder) -> None:
    if prepared.job.config.lora is not None:
        _write_adapter(prepared, pipeline.run_on_stages, folder.adapter)
    _write_result(prepared, pipeline.run_on_stages, folder.model)


def export_checkpoint(run: StoredRun, step: int, destination: Location, display: Display, chatter: LogCapture) -> None:
    """In this process, one stage after another. So it needs no GPU, and the memory of one stage's weights."""
    chatter.capture()
    checkpoint = run.checkpoints.folder(step)
    prepared = prepare(run.config(to_evaluate=False), display, Purpose.REVISIT)
    run.check_model(prepared.contents)
    config, graph = prepared.job.config, prepared.job.graph
    job = replace(prepared.job, config=config.with_changes(alg="1f1b", precision="fp32"))
    segments = graph.segments(graph.find_cuts(config.cuts or []), config.placement or [0])
    plan = Plan(segments, "1f1b", 1, graph.ties(segments))

    def on_stage(method: Callable[[Stage], Any], index: int) -> Any:
        display.status(f"Exporting stage {index}")
        gc.collect()  # the stage before makes room
        stage = Stage(job, plan, index, CPU, local_transports(1)[0])
        stage.adopt(checkpoint)
        return method(stage)

    def each(method: Callable[[Stage], Any]) -> list[Any]:
        return [on_stage(method, index) for index in range(plan.stages)]

    destination.parent.mkdir(parents=True, exist_ok=True)
    _write_result(prepared, each, destination)
    display.conclude(f"Step {step} is in {destination}")


def _write_result(prepared: PreparedRun, each: Each, folder: Location) -> None:
    """The whole model, unless its adapter is to stay apart."""
    settings = prepared.job.config.lora
    (_write_model if settings is None or settings.merge else _write_adapter)(prepared, each, folder)


def _write_model(prepared: PreparedRun, each: Each, folder: Location) -> None:
    with _replacing(folder, prepared) as (shards, local):
        write_index(local, each(partial(Stage.export, folder=shards)))
        prepared.job.model.write_configs(prepared.skeleton, local)


def _write_adapter(prepared: PreparedRun, each: Each, folder: Location) -> None:
    """An adapter is one file, and small, so the driver puts it together."""
    job, skeleton = prepared.job, prepared.skeleton
    whole = modules_to_save(skeleton, job.config, job.model.heads(skeleton))
    tensors = {name: tensor for part in each(partial(Stage.adapter, whole=whole)) for name, tensor in part.items()}
    with _replacing(folder, prepared) as (_, scratch):
        write_tensors(tensors, scratch / "adapter_model.safetensors")
        lora.write_config(skeleton, scratch, job.config.model, job.task.peft_type, whole)
        if prepared.labels:  # an adapter's own config has no room for them
            write_json(scratch / "labels.json", prepared.labels)


@contextmanager
def _replacing(folder: Location, prepared: PreparedRun) -> Iterator[tuple[Location, Path]]:
    """Where the stages write, and where the driver does. An object store can't rename, so there the configs go last."""
    with ExitStack() as stack:
        if isinstance(folder, Path):
            local = folder.with_name(f".{folder.name}{PARTIAL_SUFFIX}")
        else:
            local = Path(stack.enter_context(TemporaryDirectory(dir=cache_folder("spools"))))
        yield make_empty_folder(local if isinstance(folder, Path) else folder), local
        if prepared.processor is not None:
            prepared.processor.save_pretrained(local)
        if isinstance(folder, Path):
            remove_tree(folder)
            local.rename(folder)
        else:
            copy_tree(local, folder)
