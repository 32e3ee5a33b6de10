"""A model's inputs from its processor, also on a stage that does not see the pixels.

A stage that reads the pixels calls the processor on the whole micro-batch, as a plain loop would. Any other stage gets
the same inputs from what was kept of each row, with ghosts for the pixels. A few probes show how the processor joins
rows. If it has a way that is not known here, every stage calls it.
"""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raypipe.data.examples import Array
from raypipe.errors import RunError
from raypipe.partition.ghost import Ghost

Images = Sequence[Image.Image]
_MAX_SMALL_NUMEL = 256
_MAIN_INPUTS = ("input_ids", "attention_mask")
_TOKENIZER_LOCK = threading.Lock()
"""A tokenizer fails if one thread changes its padding while another uses it, as stages in one process might."""


class InputKind(Enum):
    """How one of a micro-batch's inputs follows from those of its rows."""

    PER_TOKEN = auto()
    """It has a number for each token, and is padded with zeros."""
    SMALL = auto()
    """The rows' tensors are joined along their first axis, and padded with zeros along the others."""
    LARGE = auto()
    """Likewise, but only its shape is kept."""
    LARGE_BY_ROW = auto()
    """Only its shape is kept. Its first axis has an entry for every row, with or without images."""
    UNKNOWN = auto()


class ProcessedRow(NamedTuple):
    """One row, with what was kept of the processor's output for it."""

    text: str
    """The rendered chat, with a placeholder for each image."""
    load_images: Callable[[], Images]
    input_ids: Array
    """The expanded tokens. They may end before the text does, or in a dummy row go on after it."""
    kept: Mapping[str, Array]
    """The values or the shape of each other input, by name."""
    image_tokens: int = 0
    """How many tokens its images became, if the processor has just been called."""


@dataclass(frozen=True)
class InputBuilder:
    """Calls a processor, and knows how it joins rows."""

    processor: Any
    takes_text: bool = True
    """Whether the processor takes rows without images, also beside rows that have some."""
    takes_nested_lists: bool = True
    """Whether it takes a list of images for each row, and not one list for all."""
    kinds: Mapping[str, InputKind] = field(default_factory=dict)
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    token_inputs: Collection[str] = ()
    """The inputs whose first two axes are the row and the token."""

    @staticmethod
    def probe(processor: Any, rows: Sequence[tuple[str, Images]]) -> "InputBuilder":
        """Return the builder for a processor. `rows` are one with an image, one with none, and one with two."""
        one, none, two = rows
        attempts = [([one, none, two], True), ([one, none, two], False), ([one, none, one], True), ([one, two], True)]
        for attempt, is_nested in attempts:
            builder = InputBuilder(processor, takes_text=len(attempt) == len(rows), takes_nested_lists=is_nested)
            with suppress(Exception):  # each processor refuses in its own way
                builder = builder._with_kinds(attempt)
                if builder.takes_text:  # some lose a row without images if it is the last
                    processed = [builder.process_row(*row) for row in (one, none)]
                    builder.build(processed, pad_id=0, unused=())
                return builder
        return InputBuilder(processor, takes_text=False)._with_kinds([one, one])

    @property
    def large_inputs(self) -> tuple[str, ...]:
        """The inputs that only the processor gives, and that a stage which does not read them can do without."""
        return tuple(name for name, kind in self.kinds.items() if kind in (InputKind.LARGE, InputKind.LARGE_BY_ROW))

    def process_row(self, text: str, images: Images) -> ProcessedRow:
        """Return a row's tokens, and what a stage without its pixels needs."""
        row = self._keep(text, images, self._call([(text, images)]))
        if not images:
            return row
        plain_ids = self.processor.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return row._replace(image_tokens=max(len(row.input_ids) - len(plain_ids), 0) + len(images))

    def build(self, rows: Sequence[ProcessedRow], pad_id: int, unused: Collection[str]) -> dict[str, Any]:
        """Return the inputs for `rows`, padded on the right. The `large_inputs` that are `unused` may be ghosts."""
        width = max(len(row.input_ids) for row in rows)
        inputs: dict[str, Any] = {
            "input_ids": _join([row.input_ids[None] for row in rows], pad_id).long(),
            "attention_mask": _join([np.ones((1, len(row.input_ids)), np.int64) for row in rows]),
        }
        for name, kind in self.kinds.items():
            if kind is not InputKind.UNKNOWN and any(name in row.kept for row in rows):
                inputs[name] = self._rebuild(name, rows, width)
        has_needed_ghost = any(isinstance(tensor, Ghost) and name not in unused for name, tensor in inputs.items())
        if not has_needed_ghost and InputKind.UNKNOWN not in self.kinds.values():
            return inputs

        outputs = self._call([(row.text, row.load_images()) for row in rows])
        self._check_agreement(rows, inputs, outputs)
        for name, value in outputs.items():
            if name not in _MAIN_INPUTS and self.kinds.get(name) is not InputKind.PER_TOKEN:
                inputs[name] = _fit_width(value, width) if name in self.token_inputs else value
        return inputs

    def _call(self, rows: Sequence[tuple[str, Images]]) -> dict[str, Any]:
        texts = [text for text, _ in rows]
        options: dict[str, Any] = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        start_token = self.processor.tokenizer.bos_token
        if start_token and texts[0].startswith(start_token):  # as in the processor's own `apply_chat_template`
            options["add_special_tokens"] = False
        all_images = [image for _, images in rows for image in images]
        if all_images:
            options["images"] = [list(images) for _, images in rows] if self.takes_nested_lists else all_images
        with _TOKENIZER_LOCK:
            outputs = self.processor(text=texts, **options)
        return {name: _widen(value) for name, value in outputs.items() if value is not None}

    def _keep(self, text: str, images: Images, outputs: Mapping[str, Any]) -> ProcessedRow:
        kept = {}
        for name, value in outputs.items():
            if name in self.large_inputs:
                kept[name] = np.array(value.shape)
            elif self.kinds.get(name) in (InputKind.PER_TOKEN, InputKind.SMALL):
                kept[name] = value.contiguous().numpy()
        return ProcessedRow(text, lambda: images, outputs["input_ids"][0].numpy(), kept)

    def _rebuild(self, name: str, rows: Sequence[ProcessedRow], width: int) -> Tensor:
        """Return one input from what was kept of the rows."""
        kind = self.kinds[name]
        if kind is InputKind.PER_TOKEN:
            tensor = torch.zeros(len(rows), width, dtype=self.dtypes[name])
            for index, row in enumerate(rows):
                values = row.kept[name][0, : len(row.input_ids)] if name in row.kept else ()
                tensor[index, : len(values)] = torch.tensor(values)
            return tensor
        parts = [row.kept[name] for row in rows if name in row.kept]
        if kind is InputKind.SMALL:
            return _join(parts)
        first_size = len(rows) if kind is InputKind.LARGE_BY_ROW else sum(shape[0] for shape in parts)
        other_sizes = np.max(parts, axis=0)[1:].tolist()
        return Ghost((int(first_size), *other_sizes), self.dtypes[name], torch.device("cpu"))

    def _with_kinds(self, rows: Sequence[tuple[str, Images]]) -> "InputBuilder":
        """Return a copy that knows the kind of each input: the first that gives what the processor does for `rows`."""
        single_outputs = [self._call([row]) for row in rows]
        outputs = self._call(rows)
        batch_shape = outputs["input_ids"].shape
        tensors = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
        dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        token_inputs = [name for name, tensor in tensors.items() if tensor.shape[:2] == batch_shape]

        def is_kind(name: str, kind: InputKind) -> bool:
            builder = replace(self, kinds={name: kind}, dtypes=dtypes)
            kept = [builder._keep(*row, single) for row, single in zip(rows, single_outputs, strict=True)]
            try:
                return _agrees(builder._rebuild(name, kept, batch_shape[1]), tensors[name])
            except (ValueError, IndexError, RuntimeError):  # the rows' tensors have other axes
                return False

        kinds = {}
        for name in [name for name in outputs if name not in _MAIN_INPUTS]:
            candidates = _list_candidates(outputs[name], name in token_inputs)
            kinds[name] = next((kind for kind in candidates if is_kind(name, kind)), InputKind.UNKNOWN)
        return replace(self, kinds=kinds, dtypes=dtypes, token_inputs=token_inputs)

    def _check_agreement(
        self, rows: Sequence[ProcessedRow], inputs: Mapping[str, Any], outputs: Mapping[str, Any]
    ) -> None:
        """Raise an error unless the stages that don't call the processor have the inputs that it gives."""
        differing = [name for name in inputs if name not in self.token_inputs]
        differing = [name for name in differing if name not in outputs or not _agrees(inputs[name], outputs[name])]
        for row, ids, mask in zip(rows, outputs["input_ids"], outputs["attention_mask"], strict=True):
            length = min(len(row.input_ids), int(mask.sum()))
            if not np.array_equal(row.input_ids[:length], ids[:length]):
                differing.append("input_ids")
        if differing:
            raise RunError(
                f"{type(self.processor).__name__} gives other {differing[0]} for a batch than for each of its rows. "
                "Set agg equal to batch, so that each micro-batch is one row."
            )


def _widen(value: Any) -> Any:
    """Return a tensor of 16-bit floats, as Llama 4's pixels are, in the type of the layers that read it."""
    is_narrow = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if is_narrow else value


def _list_candidates(value: Any, is_by_token: bool) -> list[InputKind]:
    if not isinstance(value, Tensor) or value.ndim == 0:
        return []
    if is_by_token:
        return [InputKind.PER_TOKEN] if value.ndim == 2 else []
    is_small = value.numel() <= _MAX_SMALL_NUMEL
    return [InputKind.SMALL] * is_small + [InputKind.LARGE, InputKind.LARGE_BY_ROW]


def _agrees(rebuilt: Tensor, actual: Tensor) -> bool:
    return rebuilt.shape == actual.shape and (isinstance(rebuilt, Ghost) or torch.equal(rebuilt, actual))


def _join(arrays: Sequence[Array], pad_value: int = 0) -> Tensor:
    """Join arrays along their first axis, and pad the others at their ends."""
    shape = np.max([array.shape for array in arrays], axis=0)
    padded = []
    for array in arrays:
        padding = [(0, 0), *((0, missing) for missing in (shape - array.shape)[1:])]
        padded.append(np.pad(array, padding, constant_values=pad_value))
    return torch.from_numpy(np.concatenate(padded))


def _fit_width(tensor: Tensor, width: int) -> Tensor:
    """Cut the tokens' axis to `width`, or extend it with its last entry."""
    return tensor[:, torch.arange(width).clamp(max=tensor.shape[1] - 1)]
