"""Preparing a user's own `torch.nn.Module`, loss function and rows, as preparation.py does a Hugging Face model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.config import UNNAMED_SET, Config
from raypipe.console.display import Display
from raypipe.data.examples import ExampleTable, write_examples
from raypipe.engine.job import PROBE_SHAPE, Workload
from raypipe.errors import ConfigError
from raypipe.io.digests import file_sha256, fingerprint
from raypipe.io.storage import cache_folder
from raypipe.messages import first_line
from raypipe.models.loading import load_skeleton, set_weights
from raypipe.models.plain_module import ModuleSource
from raypipe.ops.randomness import isolated_rng
from raypipe.partition.graph import WeightSpec
from raypipe.partition.shape_only import ShapeOnlyMode, virtual_zeros
from raypipe.partition.units import UnitDispatcher
from raypipe.tasks.plain_module import PlainModuleTask
from raypipe.trainer.preparation import PreparedRun, check_optimizer_and_transport, source_code, trace_and_check_model
from raypipe.trainer.python_objects import ModuleObjects


@contextmanager
def prepare_module(config: Config, objects: ModuleObjects, display: Display) -> Iterator[PreparedRun]:
    """Yield the prepared run. The stages read its weights and rows from files that last as long as this block."""
    check_optimizer_and_transport(config, display)
    _check_objects(objects)
    task = PlainModuleTask.from_first_row(objects.loss, objects.data[0])

    with TemporaryDirectory(dir=cache_folder("objects")) as scratch:
        folder = Path(scratch)
        source = ModuleSource.from_module(objects.model, folder)
        skeleton, graph = trace_and_check_model(source, task, config)
        _check_loss(source, config, task)

        train = _write_rows(task, objects.data, "data", folder)
        evals = {}
        if objects.eval_data is not None:
            evals[UNNAMED_SET] = _write_rows(task, objects.eval_data, "eval_data", folder)

        fingerprints = {
            "data": fingerprint([file_sha256(table.path) for table in (train, *evals.values())]),
            "model": fingerprint(source.identity, _frozen_weight_sums(objects.model)),
            "loss function": fingerprint(_describe_function(objects.loss)),
        }
        yield PreparedRun(Workload(config, source, graph, task, train, evals), skeleton, None, fingerprints)


def _check_objects(objects: ModuleObjects) -> None:
    if not isinstance(objects.model, nn.Module):
        raise ConfigError(
            f"model is a {type(objects.model).__name__}. Pass a torch.nn.Module, or name a model in the config."
        )
    for name, rows in (("data", objects.data), ("eval_data", objects.eval_data)):
        if rows is None:
            continue
        if not hasattr(rows, "__getitem__") or not hasattr(rows, "__len__") or len(rows) == 0:
            raise ConfigError(f"{name} has no rows to index. Pass a list or a Dataset of (inputs, target) pairs.")


def _check_loss(source: ModuleSource, config: Config, task: PlainModuleTask) -> None:
    """Call the loss on the model's output for zero weights, so that a mistake shows before any stage starts."""
    batch = task.dummy_batch(PROBE_SHAPE, padded=False)
    model, weights = load_skeleton(source, config)

    def make_zeros(name: str, spec: WeightSpec) -> Tensor:
        return nn.Parameter(virtual_zeros(spec.shape, model.get_parameter(name).dtype), requires_grad=False)

    set_weights(model, weights, make_zeros)
    with isolated_rng(), torch.no_grad(), ShapeOnlyMode():
        output = UnitDispatcher(model).call_model(batch.inputs)
        try:
            task.compute_loss(output, batch.labels, None)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"The loss function failed on the first row: {type(error).__name__}: {first_line(error)}. "
                "It is called as loss(output, targets)."
            ) from error


def _write_rows(task: PlainModuleTask, rows: Any, name: str, folder: Path) -> ExampleTable:
    path = folder / f"{name}.arrow"
    pairs = (rows[index] for index in range(len(rows)))
    write_examples(path, task.columns, task.encode_rows(pairs, name))
    return ExampleTable.open(path)


def _frozen_weight_sums(model: nn.Module) -> list[str]:
    """Summarize the frozen weights. The trained ones don't count: a resumed run takes them from its checkpoint."""
    sums = []
    for parameter in model.parameters():
        if not parameter.requires_grad:
            sums.append(f"{parameter.detach().double().sum().item():.9g}")
    return sums


def _describe_function(function: Any) -> str:
    """Return a text that changes when the loss function does."""
    code = source_code(function)
    if code:
        return code
    if isinstance(function, nn.Module):
        return repr(function)
    return type(function).__name__
