"""Writing a Hugging Face folder, each stage its own shard, so that no process holds the whole model."""

import copy
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from raypipe.disk import flush, write_json
from raypipe.models import internals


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


def write_shard(model: Any, tensors: dict[str, Tensor], path: Path) -> dict[str, int]:
    """Write this stage's tensors, given under all their names. Return the bytes of each key written."""
    saved = internals.as_saved(model, {key: each.detach().cpu() for key, each in tensors.items()})
    if saved:
        write_tensors(saved, path)
    return {key: tensor.nbytes for key, tensor in saved.items()}


def finish_folder(folder: Path, shards: dict[Path, dict[str, int]], skeleton: Any, tokenizer: Any | None) -> None:
    """Name the shards as transformers does, and add the index, the configs and the tokenizer."""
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
    config = copy.deepcopy(skeleton.config)
    config.architectures = [type(skeleton).__name__]
    config.save_pretrained(folder)
    if skeleton.can_generate():
        # Not `save_pretrained`, which refuses settings that it merely warned of when loading them.
        skeleton.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
