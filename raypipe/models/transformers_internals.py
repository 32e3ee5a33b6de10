"""Everything that relies on private names of transformers. pyproject.toml bounds the version for this file."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, initialization
from transformers.core_model_loading import revert_weight_conversion


def load_only(
    model_class: Any, location: str | None, wanted: Collection[str] | None, **options: Any
) -> tuple[nn.Module, list[str]]:
    """`from_pretrained`, reading only the buffers and the `wanted` parameters; the rest stay on the meta device.

    transformers loads the keys of `state_dict()`, so hiding keys there keeps all its renaming and conversion. It also
    decides on ties by comparing the weights, so a wanted parameter brings its declared partners, and `wanted=None`
    reads just the tied ones. With no `location` it reads nothing. Also returns the keys that the checkpoint lacks.
    """

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        ties = self.all_tied_weights_keys
        sources = {source for target, source in ties.items() if wanted is None or {target, source} & {*wanted}}
        sources = sources if location else set()
        keep = {*(wanted or ()), *sources, *(target for target, source in ties.items() if source in sources)}
        hidden = {name for name, _ in self.named_parameters(remove_duplicate=False)} - keep
        self._keys_to_ignore_on_load_unexpected = {".*"}  # or every hidden key is logged as a surprise
        return {key: each for key, each in model_class.state_dict(self, *args, **kwargs).items() if key not in hidden}

    # transformers looks a model's features up by its class name and module.
    members = {"state_dict": state_dict, "__module__": model_class.__module__, "__doc__": model_class.__doc__}
    partial_class: Any = type(model_class.__name__, (model_class,), members)
    options |= {} if location else {"state_dict": {}}
    model, report = partial_class.from_pretrained(location, output_loading_info=True, **options)
    model.__class__ = model_class
    return model, sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})


def initialize(model: nn.Module, keys: Collection[str], seed_for: Callable[[str], int]) -> None:
    """Draw the weights `keys` again, the model's own way, each module from a seed of its own."""
    for name in sorted({key.rpartition(".")[0] for key in keys}):
        parts = name.split(".")
        ancestors = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
        owner = next(module for module in reversed(ancestors) if isinstance(module, PreTrainedModel))
        # The guard spares the module's loaded weights.
        with torch.random.fork_rng(devices=[]), torch.no_grad(), initialization.guard_torch_init_functions():
            torch.default_generator.manual_seed(seed_for(name))
            owner._init_weights(ancestors[-1])


def classes_of(model_class: Any) -> Any:
    """From a config's type to a model class, for an Auto class or for one model's own."""
    return getattr(model_class, "_model_mapping", None) or {model_class.config_class: model_class}


def as_saved(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` as `save_pretrained` would write them: in the checkpoint's own layout, and tied weights once."""
    left_out = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    return revert_weight_conversion(model, {key: each for key, each in tensors.items() if key not in left_out})
