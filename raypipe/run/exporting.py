"""Writing a run's final model, and its adapter if it has one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from raypipe.disk import PARTIAL, fresh_folder
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.models import lora
from raypipe.models.export import name_shards, write_tensors
from raypipe.models.training_set import trained_whole
from raypipe.results.folder import RunFolder
from raypipe.run.preparation import Prepared


def export(prepared: Prepared, pipeline: Pipeline, folder: RunFolder) -> None:
    job = prepared.job
    if job.config.lora is not None:
        with _replacing(folder.adapter, prepared) as scratch:
            _write_adapter(prepared, pipeline, scratch)
    with _replacing(folder.model, prepared) as scratch:
        if job.config.lora is None or job.config.lora.merge:
            name_shards(scratch, dict(pipeline.each(partial(Stage.export, folder=scratch))))
            job.model.write_configs(prepared.skeleton, scratch)
        else:
            shutil.copytree(folder.adapter, scratch, dirs_exist_ok=True)


def _write_adapter(prepared: Prepared, pipeline: Pipeline, folder: Path) -> None:
    """An adapter is one file, and small, so the driver puts it together."""
    job, skeleton = prepared.job, prepared.skeleton
    whole = trained_whole(skeleton, job.config, job.model.heads(skeleton))
    parts = pipeline.each(partial(Stage.adapter, whole=whole))
    write_tensors({name: each for part in parts for name, each in part.items()}, folder / "adapter_model.safetensors")
    lora.write_config(skeleton, folder, job.model.name, job.task.peft_type, whole)


@contextmanager
def _replacing(folder: Path, prepared: Prepared) -> Iterator[Path]:
    scratch = fresh_folder(folder.with_name(f".{folder.name}{PARTIAL}"))
    yield scratch
    if prepared.tokenizer is not None:
        prepared.tokenizer.save_pretrained(scratch)
    shutil.rmtree(folder, ignore_errors=True)
    scratch.rename(folder)
