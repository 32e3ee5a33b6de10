"""The files of a pretrained model: finding one in a folder or on the hub, and reading weights without a model."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import safe_open
from torch import Tensor

# The files that hold the weights match the first of these that matches anything.
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors")
_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")  # a checkpoint has one, or an index of its shards


def find_file(model: str, file_name: str) -> Path | None:
    """Return the local path of one file of a folder or a hub id, or None if there is none. It may be downloaded."""
    if os.path.isdir(model):
        path = Path(model, file_name)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(model, file_name))
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None:  # such as a full disk
            raise
        return None  # the hub has a class of error for each way in which a file can be absent


def has_local_weights(model: str) -> bool:
    """Return whether a folder has a model's weights, or the hub's cache has all those of a hub id."""
    if os.path.isdir(model):
        return any(Path(model, name + suffix).exists() for name in _SINGLE_FILES for suffix in ("", ".index.json"))
    try:
        validate_repo_id(model)
    except HFValidationError:  # opening the model will say what is wrong with its name
        return False
    for name in _SINGLE_FILES:
        index = try_to_load_from_cache(model, f"{name}.index.json")
        files = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if isinstance(index, str) else {name}
        if all(isinstance(try_to_load_from_cache(model, file), str) for file in files):
            return True
    return False


def find_weight_files(folder: Path) -> list[Path]:
    """Return the files in `folder` that hold a model's weights."""
    for pattern in _WEIGHT_PATTERNS:
        paths = sorted(folder.glob(pattern))
        if paths:
            return paths
    return []


def read_tensors(path: Path, is_wanted: Callable[[str], bool] = lambda key: True) -> dict[str, Tensor]:
    """Return the tensors of a safetensors or PyTorch file whose keys are wanted. Nothing in the file is run."""
    if path.suffix != ".safetensors":
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {key: tensor for key, tensor in tensors.items() if is_wanted(key)}
    with safe_open(path, framework="pt") as file:
        return {key: file.get_tensor(key) for key in filter(is_wanted, file.keys())}
