"""Made-up rows with images, for the probes of a processor, the dry run and the planner."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
from PIL import Image

from raypipe.data.batching import BatchShape, RowImages
from raypipe.data.examples import Array
from raypipe.tasks.chat.conversation import IMAGE, Conversation
from raypipe.tasks.chat.template import PROBE_QUESTION, ChatTemplate
from raypipe.tasks.images.inputs import Images, InputBuilder, ProcessedRow

Size = tuple[int, int]
PROBE_SIZES = ((120, 80), (64, 96))
"""A wide image and a tall one, which many processors divide into other numbers of tiles or patches."""
_MIN_FILLER_TOKENS = 8


def make_chat(template: ChatTemplate, sizes: Sequence[Size]) -> tuple[str, Images]:
    """Return the prompt of a short question about images of these sizes, and those images."""
    question = replace(PROBE_QUESTION, content=f"{IMAGE}a" * len(sizes) or "a")
    images = [Image.new("RGB", size, (200, size[0] % 256, size[1] % 256)) for size in sizes]
    return template.render(Conversation((question,)), add_generation_prompt=True), images


@dataclass(frozen=True)
class DummyRows:
    """Makes rows of any shape: a question about some images, followed by random tokens."""

    builder: InputBuilder
    template: ChatTemplate
    probe_images: tuple[RowImages, ...]
    """The images of the rows of a shape that names none."""
    text_length: int
    """The tokens that a row needs beside those of its images."""
    filler_ids: Array
    """Tokens that mean nothing special to the model. Nor does the one after each."""

    @staticmethod
    def probe(builder: InputBuilder, template: ChatTemplate, vocab_size: int) -> "DummyRows":
        """Find out how many tokens the probes take."""
        tokenizer: Any = template.tokenizer
        text, _ = make_chat(template, ())
        text_length = len(tokenizer(text, add_special_tokens=False)["input_ids"])
        probe_images = []
        for size in PROBE_SIZES:
            row = builder.process_row(*make_chat(template, [size]))
            probe_images.append(RowImages(row.image_tokens, (size,)))
        ids = np.arange(vocab_size // 4, vocab_size // 2)
        special_ids = np.array(list(tokenizer.added_tokens_decoder))
        filler_ids = ids[~np.isin(ids, special_ids) & ~np.isin(ids + 1, special_ids)][:4096]
        images = tuple(sorted(probe_images, reverse=True))
        return DummyRows(builder, template, images, text_length + _MIN_FILLER_TOKENS, filler_ids)

    def complete_shape(self, shape: BatchShape) -> BatchShape:
        """Return the shape that the rows for `shape` have. It has images, and is long enough for them."""
        images = shape.images or self.probe_images
        if not self.builder.takes_text:
            images = tuple(sorted(islice(cycle(images), shape.rows), reverse=True))
        return shape._replace(length=max(shape.length, images[0].tokens + self.text_length), images=images)

    def make_rows(self, sizes_by_row: Sequence[Sequence[Size]], length: int) -> tuple[list[ProcessedRow], int]:
        """Return rows of one length, which is `length` if they fit, and how many random tokens all of them end in."""
        distinct = {tuple(sizes) for sizes in sizes_by_row}
        prompts = {sizes: self.builder.process_row(*make_chat(self.template, sizes)) for sizes in distinct}
        longest_prompt = max(len(prompt.input_ids) for prompt in prompts.values())
        length = max(length, longest_prompt + _MIN_FILLER_TOKENS)
        rng = np.random.default_rng(0)
        rows = []
        for sizes in sizes_by_row:
            prompt = prompts[tuple(sizes)]
            filler = rng.choice(self.filler_ids, length - len(prompt.input_ids))
            rows.append(prompt._replace(input_ids=np.append(prompt.input_ids, filler)))
        return rows, length - longest_prompt
