"""From a user's own module, loss function and rows to a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from raypipe.config import UNNAMED_SET, Config
from raypipe.console.display import Display
from raypipe.data.rows import ExampleTable, write_examples
from raypipe.engine.job import PROBE_SHAPE, Job
from raypipe.errors import ConfigError
from raypipe.io.digests import file_sha256, fingerprint
from raypipe.io.storage import cache_folder
from raypipe.messages import first_line
from raypipe.models.loading import load_skeleton, set_weights
from raypipe.models.plain_module import ModuleSource
from raypipe.ops.randomness import isolated_rng
from raypipe.partition.shape_only import ShapeOnlyMode, virtual_zeros
from raypipe.partition.units import UnitDispatcher
from raypipe.tasks.plain_module import PlainModuleTask
from raypipe.trainer.preparation import PreparedRun, check_names, examined, source_code
from raypipe.trainer.python_objects import ModuleObjects


@contextmanager
def prepared_objects(config: Config, objects: ModuleObjects, display: Display) -> Iterator[PreparedRun]:
    """The stages read the weights and the rows from files that last as long as this block."""
    check_names(config, display)
    if not isinstance(objects.model, nn.Module):
        raise ConfigError(
            f"model is a {type(objects.model).__name__}. Pass a torch.nn.Module, or name a model in the config."
        )
    given = {"data": objects.data} | ({} if objects.eval_data is None else {"eval_data": objects.eval_data})
    for name, rows in given.items():
        if not hasattr(rows, "__getitem__") or not hasattr(rows, "__len__") or not len(rows):
            raise ConfigError(f"{name} has no rows to index. Pass a list or a Dataset of (inputs, target) pairs.")
    task = PlainModuleTask.of(objects.loss, objects.data[0])
    with TemporaryDirectory(dir=cache_folder("objects")) as folder:
        source = ModuleSource.of(objects.model, Path(folder))
        skeleton, graph = examined(source, task, config)
        _try_loss(source, config, task)
        paths = [Path(folder, f"{name}.arrow") for name in given]
        for path, (name, rows) in zip(paths, given.items(), strict=True):
            write_examples(path, task.columns, task.examples((rows[index] for index in range(len(rows))), name))
        train, *others = map(ExampleTable.open, paths)
        job = Job(config, source, graph, task, train, dict(zip([UNNAMED_SET], others, strict=False)))
        # Not the trained weights, which a resumed run takes from its checkpoint.
        frozen = [each.detach().double().sum().item() for each in objects.model.parameters() if not each.requires_grad]
        contents = {
            "data": fingerprint([file_sha256(path) for path in paths]),
            "model": fingerprint(source.identity, [f"{each:.9g}" for each in frozen]),
            "loss function": fingerprint(_code(objects.loss)),
        }
        yield PreparedRun(job, skeleton, None, contents)


def _code(function: Any) -> str:
    return source_code(function) or (repr(function) if isinstance(function, nn.Module) else type(function).__name__)


def _try_loss(source: ModuleSource, config: Config, task: PlainModuleTask) -> None:
    """On the model's output for made-up weights, so that a mistake shows before any stage starts."""
    batch = task.dummy_batch(PROBE_SHAPE, padded=False)
    model, weights = load_skeleton(source, config)
    set_weights(
        model,
        weights,
        lambda name, each: nn.Parameter(virtual_zeros(each.shape, model.get_parameter(name).dtype), False),
    )
    with isolated_rng(), torch.no_grad(), ShapeOnlyMode():
        output = UnitDispatcher(model).call_model(batch.inputs)
        try:
            task.loss(output, batch.labels, None)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"The loss function failed on the first row: {type(error).__name__}: {first_line(error)}. "
                "It is called as loss(output, targets)."
            ) from error
