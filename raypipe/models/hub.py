"""A Hugging Face model, in a folder or on the hub, as a `ModelSource`."""

import copy
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

from raypipe.errors import ConfigError
from raypipe.io.cache import FileManifest
from raypipe.messages import first_line
from raypipe.models.checkpoint_files import find_file, find_weight_files
from raypipe.models.position_interpolation import can_interpolate, interpolate_into, is_position_embedding
from raypipe.models.processor_files import find_chat_template, write_processor_files
from raypipe.models.quantized_checkpoints import SavedQuantization, find_quantized_keys, put_quantized_weights
from raypipe.models.saved_adapter import SavedAdapter
from raypipe.models.transformers_internals import initialize_weights, load_partially, to_checkpoint_layout
from raypipe.models.vocabulary import VocabularyGrowth, set_vocab_size
from raypipe.models.weight_specs import find_quantizable_layers
from raypipe.ops.randomness import derive_seed, isolated_rng
from raypipe.ops.weight_formats import WeightFormat
from raypipe.partition.image_features import add_image_features_unit

_MAX_POSITIONS_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


@dataclass(frozen=True)
class HubSource:
    """A model that `from_pretrained` can load. `find_model` makes one, and tasks adapt its config."""

    name: str
    """The hub id, or the absolute path of the folder."""
    config: Any
    """The model's transformers config."""
    model_class: Any
    """The transformers class that has the head for the task."""
    quantization: SavedQuantization | None = None
    """How the checkpoint is quantized, if it is. `config` says nothing of that."""
    manifest: FileManifest | None = None
    """The files that the stages read, once `pin_files` has fixed them."""
    weightless: bool = False
    """Whether to build the model from its config alone, which is enough to plan."""
    has_task_head: bool = False
    """Whether what lies outside the base model is made for the task, and so may differ in size from the checkpoint."""
    before_resizing: "HubSource | None" = None
    """The model as it is saved, if this one takes images of another size."""
    towers: tuple[str, ...] = ()
    """The parts for images or sound that the task does not reach. They are never loaded."""
    image_towers: tuple[str, ...] = ()
    """The parts for images, if the task does reach them."""
    processor_files: Mapping[str, str] = field(default_factory=dict)
    """The text of the processor's files, if the model has towers."""
    growth: VocabularyGrowth | None = None
    """How the vocabulary has grown, if it has. `config` has the new size."""
    trained_tokens: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The tokens whose rows are trained even in a frozen layer, by the name of that layer."""
    adapter: SavedAdapter | None = None
    """The adapter to start from. The other fields then describe its base."""
    generation_config: Any | None = None
    """What the model generates with, in the place of the checkpoint's own generation config."""

    @property
    def identity(self) -> Any:
        """Plain data that changes whenever the model's structure does."""
        adapter_settings = None if self.adapter is None else self.adapter.settings
        changes = (self.towers, self.image_towers, self.trained_tokens, adapter_settings)
        return self.model_class.__name__, self.config.to_json_string(use_diff=False), changes, transformers.__version__

    @property
    def pretrained_has_head(self) -> bool:
        """Whether the checkpoint was saved from `model_class`, and so has that class's head."""
        return self.model_class.__name__ in (self.config.architectures or ())

    @property
    def vocab_size(self) -> int:
        """The number of tokens that the model knows."""
        return int(self.config.get_text_config().vocab_size)

    @property
    def max_positions(self) -> int | None:
        """The number of positions in the model's config, or None if it sets no limit."""
        text_config = self.config.get_text_config()
        for key in _MAX_POSITIONS_KEYS:
            limit = getattr(text_config, key, None)
            if isinstance(limit, int) and limit > 0:
                return limit
        return None

    def usable_positions(self, model: nn.Module) -> int | None:
        """Return the length of the longest sequence that `model` takes, or None if it has no limit.

        RoBERTa and its relatives lose a few positions, since they start counting after the padding token's id.
        """
        if self.max_positions is None:
            return None
        offsets = []
        for name, module in model.named_modules():
            if name.endswith("embeddings.position_embeddings"):
                padding_idx = getattr(module, "padding_idx", None)
                if padding_idx is not None:
                    offsets.append(padding_idx + 1)
        return self.max_positions - max(offsets, default=0)

    def with_model_config(self, **changes: Any) -> "HubSource":
        """Return a copy of this source with some attributes of its transformers config changed."""
        config = copy.deepcopy(self.config)
        for key, value in changes.items():
            setattr(config, key, value)
        return replace(self, config=config)

    def with_labels(self, names: Iterable[str]) -> "HubSource":
        """Return a copy of this source that has these classes, in this order."""
        id2label = dict(enumerate(names))
        label2id = {name: index for index, name in id2label.items()}
        return self.with_model_config(id2label=id2label, label2id=label2id)

    def with_generation_config_of(self, skeleton: Any) -> "HubSource":
        """Return a copy of this source whose stages generate as `skeleton` does, whose stop tokens a task may set."""
        return replace(self, generation_config=getattr(skeleton, "generation_config", None))

    def build_on_meta(self, config: Any = None) -> Any:
        """Return the model on the meta device, from its own config or from `config`. No file is read."""
        try:
            with isolated_rng(), torch.device("meta"):
                return self.model_class(copy.deepcopy(config or self.config))
        except Exception as error:
            raise ConfigError(
                f"model={self.name} can't be built: {first_line(error)}. Check its config.json, and that the "
                "libraries it needs are installed."
            ) from error

    def for_image_size(self, size: int) -> "HubSource | None":
        """Return a copy of this source that interpolates its position embeddings to fit images of this size.

        Returns None if that is not possible, as when other weights depend on the size too.
        """
        if not hasattr(self.config, "image_size"):
            return None
        resized = self.with_model_config(image_size=size)
        if not can_interpolate(self.model_class, self.config, resized.config):
            return None
        return replace(resized, before_resizing=self)

    @property
    def location(self) -> str:
        """The hub id or the folder from which this machine loads the model."""
        if self.manifest is None:
            return self.name
        return str(self.manifest.local_folder)

    @property
    def stays_quantized(self) -> bool:
        """Whether bitsandbytes has quantized the checkpoint, whose weights are then held as they are."""
        return self.quantization is not None and self.quantization.form is not None

    @property
    def saved_dtype(self) -> torch.dtype | None:
        """The dtype of the checkpoint's weights, if its config names one."""
        dtype: torch.dtype | None = self.config.dtype or self.config.get_text_config().dtype
        return dtype

    def _find_folder(self) -> Path | None:
        """Return the folder on this machine that has the model's files, or None if they are not downloaded."""
        if os.path.isdir(self.location):
            return Path(self.location)
        config_path = try_to_load_from_cache(self.name, "config.json")
        return Path(config_path).parent if isinstance(config_path, str) else None

    def pin_files(self) -> "HubSource":
        """Return a copy of this source whose stages read this machine's files, and don't ask the hub again.

        Call this once the weights are downloaded.
        """
        folder = self._find_folder()
        if folder is None:
            return self
        paths = [*find_weight_files(folder), *folder.glob("*config.json"), *folder.glob("*.index.json")]
        file_names = [path.name for path in paths if path.is_file()]
        return replace(self, manifest=FileManifest.from_files(folder, file_names).with_file_times())

    def load(self, wanted: Collection[str] | None, seed: int) -> tuple[nn.Module, list[str]]:
        """Return the model with the `wanted` parameters, and the names of the weights that were drawn from `seed`."""
        model, missing = self._read_pretrained(wanted)
        for module in model.modules():
            # An old config can ask for gradient checkpointing. The `recompute` setting does that job here.
            if vars(module).get("gradient_checkpointing"):
                vars(module)["gradient_checkpointing"] = False
        for parameter in model.parameters():
            # This is how transformers leaves the parameters that it has read, even if the model built them frozen.
            parameter.requires_grad_(parameter.is_floating_point())

        interpolated = self._interpolate_position_embeddings(model, missing, seed)
        missing = [name for name in missing if name not in interpolated]
        initialize_weights(model, missing, partial(derive_seed, seed, "initialize"))

        if self.growth is not None:
            self.growth.apply(model)
        if self.adapter is not None:
            self.adapter.load_base_weights(model, self.growth)
            missing = sorted(set(missing).difference(self.adapter.whole_weights))
        if self.generation_config is not None:
            model.generation_config = copy.deepcopy(self.generation_config)
        if self.image_towers:
            add_image_features_unit(model)
        return model, missing

    def find_saved_formats(self, model: Any) -> dict[str, WeightFormat]:
        """Return the format of each weight of a loaded model that stays quantized as it is in the checkpoint."""
        if self.quantization is None or self.quantization.form is None:
            return {}
        folder = self._find_folder()
        if self.weightless or folder is None:
            names = find_quantizable_layers(model, self.quantization.settings.get("llm_int8_skip_modules"))
        else:
            names = list(find_quantized_keys(model, folder, self.name))
        # The loss takes the vocabulary projection as an ordinary matrix, and an adapter's own weights are not rounded.
        head_weight = getattr(model.get_output_embeddings(), "weight", None)
        replaced = () if self.adapter is None else self.adapter.whole_weights
        kept = [name for name in names if model.get_parameter(name) is not head_weight and name not in replaced]
        return dict.fromkeys(kept, self.quantization.form)

    def _read_pretrained(self, wanted: Collection[str] | None) -> tuple[nn.Module, list[str]]:
        try:
            if not wanted or self.weightless or not self.stays_quantized:
                return self._read_with_transformers(wanted)
            folder = self._find_folder()
            assert folder is not None  # the skeleton has been loaded before any weight is wanted
            all_keys = find_quantized_keys(self._read_with_transformers(())[0], folder, self.name)
            model, missing = self._read_with_transformers(set(wanted) - all_keys.keys())
            put_quantized_weights(model, folder, {name: key for name, key in all_keys.items() if name in wanted})
            return model, missing
        except (MemoryError, ConfigError):
            raise
        except Exception as error:
            raise ConfigError(
                f"The weights of model={self.name} can't be loaded: {first_line(error)}. "
                "Check that they are complete and match config.json."
            ) from error

    def _read_with_transformers(self, wanted: Collection[str] | None) -> tuple[nn.Module, list[str]]:
        config = copy.deepcopy(self.config)
        if self.growth is not None:
            set_vocab_size(config, self.growth.saved_size)
        if self.quantization is not None and not self.stays_quantized and not self.weightless:
            config.quantization_config = {**self.quantization.settings, "dequantize": True}
        return load_partially(
            self.model_class,
            None if self.weightless else self.location,
            wanted,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=self.has_task_head,
            # Kernels from the hub would be code fetched at run time, with numbers of its own.
            use_kernels=False,
        )

    def _interpolate_position_embeddings(self, model: nn.Module, missing: list[str], seed: int) -> set[str]:
        """Fill the `missing` position embeddings from those saved for another image size, and return their names."""
        names = [name for name in missing if is_position_embedding(name)]
        if self.before_resizing is None or not names:
            return set()
        saved_source = replace(self.before_resizing, manifest=self.manifest, weightless=self.weightless)
        saved_model, not_saved = saved_source.load(names, seed)
        interpolated = set(names) - set(not_saved)
        for name in interpolated:
            interpolate_into(model.get_parameter(name), saved_model.get_parameter(name))
        return interpolated

    def find_head_modules(self, model: Any) -> list[str]:
        """Return the names of the modules that belong to the task and not to the pretrained model."""
        if not self.has_task_head:
            return []
        candidates = dict(model.named_children())
        # The pooler counts as a head, because the checkpoint of a masked language model has none.
        candidates[f"{model.base_model_prefix}.pooler"] = getattr(model.base_model, "pooler", None)
        names = []
        for name, module in candidates.items():
            if isinstance(module, nn.Module) and module is not model.base_model and list(module.parameters()):
                names.append(name)
        return names

    def to_export_format(self, model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `tensors` as `save_pretrained` would write them."""
        return to_checkpoint_layout(model, tensors)

    def write_configs(self, skeleton: Any, folder: Path, dtype: torch.dtype) -> None:
        """Write config.json for weights of `dtype` to `folder`, and generation_config.json if the model generates."""
        config = copy.deepcopy(skeleton.config)
        config.architectures = [type(skeleton).__name__]
        _set_dtype(config, dtype)
        config.save_pretrained(folder)
        write_generation_config(skeleton, folder)

    def write_processor_files(self, tokenizer: Any | None, folder: Path) -> None:
        """Write the processor's files. If the run gave `tokenizer` another chat template, the processor takes it."""
        if not self.processor_files:
            return
        saved_tokenizer = self._load_tokenizer_from(self.name)
        is_unchanged = getattr(tokenizer, "chat_template", None) == getattr(saved_tokenizer, "chat_template", None)
        write_processor_files(self.processor_files, folder, keep_template=is_unchanged)

    def load_tokenizer(self) -> Any | None:
        """Load the tokenizer of the adapter or else of the model, or return None if they come without one."""
        if self.adapter is not None and find_file(self.adapter.name, "tokenizer_config.json"):
            return self._load_tokenizer_from(self.adapter.name)
        return self._load_tokenizer_from(self.name)

    def _load_tokenizer_from(self, name: str) -> Any | None:
        # An adapter's folder has no config.json, from which transformers would tell the tokenizer's class.
        options = {} if name == self.name else {"config": self.config}
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
        except Exception:  # each class of tokenizer fails in its own way when its files are absent
            return None
        # Without their files, some classes load with nothing but their special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            return None
        if not tokenizer.chat_template:
            tokenizer.chat_template = find_chat_template(self.processor_files)
        return tokenizer


def write_generation_config(skeleton: Any, folder: Path) -> None:
    """Write generation_config.json to `folder`, if the model can generate."""
    if skeleton.can_generate():
        # `save_pretrained` would refuse settings that transformers merely warned of when it loaded them.
        skeleton.generation_config.to_json_file(folder / "generation_config.json")


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for key in config.sub_configs:
        if isinstance(getattr(config, key, None), transformers.PreTrainedConfig):
            _set_dtype(getattr(config, key), dtype)
