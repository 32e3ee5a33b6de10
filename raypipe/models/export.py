"""Writing weights as a Hugging Face folder has them, each stage its own shard."""

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from raypipe.disk import flush, write_json


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file through to the disk. That format has no room for tensors that share memory."""
    separate, seen = {}, set()
    for key, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        separate[key] = (tensor.detach().clone() if storage in seen else tensor.detach()).contiguous()
        seen.add(storage)
    path.touch()
    mode = path.stat().st_mode
    save_file(separate, path, metadata={"format": "pt"})
    path.chmod(mode)  # safetensors would leave it readable by its owner alone
    flush(path)


def write_shard(tensors: dict[str, Tensor], path: Path) -> dict[str, int]:
    """Return the bytes of each key written."""
    if tensors:
        write_tensors(tensors, path)
    return {key: tensor.nbytes for key, tensor in tensors.items()}


def name_shards(folder: Path, shards: dict[Path, dict[str, int]]) -> None:
    """Name the shards as transformers does, and add their index."""
    shards = {path: sizes for path, sizes in shards.items() if sizes}
    if len(shards) == 1:
        next(iter(shards)).rename(folder / "model.safetensors")
    else:
        files: dict[str, str] = {}
        for number, (path, sizes) in enumerate(shards.items(), start=1):
            name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            path.rename(folder / name)
            files |= dict.fromkeys(sizes, name)
        total = sum(sum(sizes.values()) for sizes in shards.values())
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})
