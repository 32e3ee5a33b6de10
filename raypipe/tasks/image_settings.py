"""What a model's image processor says about its pictures. raypipe resizes and crops them itself."""

from typing import Any

import numpy as np
import transformers
from PIL import Image

from raypipe.data.images import ImageTransform
from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource

_USUAL_SIZE = 224
_LARGEST_CROPPED = 384  # from this size on, ConvNeXt and its kin take the whole picture


def native_size(model: HubSource) -> int:
    size = getattr(getattr(model.config, "vision_config", model.config), "image_size", None) or _USUAL_SIZE
    return int(np.min(size))


def image_processor(model: HubSource, size: int | None) -> Any:
    """The model's own, changed to give pictures of `size`. A model without one gets ViT's."""
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(model.name, trust_remote_code=False)
    except ImportError as error:
        raise ConfigError(
            f"The image processor of model={model.name} needs a package: {str(error).strip():.200}"
        ) from None
    except (OSError, ValueError):
        halves = [0.5] * getattr(model.config, "num_channels", 3)
        processor = transformers.ViTImageProcessor(size=native_size(model), image_mean=halves, image_std=halves)
    if size is None or size == (old := _sides(processor)[0]):
        return processor
    settings = processor.to_dict()
    for key in {"size", "crop_size"} & settings.keys():
        settings[key] = {name: side * size // old for name, side in dict(settings[key]).items()}
    return type(processor).from_dict(settings)


def framing_of(processor: Any, model: HubSource) -> ImageTransform:
    """Processors state their arithmetic in many ways, so it is read off what they make of plain colours."""
    (size, shorter), is_grey = _sides(processor), getattr(model.config, "num_channels", 3) == 1

    def values(colour: str) -> Any:
        pixels = processor(Image.new("L" if is_grey else "RGB", (size, size), colour))["pixel_values"][0]
        return np.asarray(pixels, float)[: 1 if is_grey else 3, size // 2, size // 2]

    black, white, red = map(values, ("black", "white", "red"))
    is_bgr = not is_grey and bool(red[2] != black[2])
    mean, deviation = (tuple(each[:: -1 if is_bgr else 1]) for each in (black / (black - white), 1 / (white - black)))
    return ImageTransform(
        size, max(1.0, shorter / size), int(processor.to_dict().get("resample", 2)), mean, deviation, is_bgr
    )


def _sides(processor: Any) -> tuple[int, float]:
    """Of the pictures that it gives, and of their shorter side before the crop."""
    settings = processor.to_dict()
    shorter = min(dict(settings["size"]).values())
    if settings.get("do_center_crop") and settings.get("crop_size"):
        size = min(dict(settings["crop_size"]).values())
        return size, shorter / (settings.get("crop_pct") or 1)
    return shorter, shorter / ((shorter < _LARGEST_CROPPED and settings.get("crop_pct")) or 1)
