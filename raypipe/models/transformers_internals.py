"""The code that relies on private names of transformers, which is why pyproject.toml bounds its version.

partition/units.py uses one more such name.
"""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, initialization
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module


class _AnyDtypeTensor(Tensor):
    """An entry of `state_dict()` for which transformers calls `.to(dtype=None)`, and so keeps the checkpoint's type."""

    dtype: Any = None


def load_partially(
    model_class: Any,
    location: str | None,
    wanted: Collection[str] | None,
    **options: Any,
) -> tuple[nn.Module, list[str]]:
    """Call `from_pretrained`, reading only the buffers and the `wanted` parameters. The rest stay on the meta device.

    transformers loads the keys of `state_dict()`, so hiding keys there keeps all its renaming and conversion. It
    gives each tensor the type that it has there. Here each matrix instead keeps the type in which it is saved, and so
    stays a memory map of its file unless transformers has to fuse or rearrange it. With `wanted=None`, tied weights are
    read only to see whether they are equal, and they come back as float32 zeros.

    Returns the model, and the keys that the checkpoint lacks or holds in another shape. With no `location`, nothing
    is read.
    """
    any_dtype_names = set()

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        hidden = {name for name, _ in self.named_parameters(remove_duplicate=False)}
        hidden.difference_update(wanted or ())
        if location:
            hidden -= _find_tied_weights_to_read(self.all_tied_weights_keys, wanted)
        self._keys_to_ignore_on_load_unexpected = {".*"}  # or every hidden key is logged as unexpected
        tensors = model_class.state_dict(self, *args, **kwargs)
        for name, parameter in self.named_parameters(remove_duplicate=False):
            if parameter.is_meta and parameter.ndim > 1 and parameter.dtype is torch.float32:
                tensors[name] = parameter.detach().as_subclass(_AnyDtypeTensor)
                any_dtype_names.add(name)
        return {key: tensor for key, tensor in tensors.items() if key not in hidden}

    # transformers looks a model's features up by its class name and module.
    members = {"state_dict": state_dict, "__module__": model_class.__module__, "__doc__": model_class.__doc__}
    subclass: Any = type(model_class.__name__, (model_class,), members)
    if not location:
        options["state_dict"] = {}
    model, loading_info = subclass.from_pretrained(location, output_loading_info=True, **options)
    model.__class__ = model_class
    if not location:  # transformers leaves weights apart if both are on the meta device
        model.tie_weights(recompute_mapping=False)
    for name, parameter in model.named_parameters():
        if wanted is None and name in any_dtype_names and parameter.dtype is not torch.float32:
            parameter.data = torch.zeros((), device=parameter.device).expand(parameter.shape)

    missing = set(loading_info["missing_keys"])
    for key, *_shapes in loading_info["mismatched_keys"]:
        missing.add(key)
    return model, sorted(missing)


def _find_tied_weights_to_read(ties: dict[str, str], wanted: Collection[str] | None) -> set[str]:
    """Return every weight that is declared as tied to a wanted one, or with `wanted=None` to any.

    transformers decides whether to tie weights by comparing them, so it must read them all. `ties` maps each target
    to its source.
    """
    sources = set()
    for target, source in ties.items():
        if wanted is None or target in wanted or source in wanted:
            sources.add(source)
    targets = {target for target, source in ties.items() if source in sources}
    return sources | targets


def initialize_weights(model: nn.Module, keys: Collection[str], seed_for_module: Callable[[str], int]) -> None:
    """Draw the weights `keys` again, in the model's own way, with a separate seed for each module."""
    module_names = {key.rpartition(".")[0] for key in keys}
    for name in sorted(module_names):
        owner = _find_enclosing_model(model, name)
        # The guard spares those of the module's weights that were loaded.
        with torch.random.fork_rng(devices=[]), torch.no_grad(), initialization.guard_torch_init_functions():
            torch.default_generator.manual_seed(seed_for_module(name))
            owner._init_weights(model.get_submodule(name))


def _find_enclosing_model(model: nn.Module, module_name: str) -> Any:
    """Return the innermost `PreTrainedModel` that is the named module or holds it."""
    while module_name and not isinstance(model.get_submodule(module_name), PreTrainedModel):
        module_name = module_name.rpartition(".")[0]
    return model.get_submodule(module_name)


def model_classes_by_config(model_class: Any) -> Any:
    """Return a mapping from a config's type to a model class, for an Auto class or for one model's own class."""
    return getattr(model_class, "_model_mapping", None) or {model_class.config_class: model_class}


def name_in_model(model: Any, key: str, names: dict[str, Any]) -> str:
    """Return the name under which a loaded `model`, whose tensors have `names`, holds a key of its checkpoint."""
    renamings = [entry for entry in model._weight_conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in model._weight_conversions if isinstance(entry, WeightConverter)]
    name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
    if name not in names and key in names:
        return key
    return str(name)


def find_unquantized_modules(model: Any, skipped: Sequence[str] | None) -> set[str]:
    """Return the modules that transformers leaves alone when it quantizes a model with bitsandbytes.

    They are those that must stay in float32, and `skipped`, which is by default the head and any tied layer. A model
    that is not of transformers keeps the layer with its last parameter.
    """
    if not isinstance(model, PreTrainedModel):
        *_, (last_name, _) = model.named_parameters()
        return {last_name.rpartition(".")[0]}
    patterns = HfQuantizer.get_modules_to_not_convert(model, skipped, model._keep_in_fp32_modules)
    return {name for name, _ in model.named_modules() if not should_convert_module(name, patterns)}


def must_stay_fp32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Return whether `from_pretrained` keeps the weight `name` in float32 when it loads the model in `dtype`."""
    patterns = model._get_dtype_plan(dtype) if isinstance(model, PreTrainedModel) else ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def to_checkpoint_layout(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` as `save_pretrained` would write them: in the checkpoint's layout, with tied weights once."""
    left_out = set(model.all_tied_weights_keys)
    left_out.update(model._keys_to_ignore_on_save or ())
    kept = {key: tensor for key, tensor in tensors.items() if key not in left_out}
    return revert_weight_conversion(model, kept)


def start_generation_inputs(model: Any, input_ids: Tensor, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a prompt's other `arguments` with the positions that `generate` would give the model."""
    if "position_ids" in arguments or "position_ids" not in inspect.signature(model.forward).parameters:
        return arguments
    return arguments | {"position_ids": model._prepare_position_ids_for_generation(input_ids, dict(arguments))}


def extend_generation_inputs(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` for one more token, as `generate` would extend the masks and the positions."""
    extended: dict[str, Any] = model._update_model_kwargs_for_generation(
        CausalLMOutputWithPast(), dict(arguments), False
    )
    return extended
