"""What the tasks share in which an encoder-decoder restores text that was spoiled anew for each epoch."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from raypipe.config import Config
from raypipe.data.cells import as_text
from raypipe.data.roles import Row, RowFormat
from raypipe.data.rows import Array, Example, ExampleTable
from raypipe.tasks.base import CollateOptions
from raypipe.tasks.encoder_decoder import EncoderDecoder
from raypipe.tasks.hub_task import Columns, EncodeOptions, TaskInputs
from raypipe.tasks.language_model import TEXT_ROLE, special_frame


class Corruption(EncoderDecoder):
    row_formats = (RowFormat.of("input_ids"), RowFormat.of(TEXT_ROLE))
    columns = {"input_ids": np.int32}  # noqa: RUF012

    def __init__(self, config: Config, materials: TaskInputs) -> None:
        super().__init__(config, materials)
        self.before, self.after = special_frame(self.require_tokenizer(materials.processor))

    @abstractmethod
    def sizes(self, count: int) -> tuple[int, int]:
        """For `count` tokens of text, the most that the source has, and what the target has."""

    @abstractmethod
    def corrupt(self, tokens: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """The source and the target, without the special tokens around them."""

    def block_length(self, max_length: int) -> int:
        """The most text for which both sides fit."""
        room = max_length - len(self.before) - len(self.after)
        return max(2, bisect_right(range(2 * room), room, key=lambda count: max(self.sizes(max(count, 2)))) - 1)

    def examples(self, row: Row, reading: EncodeOptions) -> Iterator[Example]:
        if "text" in row.values:
            text = as_text(row.values["text"], row.where, "text")
            ids = self.require_tokenizer(reading.tokenizer)(text, add_special_tokens=False, verbose=False)["input_ids"]
            row = Row(row.where, {"input_ids": ids if text.strip() else []})
        tokens = self.read_aligned(row)["input_ids"]
        tokens = tokens[~np.isin(tokens, [*self.before, *self.after, self.pad_id])]
        kept = tokens[: reading.max_length and self.block_length(reading.max_length)]
        if (example := self.block(kept, reading)) and (whole := self.block(tokens, reading)):
            yield example._replace(truncated=len(kept) < len(tokens), untruncated=(whole.length, whole.targets))

    def block(self, tokens: Array, reading: EncodeOptions) -> Example | None:
        if len(tokens) < 2:
            return None
        length, targets = (each + len(self.before) + len(self.after) for each in self.sizes(len(tokens)))
        self.shifted(tokens[:1])  # or only a stage would find that the decoder's start is unknown
        return Example({"input_ids": tokens}, length, targets, length + targets, targets)

    def sequence(self, rows: ExampleTable, index: int, request: CollateOptions) -> Columns:
        sides = self.corrupt(rows.row(index, self.columns)["input_ids"], self.random(index, request))
        source, target = (np.concatenate([self.before, each, self.after]).astype(np.int64) for each in sides)
        return {"input_ids": source, "decoder_input_ids": self.shifted(target), "labels": target}
