"""How an example holds its images: as their files, beside the rendered chat and the processor's small outputs."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import safetensors.numpy
from PIL import Image

from raypipe.data.batching import RowImages
from raypipe.data.examples import Array, ExampleTable
from raypipe.data.images import decode_image
from raypipe.tasks.hub_task import Columns
from raypipe.tasks.images.inputs import ProcessedRow

IMAGE_COLUMNS = {
    "text": np.uint8,
    "kept": np.uint8,
    "files": np.uint8,
    "file_sizes": np.int64,
    "image_sizes": np.int32,
    "image_tokens": np.int32,
}


def to_columns(row: ProcessedRow, files: Sequence[bytes]) -> Columns:
    """Return an example's columns, apart from its labels. `files` are those of the row's images."""
    return {
        "input_ids": row.input_ids,
        "text": _as_array(row.text.encode()),
        "kept": _as_array(safetensors.numpy.save(dict(row.kept))),
        "files": _as_array(b"".join(files)),
        "file_sizes": np.array([len(content) for content in files]),
        "image_sizes": np.array([image.size for image in row.load_images()]),
        "image_tokens": np.array([row.image_tokens]),
    }


def read_row(examples: ExampleTable, index: int) -> ProcessedRow:
    """Return an example as a row. Its images are read only if they are asked for."""
    columns = examples.read_example(index, ("input_ids", "text", "kept"))
    kept = safetensors.numpy.load(columns["kept"].tobytes())
    text = columns["text"].tobytes().decode()
    return ProcessedRow(text, partial(_load_images, examples, index), columns["input_ids"], kept)


def read_row_images(examples: ExampleTable, index: int) -> RowImages | None:
    """Return the sizes of an example's images, or None if it has none."""
    columns = examples.read_example(index, ("image_sizes", "image_tokens"))
    if not len(columns.get("image_sizes", ())):
        return None
    sizes = tuple((width, height) for width, height in columns["image_sizes"].reshape(-1, 2).tolist())
    return RowImages(int(columns["image_tokens"][0]), sizes)


def to_rgb(content: bytes) -> Image.Image:
    """Return the image in a file as a processor gets it."""
    return decode_image(content).convert("RGB")


def _load_images(examples: ExampleTable, index: int) -> list[Image.Image]:
    columns = examples.read_example(index, ("files", "file_sizes"))
    files = np.split(columns["files"], np.cumsum(columns["file_sizes"]))[:-1]
    return [to_rgb(content.tobytes()) for content in files]


def _as_array(content: bytes) -> Array:
    return np.frombuffer(content, np.uint8)
