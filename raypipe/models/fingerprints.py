"""Fingerprints of a pretrained model's files, by which a resumed run notices that they have changed.

They are taken of the files and not of what transformers makes of them, so that upgrading it changes none. Nor do they
depend on where the files are, on their times, or on how a JSON file is laid out.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from raypipe.io.cache import remembered_digest
from raypipe.io.digests import file_sha256, fingerprint, sampled_digest
from raypipe.models.hub import HubSource
from raypipe.models.processor_files import IMAGE_PROCESSOR_FILE, PROCESSOR_FILE
from raypipe.models.processors import locate_processor

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_IMAGE_PROCESSOR_FILES = (IMAGE_PROCESSOR_FILE, PROCESSOR_FILE)
_PROVENANCE_KEYS = ("transformers_version", "_name_or_path", "name_or_path", "is_local", "local_files_only")
"""The keys of a config that only say how it came to be saved."""
_HASHING_THREADS = 8
_ANNOUNCED_BYTES = 1 << 30


def fingerprint_model(model: HubSource, processor: Any | None, notify: Callable[[str], None]) -> dict[str, str]:
    """Return the fingerprints that run.json stores, by name. A model that is built without weights has none.

    `processor` is the model's tokenizer or image processor. `notify` is told of each large file that has to be read
    whole.
    """
    if model.weightless:
        return {}
    folder = Path(model.location)
    weight_files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    fingerprints = {"model": fingerprint([sampled_digest(path) for path in weight_files])}  # all that format 1 has

    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        digests = threads.map(partial(_digest_weights, notify), weight_files or sorted(folder.glob("*.safetensors")))
        fingerprints["model/weights"] = fingerprint(list(digests))
    fingerprints["model/config.json"] = _fingerprint_files(model.location, ["config.json"])
    if model.adapter is not None:
        fingerprints["model/adapter"] = _fingerprint_files(
            str(model.adapter.manifest.folder), [name for name, _ in model.adapter.manifest.digests]
        )

    if processor is None or hasattr(processor, "get_vocab"):
        # Only the files that loading it asks for: the hub's cache may gain others at any time.
        names = [*_TOKENIZER_FILES, *getattr(processor, "vocab_files_names", {}).values(), "chat_template.jinja"]
        location = getattr(processor, "name_or_path", None) or model.location
        fingerprints["model/tokenizer"] = _fingerprint_files(location, [] if processor is None else names)
    else:
        fingerprints["model/image processor"] = _fingerprint_files(model.location, _IMAGE_PROCESSOR_FILES)
    if model.image_towers:
        fingerprints["model/image processor"] = _fingerprint_files(locate_processor(model), _IMAGE_PROCESSOR_FILES)

    template = getattr(processor, "chat_template", None)  # from `data.chat_template`, or from any of several files
    if template:
        fingerprints["chat template"] = fingerprint(template)
    return fingerprints


def _digest_weights(notify: Callable[[str], None], path: Path) -> str:
    """Return the SHA-256 of a file of weights. In the hub's cache that is the name of the file which it links to."""

    def read_whole(file: Path) -> str:
        if file.stat().st_size > _ANNOUNCED_BYTES:
            notify(f"Taking the checksum of {file.name}, which is remembered for later runs")
        return file_sha256(file)

    target = path.resolve()
    is_hub_blob = target.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", target.name)
    return remembered_digest(path, "sha256", read_whole, claimed=target.name if is_hub_blob else None)


def _fingerprint_files(location: str, names: Iterable[str]) -> str:
    """Return a fingerprint of those of the named files that a model's folder or hub id has."""
    digests = {}
    for name in names:
        path = _find_file(location, name)
        if path is not None:
            digests[name] = remembered_digest(path, "content", _digest_small_file)
    return fingerprint(digests)


def _find_file(location: str, name: str) -> Path | None:
    path = os.path.join(location, name) if os.path.isdir(location) else try_to_load_from_cache(location, name)
    if isinstance(path, str) and os.path.isfile(path):
        return Path(path)
    return None


def _digest_small_file(path: Path) -> str:
    """Return a digest of a file's bytes, or for a JSON object, of what it says."""
    if path.suffix != ".json":
        return file_sha256(path)
    try:
        return fingerprint(json.loads(path.read_bytes(), object_hook=_drop_provenance))
    except ValueError:
        return file_sha256(path)


def _drop_provenance(content: dict[str, Any]) -> dict[str, Any]:
    for key in _PROVENANCE_KEYS:
        if isinstance(content.get(key), str | bool):  # In a vocabulary the same word is a token, and has a number.
            del content[key]
    return content
