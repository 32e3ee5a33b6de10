"""Finding a model in a folder or on the hub, and reading its config and tokenizer."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import try_to_load_from_cache

from raypipe.errors import ConfigError, first_line


@dataclass(frozen=True)
class ModelSource:
    name: str
    """The hub id or the absolute folder."""
    config: Any
    model_class: Any
    snapshot: str | None = None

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

    @property
    def location(self) -> str:
        """Where this machine loads it from."""
        return self.snapshot if self.snapshot and os.path.isdir(self.snapshot) else self.name

    def pinned(self) -> "ModelSource":
        """Call this once the weights are downloaded. Stages then read that very copy, and don't ask the hub again."""
        config = None if os.path.isdir(self.name) else try_to_load_from_cache(self.name, "config.json")
        return replace(self, snapshot=os.path.dirname(config)) if isinstance(config, str) else self

    def tokenizer(self) -> Any | None:
        """The model's tokenizer, or None if it comes without one."""
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except Exception:  # each kind of tokenizer fails in its own way when its files are absent
            return None
        # Without files, some kinds come up with nothing but their special tokens.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def find_model(name: str, classes: Any, task: str) -> ModelSource:
    """`classes` is the mapping of transformers from a config's type to the model class for `task`."""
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
        raise ConfigError(
            f"model={name} is a {config.model_type} model, which transformers does not offer for task={task}. "
            "Choose another model."
        )
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"model={name} is quantized, so its weights can't be trained. Name the unquantized model.")
    return ModelSource(name, config, classes[type(config)])
