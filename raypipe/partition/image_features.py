"""The unit at which a vision tower ends, in a model that reads images beside text.

transformers runs a tower in the method `get_image_features`. The code in there may branch on the pixels, and builds
masks that can be larger than any activation. So the method's result is made the output of a unit, and a segment after
that unit skips the whole method. It needs no pixels, and repeats none of the tower's glue.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from raypipe.partition.output_specs import Constant, TensorSpec, leaves, map_leaves
from raypipe.partition.units import WrapperModule

_METHOD = "get_image_features"
_MODULE_NAME = "image_features"
_UNUSED_FIELDS = ("hidden_states", "attentions")
"""The fields of the method's result that a model only hands on to its caller."""


def add_image_features_unit(model: Any) -> None:
    """Make the model's `get_image_features` return through an `ImageFeatures` module, if it has that method."""
    owner = next((module for module in (model.base_model, model) if hasattr(module, _METHOD)), None)
    if owner is None:
        return
    method = getattr(owner, _METHOD)
    unit = ImageFeatures()
    owner.add_module(_MODULE_NAME, unit)

    @wraps(method)
    def get_image_features(*args: Any, **kwargs: Any) -> Any:
        return _unflatten(*unit(partial(_compute_features, method, args, kwargs)))

    vars(owner)[_METHOD] = get_image_features


class ImageFeatures(WrapperModule):
    """Returns a tower's result as one flat tensor for each field. A list of images is then one activation."""

    def finish(self, result: Any) -> tuple[Any, ...]:
        """Return the layout of `result`, and the tensor of each of its fields."""
        fields = list(result.values()) if isinstance(result, dict) else [result]
        flattened = []
        for field in fields:
            tensors = [leaf.flatten() for leaf in leaves(field) if isinstance(leaf, Tensor)]
            flattened.append(torch.cat(tensors) if tensors else None)
        return _FeatureSpecs(map_leaves(result, _describe)), *flattened


@dataclass(frozen=True)
class _FeatureSpecs(Constant):
    """A tower's result, with a `TensorSpec` in the place of each tensor."""

    specs: Any


def _compute_features(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run the tower, and return its result without the fields that the language model does not read."""
    result = method(*args, **kwargs)
    if not isinstance(result, dict):
        return result
    unused = {*_UNUSED_FIELDS, "last_hidden_state"} if "pooler_output" in result else _UNUSED_FIELDS
    return type(result)(**{name: field for name, field in result.items() if name not in unused})


def _describe(_: int, leaf: Any) -> Any:
    return TensorSpec(tuple(leaf.shape), leaf.dtype, None) if isinstance(leaf, Tensor) else leaf


def _unflatten(layout: _FeatureSpecs, *flattened: Tensor | None) -> Any:
    """Undo `ImageFeatures.finish`."""
    fields = list(layout.specs.values()) if isinstance(layout.specs, dict) else [layout.specs]
    tensors = []
    for field, flat in zip(fields, flattened, strict=True):
        specs = [leaf for leaf in leaves(field) if isinstance(leaf, TensorSpec)]
        pieces = () if flat is None else flat.split([math.prod(spec.shape) for spec in specs])
        tensors += [piece.view(spec.shape).to(spec.dtype) for piece, spec in zip(pieces, specs, strict=True)]
    remaining = iter(tensors)
    return map_leaves(layout.specs, lambda _, leaf: next(remaining) if isinstance(leaf, TensorSpec) else leaf)
