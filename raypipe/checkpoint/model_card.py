"""The README.md of an export, which the Hugging Face hub shows as its model card.

A card is meant to be published, so it names a local file or folder by its last part alone, and has no times.
"""

import os
import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import yaml

from raypipe.config import Config, Trait, json_settings, keys_with
from raypipe.config.keys import default_settings, nest
from raypipe.io.storage import is_uri
from raypipe.results.best_step import rank_steps
from raypipe.results.tables import RunTables, extract_metrics
from raypipe.version import VERSION

_ALWAYS_SHOWN = ("batch", "optimizer.name", "optimizer.lr", "seed")
_LOCATION_KEYS = ("model", "data.train", "data.eval", "data.chat_template", "data.image_folder")
_PIPELINE_TAGS = {
    **dict.fromkeys(("causal_lm", "dpo", "orpo", "kto"), "text-generation"),
    **dict.fromkeys(("classification", "multi_label", "regression", "reward"), "text-classification"),
    "token_classification": "token-classification",
    "masked_lm": "fill-mask",
    "question_answering": "question-answering",
    "image_classification": "image-classification",
    "image_text_to_text": "image-text-to-text",
}


@dataclass(frozen=True)
class ModelCard:
    """What is known of the weights of one step of a run."""

    config: Config
    tables: RunTables
    step: int

    def render(self, base_model: str, is_adapter: bool) -> str:
        """Return the card of a model or of an adapter. `base_model` is what was fine-tuned, under any adapter."""
        config = self.config
        base_name = _shorten(base_model)
        header: dict[str, Any] = {
            "library_name": "peft" if is_adapter else "transformers",
            "tags": ["raypipe", config.task],
        }
        if base_name == base_model and not base_model.startswith("<"):  # the hub takes only its own ids
            header["base_model"] = base_model
        if config.task in _PIPELINE_TAGS:
            header["pipeline_tag"] = _PIPELINE_TAGS[config.task]

        if is_adapter:
            kind = f"A LoRA adapter for {_as_code(base_name)}, trained"
        else:
            kind = f"{_as_code(base_name)}, fine-tuned{' with LoRA and merged,' if config.lora else ''}"
        chosen = ""
        if self.step == self.tables.best_step and config.best_metric:
            chosen = f", which had the best {_as_code(config.best_metric)}"
            if rank_steps(self.tables, config)[:1] != [self.step]:
                chosen += " of the saved steps"
        parts = [
            f"---\n{_to_yaml(header)}---",
            f"# {'Adapter' if is_adapter else 'Fine-tuned model'}",
            f"{kind} on the task `{config.task}` by raypipe {VERSION}.",
            f"These are the weights of step {self.step}{chosen}.",
            "## Scores",
            self._describe_scores(),
            "## Settings",
            "Any other setting that affects the weights had its default.",
            _as_code_block(_to_yaml(nest(self._list_settings()))),
        ]
        return "\n\n".join(parts) + "\n"

    def _describe_scores(self) -> str:
        lines = []
        for row in self.tables.evals:
            if row["step"] == self.step:
                lines += [
                    f"| {_as_code(row['set'])} | {_as_code(name)} | {value:.5g} |"
                    for name, value in extract_metrics(row).items()
                ]
        if not lines:
            return "This step was not evaluated."
        return "\n".join(["| Set | Metric | Value |", "| --- | --- | --- |", *lines])

    def _list_settings(self) -> dict[str, Any]:
        settings = {}
        for key, value in json_settings(self.config).items():
            is_chosen = value not in (None, default_settings()[key]) and key not in keys_with(Trait.OPERATIONAL)
            if is_chosen or key in _ALWAYS_SHOWN:
                settings[key] = _shorten_all(key, value) if key in _LOCATION_KEYS else value
        return settings


def _shorten_all(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_shorten, value))
    if isinstance(value, dict) and key == "data.train":  # two sources may have the same name
        return [{_shorten(location): weight} for location, weight in value.items()]
    if isinstance(value, dict):
        return {name: _shorten(location) for name, location in value.items()}
    return _shorten(value)


def _shorten(location: str) -> str:
    """Return a hub id as it is, and a path or a URI without its folders or its query."""
    if is_uri(location):
        return PurePath(location.partition("?")[0]).name
    path = PurePath(location)
    if not os.path.isabs(location):
        return location
    return f"{path.parent.name}/{path.name}" if path.name in ("model", "adapter") else path.name


def _to_yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _make_fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def _as_code(text: str) -> str:
    """Return text that Markdown shows as it is, on one line."""
    fence = _make_fence(text, 1)
    padding = " " * ("`" in text)
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def _as_code_block(text: str) -> str:
    fence = _make_fence(text, 3)
    return f"{fence}yaml\n{text}{fence}"
