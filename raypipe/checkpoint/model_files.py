"""Writing weights as a Hugging Face folder has them, each stage its own shard."""

from torch import Tensor

from raypipe.io.atomic import write_json
from raypipe.io.storage import Location
from raypipe.io.tensor_files import write_tensors

Shard = tuple[str, dict[str, int]]
"""A file's name, and the bytes of each key in it."""

_WHOLE = "model.safetensors"


def write_shard(tensors: dict[str, Tensor], folder: Location, stage: int, stages: int) -> Shard:
    name = _WHOLE if stages == 1 else f"model-{stage + 1:05d}-of-{stages:05d}.safetensors"
    if tensors:
        write_tensors(tensors, folder / name)
    return name, {key: tensor.nbytes for key, tensor in tensors.items()}


def write_index(folder: Location, shards: list[Shard]) -> None:
    if shards[0][0] != _WHOLE:
        files = {key: name for name, sizes in shards for key in sizes}
        total = sum(sum(sizes.values()) for _, sizes in shards)
        write_json(folder / f"{_WHOLE}.index.json", {"metadata": {"total_size": total}, "weight_map": files})
