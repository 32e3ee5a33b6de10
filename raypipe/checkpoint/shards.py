"""The tensors of a checkpoint. They are keyed by name alone, so any plan can read what any other wrote."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from torch import Tensor

from raypipe.checkpoint.store import shard_files
from raypipe.errors import RunError
from raypipe.io.storage import Location, open_input
from raypipe.io.tensor_files import TensorFile

State = dict[str, Tensor]


def flattened(weights: dict[str, Tensor], optimizer: dict[str, State]) -> dict[str, Tensor]:
    """A weight is `NAME`, and its optimizer state is `NAME:KEY`."""
    return weights | {f"{name}:{key}": each for name, state in optimizer.items() for key, each in state.items()}


def read_state(folder: Location, names: Collection[str]) -> Iterator[tuple[str, Tensor, State]]:
    """The weight and the optimizer state of each of `names`, one at a time."""
    missing = set(names)
    for file in _files(folder):
        keys: dict[str, list[str]] = defaultdict(list)
        for name, _, key in (each.partition(":") for each in file.names):
            keys[name] += [key] if key else []
        for name in sorted(missing & keys.keys()):
            yield name, file.read(name), {key: file.read(f"{name}:{key}") for key in keys[name]}
            missing.remove(name)
    if missing:
        raise RunError(f"{folder} has no weight {min(missing)}, so it belongs to another model. Choose another out.")


def read_weights(folder: Location, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """Those of `names` that it has."""
    for file in _files(folder):
        yield from ((name, file.read(name)) for name in file.names if name in names)


def _files(folder: Location) -> Iterator[TensorFile]:
    for name in shard_files(folder):
        with open_input(folder / name) as file:
            yield TensorFile(file)
