"""Images, which are cached as the bytes of their files and turned into pixels for each micro-batch."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from raypipe.data.examples import Array
from raypipe.errors import ConfigError
from raypipe.messages import first_line

_MIN_TRAINING_RESIZE_RATIO = 8 / 7  # as when 224 pixels are cropped from 256


@dataclass(frozen=True)
class ImageTransform:
    """Resizes, crops and normalizes an image as the model's image processor would."""

    size: int
    """The side of the square crop, in pixels."""
    resize_ratio: float
    """The shorter side of the image before it is cropped, as a multiple of `size`."""
    resample: int
    """The PIL filter for resizing."""
    mean: tuple[float, ...]
    """The mean of each channel, for values from 0 to 1."""
    std: tuple[float, ...]
    """The standard deviation of each channel, for values from 0 to 1."""
    reversed_channels: bool = False
    """Whether the model takes BGR in place of RGB."""

    def compute_pixels(self, content: bytes, rng: np.random.Generator | None) -> Array:
        """Return the pixels of an image file, as float32 of shape (channels, size, size).

        Without `rng` the centre is cropped. With it, as in training, the crop is anywhere and may be mirrored.
        """
        image = _decode_image(content).convert("L" if len(self.mean) == 1 else "RGB")
        image = self._resize_and_crop(image, rng)
        if rng is not None and rng.random() < 0.5:
            image = ImageOps.mirror(image)
        values = np.atleast_3d(np.asarray(image, np.float32)) / 255
        values = (values - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        values = values.transpose(2, 0, 1)
        return values[::-1] if self.reversed_channels else values

    def _resize_and_crop(self, image: Image.Image, rng: np.random.Generator | None) -> Image.Image:
        ratio = self.resize_ratio
        if rng is not None:
            ratio = max(ratio, _MIN_TRAINING_RESIZE_RATIO)
        shorter_side = int(self.size * ratio + 1e-6)
        width = image.width * shorter_side // min(image.size)
        height = image.height * shorter_side // min(image.size)
        spare = np.array([width, height]) - self.size
        left, top = spare // 2 if rng is None else rng.integers(spare + 1)
        return image.resize((width, height), self.resample).crop((left, top, left + self.size, top + self.size))


def get_image_path(cell: Any, folder: Path | None) -> Path | None:
    """Return the file that a cell names, relative to `folder`, or None if the cell holds the image itself."""
    if isinstance(cell, dict) and not cell.get("bytes"):
        cell = cell.get("path")
    if not isinstance(cell, str):
        return None
    return Path(folder or "", Path(cell.strip()).expanduser())


def read_image_bytes(cell: Any, folder: Path | None, where: str) -> bytes:
    """Return the image file for a cell that holds a path, bytes, a PIL image, or the dict that `datasets` stores.

    The image is decoded once, so that any damage is found now and not in the middle of a run.
    """
    path = get_image_path(cell, folder)
    try:
        content = path.read_bytes() if path else _get_embedded_bytes(cell)
        _decode_image(content)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise ConfigError(f"{where}: this is not a readable image ({reason}). Replace or remove it.") from None
    return content


def _get_embedded_bytes(cell: Any) -> bytes:
    """Return the image file for a cell that holds the image itself."""
    if isinstance(cell, Image.Image):
        buffer = io.BytesIO()
        cell.save(buffer, "TIFF" if cell.mode == "CMYK" else "PNG")
        return buffer.getvalue()
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(content, bytes):
        raise ValueError(f"it is {cell!r:.40}")
    return content


def _decode_image(content: bytes) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if image.mode.startswith("I;16"):  # PIL's own conversion would clip 16-bit values to white
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image
