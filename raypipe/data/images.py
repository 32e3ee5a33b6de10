"""Pictures: kept as the bytes of their files, and turned into pixels for each micro-batch."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from raypipe.data.rows import Array
from raypipe.errors import ConfigError
from raypipe.messages import first_line

_TRAINING_MARGIN = 8 / 7  # 224 from 256


@dataclass(frozen=True)
class ImageTransform:
    size: int
    margin: float
    """The shorter side before the centre is cropped, over `size`."""
    resample: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    """These two by channel, for values from 0 to 1."""
    reversed_channels: bool = False

    def pixels(self, content: bytes, random: np.random.Generator | None) -> Array:
        """With `random`, the crop is anywhere and may be mirrored."""
        picture = _decoded(content).convert("L" if len(self.mean) == 1 else "RGB")
        shorter = int(self.size * (self.margin if random is None else max(self.margin, _TRAINING_MARGIN)) + 1e-6)
        width, height = (side * shorter // min(picture.size) for side in picture.size)
        spare = np.array([width, height]) - self.size
        left, top = spare // 2 if random is None else random.integers(spare + 1)
        picture = picture.resize((width, height), self.resample).crop((left, top, left + self.size, top + self.size))
        if random is not None and random.random() < 0.5:
            picture = ImageOps.mirror(picture)
        values = np.atleast_3d(np.asarray(picture, np.float32)) / 255
        values = (values - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)
        return values.transpose(2, 0, 1)[:: -1 if self.reversed_channels else 1]


def image_path(value: Any, folder: Path | None) -> Path | None:
    """The file that a cell names, if it does not hold the picture itself."""
    if isinstance(value, dict) and not value.get("bytes"):
        value = value.get("path")
    return Path(folder or "", Path(value.strip()).expanduser()) if isinstance(value, str) else None


def image_bytes(value: Any, folder: Path | None, where: str) -> bytes:
    """Of a path, of bytes, of a PIL image, or of what `datasets` stores. It is decoded once, to find any damage now."""
    path = image_path(value, folder)
    try:
        if isinstance(value, Image.Image):
            value.save(buffer := io.BytesIO(), "PNG" if value.mode != "CMYK" else "TIFF")
            value = buffer.getvalue()
        content = path.read_bytes() if path else value.get("bytes") if isinstance(value, dict) else value
        if not isinstance(content, bytes):
            raise ValueError(f"it is {value!r:.40}")
        _decoded(content)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise ConfigError(f"{where}: this is not a readable picture ({reason}). Replace or remove it.") from None
    return content


def _decoded(content: bytes) -> Image.Image:
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if picture.mode.startswith("I;16"):  # PIL's own conversion would clip these to white
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture
