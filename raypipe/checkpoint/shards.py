"""The tensors of a checkpoint. They are keyed by name alone, so any plan can read what any other wrote."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from raypipe.errors import RunError, first_line
from raypipe.models.export import write_tensors

State = dict[str, Tensor]


def write_state(folder: Path, stage: int, weights: dict[str, Tensor], optimizer: dict[str, State]) -> Path:
    """Write one stage's file, in which a weight is `NAME` and its optimizer state is `NAME:KEY`."""
    tensors = weights | {f"{name}:{key}": each for name, state in optimizer.items() for key, each in state.items()}
    path = folder / f"stage-{stage}.safetensors"
    write_tensors(tensors, path)
    return path


def read_state(folder: Path, names: Collection[str]) -> Iterator[tuple[str, Tensor, State]]:
    """The weight and the optimizer state of each of `names`, one at a time."""
    missing = set(names)
    for path in sorted(folder.glob("stage-*.safetensors")):
        with safe_open(path, framework="pt") as file:
            keys: dict[str, list[str]] = defaultdict(list)
            for name, _, key in (each.partition(":") for each in file.keys()):  # noqa: SIM118 (it is no dict)
                keys[name] += [key] if key else []
            for name in sorted(missing & keys.keys()):
                yield name, file.get_tensor(name), {key: file.get_tensor(f"{name}:{key}") for key in keys[name]}
                missing.remove(name)
    if missing:
        raise RunError(f"{folder} has no weight {min(missing)}, so it belongs to another model. Choose another out.")


def read_weights(folder: Path, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """Those of `names` that it has."""
    for path in sorted(folder.glob("stage-*.safetensors")):
        with safe_open(path, framework="pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys() if name in names)  # noqa: SIM118


def why_unreadable(folder: Path) -> str | None:
    for path in sorted(folder.glob("stage-*.safetensors")):
        try:
            with safe_open(path, framework="pt"):
                pass
        except (OSError, SafetensorError) as error:
            return f"{path.name}: {first_line(error)}"
    return None
