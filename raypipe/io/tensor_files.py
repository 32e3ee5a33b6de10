"""Writing and reading safetensors files as streams, one tensor at a time.

The safetensors library needs a local path, and all of a file's tensors in host memory at once. A stage may write to an
object store, and may hold more on its device than fits on its host.

A file is the length of its header, the header in JSON, and then the bytes of each tensor.
"""

import hashlib
import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypipe.errors import RunError
from raypipe.io.storage import Location

CHUNK_BYTES = 16 << 20
"""The most that is copied from a device to the host at once."""
_MAX_HEADER_BYTES = 100 << 20
_HEADER_ALIGNMENT_BYTES = 8
_HEADER_LENGTH = struct.Struct("<Q")
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES_BY_NAME = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class WrittenFile(NamedTuple):
    """What a checkpoint's manifest records about one of its files."""

    name: str
    size: int
    """The size in bytes."""
    sha256: str


ComputeParts = Callable[[str], Iterable[Tensor]]
"""Gives the values of the tensor with a name, in consecutive parts."""


def write_tensors(tensors: Mapping[str, Tensor], path: Location, compute: ComputeParts | None = None) -> WrittenFile:
    """Write `tensors`, which may be on any device, to `path` as a safetensors file.

    With `compute`, they only give the shapes and dtypes. It is asked for each one's values when they are written: in
    the order of `tensors`, among those with elements of one size.
    """
    return write_chunks(serialize_tensors(tensors, compute), path)


def serialize_tensors(tensors: Mapping[str, Tensor], compute: ComputeParts | None = None) -> Iterator[Any]:
    """Yield the bytes of a safetensors file in chunks. Those of a CPU tensor may share its memory."""
    names = sorted(tensors) if compute is None else list(tensors)
    # With the widest elements first, every tensor starts at a multiple of its element size.
    names.sort(key=lambda name: -tensors[name].element_size())
    yield _encode_header(tensors, names)
    for name in names:
        if tensors[name].numel():
            for part in [tensors[name]] if compute is None else compute(name):
                yield from _copy_to_host_in_chunks(part)


def _encode_header(tensors: Mapping[str, Tensor], names: list[str]) -> bytes:
    """Return the start of a file that holds `tensors` in the order of `names`."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        tensor = tensors[name]
        end = start + tensor.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % _HEADER_ALIGNMENT_BYTES)
    return _HEADER_LENGTH.pack(len(encoded)) + encoded


def _copy_to_host_in_chunks(tensor: Tensor) -> Iterator[Any]:
    for chunk in _view_as_bytes(tensor.detach().contiguous()).split(CHUNK_BYTES):
        yield chunk.cpu().numpy().data


def write_chunks(chunks: Iterable[Any], path: Location) -> WrittenFile:
    """Write `chunks` to `path`, and return once they are on the disk or in the object store."""
    sha256 = hashlib.sha256()
    size = 0
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            sha256.update(chunk)
            size += len(chunk)
        if isinstance(path, Path):
            file.flush()
            os.fsync(file.fileno())
    return WrittenFile(name=path.name, size=size, sha256=sha256.hexdigest())


class TensorFile:
    """Reads single tensors from an open, seekable safetensors file. Unlike a pickle, nothing in it is ever run."""

    def __init__(self, file: Any) -> None:
        try:
            (header_bytes,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
            header = dict(json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES))))
        except (struct.error, ValueError, TypeError):
            file_name = getattr(file, "name", "A stage file")
            raise RunError(f"{file_name} is not a safetensors file. Remove its folder.") from None
        header.pop("__metadata__", None)
        self._file = file
        self._entries = header
        self._data_start = _HEADER_LENGTH.size + header_bytes

    @property
    def names(self) -> list[str]:
        """The names of the tensors in the file."""
        return list(self._entries)

    def read(self, name: str) -> Tensor:
        """Return the tensor of that name, on the CPU."""
        entry = self._entries[name]
        tensor = torch.empty(entry["shape"], dtype=_DTYPES_BY_NAME[entry["dtype"]])
        self._file.seek(self._data_start + entry["data_offsets"][0])
        if tensor.numel():
            bytes_read = self._file.readinto(_view_as_bytes(tensor).numpy())
            if bytes_read != tensor.nbytes:
                raise OSError(f"The file ends within {name}")
        return tensor


def _view_as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
