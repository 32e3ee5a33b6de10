"""Images, which are cached as the bytes of their files and turned into pixels for each micro-batch."""

import base64
import io
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageStat

from raypipe.data.examples import Array
from raypipe.data.files import suggest_similar_file
from raypipe.errors import ConfigError
from raypipe.io.digests import file_sha256, fingerprint
from raypipe.messages import first_line

_MIN_TRAINING_RESIZE_RATIO = 8 / 7  # as when 224 pixels are cropped from 256
_MAX_ASPECT_RATIO = 16
"""A longer image is cropped before it is resized. That may change a pixel's last bit, so others are not."""
_FILTER_REACH = 4  # in pixels; the widest filter, Lanczos, reads 3 on each side
_DATA_URI = "data:"
_WHITE_16_BIT = 65535
_OVERSHOOT = 0.1  # resampling leaves values a little outside their range
_NEARLY_WHITE = 224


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
        image = decode_image(content).convert("L" if len(self.mean) == 1 else "RGB")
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
        left, top = (spare // 2 if rng is None else rng.integers(spare + 1)).tolist()  # PIL refuses NumPy's integers
        if max(width, height) <= _MAX_ASPECT_RATIO * shorter_side:
            return image.resize((width, height), self.resample).crop((left, top, left + self.size, top + self.size))

        # PIL holds a box as float32, which is too coarse far from the origin. So first cut out its surroundings.
        scale = np.tile([image.width / width, image.height / height], 2)
        box = np.array([left, top, left + self.size, top + self.size]) * scale
        margin = math.ceil(_FILTER_REACH * max(1, *scale))
        start = np.maximum(box[:2].astype(int) - margin, 0)
        end = np.minimum(box[2:].astype(int) + margin + 1, image.size)
        surroundings = image.crop((*start.tolist(), *end.tolist()))
        box = np.minimum(box - np.tile(start, 2), np.tile(surroundings.size, 2))
        return surroundings.resize((self.size, self.size), self.resample, tuple(box))


def get_image_path(cell: Any, folder: Path | None) -> Path | None:
    """Return the file that a cell names, relative to `folder`, or None if the cell holds the image itself."""
    if isinstance(cell, dict) and not cell.get("bytes"):
        cell = cell.get("path")
    if isinstance(cell, PurePath):
        cell = str(cell)
    if not isinstance(cell, str) or cell.startswith(_DATA_URI):
        return None
    name = cell.strip().removeprefix("file://")
    path = Path(folder or "", os.path.expanduser(name))
    if "\\" in name and not os.path.exists(path):  # as Windows writes it
        return Path(folder or "", name.replace("\\", "/"))
    return path


def fingerprint_image_files(cells: Iterable[tuple[Any, Path | None]]) -> str:
    """Return a fingerprint of the files that some cells name, each given with its folder."""
    digests = []
    known: dict[Path, str | bool] = {}
    for cell, folder in cells:
        path = get_image_path(cell, folder)
        if path:
            if path not in known:
                known[path] = os.path.isfile(path) and file_sha256(path)
            digests.append(known[path])
    return fingerprint(digests)


def read_image_bytes(cell: Any, folder: Path | None, where: str) -> bytes:
    """Return the image file for a cell that holds a path, bytes, a data URI, a PIL image, or a dict of `datasets`.

    The image is decoded once, so that any damage is found now and not in the middle of a run.
    """
    if isinstance(cell, str) and cell.strip().startswith(("http://", "https://")):
        raise ConfigError(f"{where}: the image {cell:.80} is on the web. Download it, and give the path of the file.")
    path = get_image_path(cell, folder)
    if path is not None and not os.path.isfile(path):
        raise ConfigError(
            f"{where}: this is not a readable image, since there is no file at {str(path)[:300]}."
            f"{suggest_similar_file(str(path)[:4096])} Give a path from the data file's folder or from "
            "data.image_folder, a data: URI, or for several images a list."
        )
    try:
        content = path.read_bytes() if path else _get_embedded_bytes(cell)
        decode_image(content)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise ConfigError(
            f"{where}: this is not a readable image ({reason}). Save it as a JPEG or a PNG, or remove it."
        ) from None
    return content


def _get_embedded_bytes(cell: Any) -> bytes:
    """Return the image file for a cell that holds the image itself."""
    if isinstance(cell, Image.Image):
        buffer = io.BytesIO()
        cell.save(buffer, "TIFF" if cell.mode in ("CMYK", "I", "F") else "PNG")
        return buffer.getvalue()
    if isinstance(cell, str):
        return base64.b64decode(cell.partition(",")[2])
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(content, bytes):
        raise ValueError(f"it is {cell!r:.40}")
    return content


def decode_image(content: bytes) -> Image.Image:
    """Return the image upright and opaque, with 8 bits a channel."""
    opened = Image.open(io.BytesIO(content))
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I") or image.mode == "F":
        # PIL scales a PGM file's values to 16 bits, and gives them the mode of 32-bit integers.
        return _reduce_to_8_bits(
            image, is_16_bit=image.mode.startswith("I;16") or (image.mode, opened.format) == ("I", "PPM")
        )
    if image.has_transparency_data:
        return _put_on_background(image)
    return image


def _reduce_to_8_bits(image: Image.Image, is_16_bit: bool) -> Image.Image:
    """Scale the values, which PIL's own conversion would clip. Where the file does not say, they show what white is."""
    values = np.asarray(image)
    if not is_16_bit:
        lowest, highest = float(values.min()), float(values.max())
        whites = (1, 255, _WHITE_16_BIT) if image.mode == "F" else (255, _WHITE_16_BIT)
        white = next((white for white in whites if highest <= white * (1 + _OVERSHOOT)), None)
        if white is None or not lowest >= -_OVERSHOOT * highest:
            raise ValueError(f"its values go from {lowest:g} to {highest:g}, and not from 0 to 1, 255 or 65535")
        values = np.rint(values.clip(0, white) * (_WHITE_16_BIT / white)).astype(np.uint16)
    return Image.fromarray((values >> 8).astype(np.uint8))


def _put_on_background(image: Image.Image) -> Image.Image:
    """Fill what is transparent with white, or with black if the drawing itself is nearly white."""
    drawing = image.convert("RGBA")
    alpha = drawing.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return drawing
    is_light = alpha.getbbox() and ImageStat.Stat(drawing.convert("L"), alpha).mean[0] > _NEARLY_WHITE
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), drawing)
