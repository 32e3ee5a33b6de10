"""What turns a task into one that predicts."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from raypipe.data.examples import Array, Example
from raypipe.data.files import DataKind
from raypipe.data.notes import Note
from raypipe.data.reader import RowReader
from raypipe.data.roles import Row
from raypipe.data.sources import DataSource
from raypipe.tasks.hub_task import EncodeOptions, HubTask

PredictionLine = dict[str, Any]
"""A line of predictions.jsonl, apart from `where`."""

_NO_INPUT = Note("Predicting null for {count} with no input, first {where}.", "row", is_warning=True)
_TRUNCATED = Note(
    "The maximum length cuts off the end of {count}, first {where}. To read more, raise data.eval_max_length.",
    "row",
    is_warning=True,
)


class ExampleResult(NamedTuple):
    """What the model made of one example."""

    metadata: dict[str, Any]
    output: Array
    """The generated tokens, or else the example's entry of `LossOutput.outputs`."""


class RowPredictor(HubTask):
    """Gives every row at least one example, so that the output has a line for each. It goes first among the bases.

    An example with a `label_count` of 0 stands for a row that the model is not run on.
    """

    data_kinds: ClassVar[Sequence[DataKind]] = (DataKind.ROWS,)

    def row_settings(self) -> dict[str, Any]:
        """Keep these examples apart from those of an evaluation on the same file."""
        return super().row_settings() | {"predicts": True}

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Read the rows without their labels."""
        return RowReader(self.config, self.row_formats, is_labelled=False).read_rows(source, remarks)

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the examples of `encode_input`, or one that stands for the row."""
        examples = list(self.encode_input(row, options))
        if not examples:
            options.notes.drop(_NO_INPUT, row.where)
            examples = [Example({}, length=1, target_count=1, token_count=1, label_count=0)]
        options.notes.add(_TRUNCATED, row.where, any(example.truncated for example in examples))
        for number, example in enumerate(examples):
            yield example._replace(metadata=(example.metadata or {}) | {"starts_row": number == 0})

    @abstractmethod
    def encode_input(self, row: Row, options: EncodeOptions) -> Iterable[Example]:
        """Return the examples that the model is run on for one row, or none if it has no usable input."""

    def starts_row(self, previous: dict[str, Any], metadata: dict[str, Any]) -> bool:
        """Return whether an example is the first of its row, given its metadata and that of the one before it."""
        return bool(metadata["starts_row"])

    @abstractmethod
    def make_line(self, results: Sequence[ExampleResult], tokenizer: Any) -> PredictionLine:
        """Return the line of one row, from the results of its examples. This runs on the driver."""


def make_input_example(input_ids: Array, truncated: bool = False) -> Example:
    """Return the example of a sequence of tokens."""
    length = len(input_ids)
    return Example({"input_ids": input_ids}, length, 1, length, label_count=1, truncated=truncated)
