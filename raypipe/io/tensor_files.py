"""Safetensors files as streams, a tensor at a time.

The safetensors library wants a local path, and all of a file's tensors in host memory at once.
"""

import hashlib
import json
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypipe.errors import RunError
from raypipe.io.storage import Location, open_output

CHUNK_BYTES = 16 << 20
_LONGEST_HEADER = 100 << 20
_LENGTH = struct.Struct("<Q")
_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"}
_NAMES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"}
_NAMES |= {torch.complex64: "C64", torch.uint16: "U16", torch.uint32: "U32", torch.uint64: "U64"}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


class WrittenFile(NamedTuple):
    name: str
    size: int
    sha256: str


def serialize_tensors(tensors: Mapping[str, Tensor]) -> Iterator[Any]:
    """The file's bytes, in pieces."""
    order = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # which keeps each one aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in order:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield _LENGTH.pack(len(text)) + text
    for name in order:
        if tensors[name].numel():
            yield from (
                each.cpu().numpy().data for each in _bytes_of(tensors[name].detach().contiguous()).split(CHUNK_BYTES)
            )


def write_chunks(pieces: Iterable[Any], path: Location) -> WrittenFile:
    """Through to the disk."""
    digest, size = hashlib.sha256(), 0
    with open_output(path) as file:
        for piece in pieces:
            file.write(piece)
            digest.update(piece)
            size += len(piece)
        if isinstance(path, Path):
            file.flush()
            os.fsync(file.fileno())
    return WrittenFile(path.name, size, digest.hexdigest())


def write_tensors(tensors: Mapping[str, Tensor], path: Location) -> WrittenFile:
    return write_chunks(serialize_tensors(tensors), path)


class TensorFile:
    """Reads from an open file. It holds numbers alone: nothing in it is ever run."""

    def __init__(self, file: Any) -> None:
        try:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            header = dict(json.loads(file.read(min(length, _LONGEST_HEADER))))
        except (struct.error, ValueError, TypeError):
            raise RunError(
                f"{getattr(file, 'name', 'A stage file')} is not a safetensors file. Remove its folder."
            ) from None
        self._file, self._start = file, _LENGTH.size + length
        self._header = {name: each for name, each in header.items() if name != "__metadata__"}

    @property
    def names(self) -> list[str]:
        return list(self._header)

    def read(self, name: str) -> Tensor:
        entry = self._header[name]
        tensor = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]])
        self._file.seek(self._start + entry["data_offsets"][0])
        if tensor.numel() and self._file.readinto(_bytes_of(tensor).numpy()) != tensor.nbytes:
            raise OSError(f"The file ends within {name}")
        return tensor


def _bytes_of(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
