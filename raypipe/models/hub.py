"""A Hugging Face model, in a folder or on the hub."""

import copy
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

from raypipe.errors import ConfigError
from raypipe.io.digests import fingerprint, sampled_digest
from raypipe.io.manifest import FileManifest
from raypipe.messages import first_line
from raypipe.models import position_interpolation, transformers_internals
from raypipe.ops.randomness import derive_seed

# Kernels from the hub would be code fetched at run time, with numbers of its own.
_OPTIONS = {"dtype": torch.float32, "use_kernels": False}
_WEIGHT_FILES = [
    f"{name}{index}" for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
]
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors")


@dataclass(frozen=True)
class HubSource:
    name: str
    """The hub id or the absolute folder."""
    config: Any
    model_class: Any
    manifest: FileManifest | None = None
    weightless: bool = False
    """Build it from the config alone, which is enough to plan."""
    has_task_head: bool = False
    """Whether what lies outside its base model is made for the task, and may change its size."""
    origin: "HubSource | None" = None
    """The model as it is saved, if this one takes pictures of another size."""

    @property
    def identity(self) -> Any:
        return self.model_class.__name__, self.config.to_json_string(use_diff=False), transformers.__version__

    @property
    def is_as_saved(self) -> bool:
        """Whether its checkpoint was saved from this class, and so has its head."""
        return self.model_class.__name__ in (self.config.architectures or ())

    def with_settings(self, **changes: Any) -> "HubSource":
        config = copy.deepcopy(self.config)
        for key, value in changes.items():
            setattr(config, key, value)
        return replace(self, config=config)

    def with_labels(self, names: Iterable[str]) -> "HubSource":
        by_index = dict(enumerate(names))
        return self.with_settings(id2label=by_index, label2id={name: index for index, name in by_index.items()})

    def for_image_size(self, size: int) -> "HubSource | None":
        """With its position embeddings stretched to fit. None if other weights depend on the size too."""
        resized = self.with_settings(image_size=size)
        fits = hasattr(self.config, "image_size") and position_interpolation.is_possible(
            self.model_class, self.config, resized.config
        )
        return replace(resized, origin=self) if fits else None

    @property
    def weights_at_hand(self) -> bool:
        if os.path.isdir(self.name):
            return any(Path(self.name, file).exists() for file in _WEIGHT_FILES)
        return any(isinstance(try_to_load_from_cache(self.name, file), str) for file in _WEIGHT_FILES)

    def content(self) -> str:
        """Changes with the weights. They must have been downloaded."""
        folder = Path(self.location)
        files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
        return fingerprint([sampled_digest(path) for path in files])

    @property
    def vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @property
    def positions(self) -> int | None:
        """The longest row that the model takes, if it has a limit."""
        text = self.config.get_text_config()
        limits = (
            getattr(text, key, None) for key in ("max_position_embeddings", "max_target_positions", "max_seq_len")
        )
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    def usable_positions(self, model: nn.Module) -> int | None:
        """RoBERTa and its kin count positions from behind the padding token's id."""
        tables = (each for name, each in model.named_modules() if name.endswith("embeddings.position_embeddings"))
        unused = max(
            (each.padding_idx + 1 for each in tables if getattr(each, "padding_idx", None) is not None), default=0
        )
        return self.positions and self.positions - unused

    @property
    def location(self) -> str:
        """Where this machine loads it from."""
        return self.name if self.manifest is None else str(self.manifest.local_folder)

    def pinned(self) -> "HubSource":
        """Call this once the weights are downloaded. Stages then read that very copy, and don't ask the hub again."""
        is_local = os.path.isdir(self.name)
        config = (
            os.path.join(self.name, "config.json") if is_local else try_to_load_from_cache(self.name, "config.json")
        )
        if not isinstance(config, str):
            return self
        folder = Path(config).parent
        weights = next(filter(None, ([*folder.glob(each)] for each in _WEIGHT_PATTERNS)), [])
        files = [*weights, *folder.glob("*config.json"), *folder.glob("*.index.json")]
        return replace(self, manifest=FileManifest.of(folder, (each.name for each in files if each.is_file())))

    def load(self, wanted: Collection[str] | None, seed: int) -> tuple[nn.Module, list[str]]:
        options = _OPTIONS | {"config": copy.deepcopy(self.config), "ignore_mismatched_sizes": self.has_task_head}
        try:
            location = None if self.weightless else self.location
            model, missing = transformers_internals.load_only(self.model_class, location, wanted, **options)
        except MemoryError:
            raise
        except Exception as error:
            raise ConfigError(
                f"The weights of model={self.name} can't be loaded: {first_line(error)}. "
                "Check that they are complete and match config.json."
            ) from error
        for module in model.modules():
            if vars(module).get("gradient_checkpointing"):  # an old config can ask for it; `recompute` does its job
                vars(module)["gradient_checkpointing"] = False
        for parameter in model.parameters():  # as transformers leaves those that it has read, even if built frozen
            parameter.requires_grad_(parameter.is_floating_point())
        if self.origin is not None and (grids := [key for key in missing if position_interpolation.is_grid(key)]):
            saved, absent = replace(self.origin, manifest=self.manifest, weightless=self.weightless).load(grids, seed)
            for key in set(grids) - set(absent):
                position_interpolation.fill(model.get_parameter(key), saved.get_parameter(key))
                missing.remove(key)
        transformers_internals.initialize(model, missing, lambda module: derive_seed(seed, "initialize", module))
        return model, missing

    def heads(self, model: Any) -> list[str]:
        if not self.has_task_head:
            return []
        # The checkpoint of a masked language model has no pooler.
        pooler = getattr(model.base_model, "pooler", None)
        modules = [*model.named_children(), (f"{model.base_model_prefix}.pooler", pooler)]
        return [
            name
            for name, module in modules
            if isinstance(module, nn.Module) and module is not model.base_model and [*module.parameters()]
        ]

    def as_saved(self, model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return transformers_internals.as_saved(model, tensors)

    def write_configs(self, skeleton: Any, folder: Path) -> None:
        config = copy.deepcopy(skeleton.config)
        config.architectures = [type(skeleton).__name__]
        config.save_pretrained(folder)
        if skeleton.can_generate():
            # Not `save_pretrained`, which refuses settings that it merely warned of when loading them.
            skeleton.generation_config.to_json_file(folder / "generation_config.json")

    def tokenizer(self) -> Any | None:
        """The model's tokenizer, or None if it comes without one."""
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except Exception:  # each kind of tokenizer fails in its own way when its files are absent
            return None
        # Without files, some kinds come up with nothing but their special tokens.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def find_model(name: str, classes: Any, task: str, others: Mapping[str, Any] | None = None) -> HubSource:
    """`classes` is the mapping of transformers from a config's type to the model class for `task`.

    `others` has the same for other tasks, to suggest them.
    """
    if os.path.isdir(name) and not Path(name, "config.json").is_file():
        raise ConfigError(f"model={name} has no config.json. Name a folder written by save_pretrained, or a hub id.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        if os.path.isdir(name) or not isinstance(error, OSError):
            raise ConfigError(
                f"model={name} can't be used: {first_line(error)}. Name a model that transformers "
                f"{transformers.__version__} loads without custom code."
            ) from None
        raise ConfigError(
            f"model={name} is not a folder, and was not found on the Hugging Face hub or in its cache. Check the "
            "spelling and the network; for a private or gated model, run `hf auth login`."
        ) from None
    if type(config) not in classes:
        suited = [other for other, mapping in (others or {}).items() if type(config) in mapping]
        raise ConfigError(
            f"model={name} is a {config.model_type} model, which transformers does not offer for task={task}. "
            f"Choose another model{', or task=' * bool(suited)}{' or '.join(suited)}."
        )
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"model={name} is quantized, so its weights can't be trained. Name the unquantized model.")
    found = classes[type(config)]
    return HubSource(name, config, found[0] if isinstance(found, tuple) else found)
