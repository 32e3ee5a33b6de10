"""What all tasks on a Hugging Face model share: they read a user's rows, and may fit the model to them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from raypipe.config import Config
from raypipe.data.batching import BatchShape
from raypipe.data.files import DataKind
from raypipe.data.reader import RowReader
from raypipe.data.roles import Row, RowFormat
from raypipe.data.rows import Array, Example, ExampleTable
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores

Columns = dict[str, Any]
"""One example's arrays, by name."""


class TaskInputs(NamedTuple):
    """What a task is made from. It keeps only the model, since it travels to every stage."""

    model: HubSource
    processor: Any | None
    """The tokenizer, or the image processor."""
    source: DataSource | None
    """The training data, or else the first evaluation set."""
    will_train: bool


class EncodeOptions(NamedTuple):
    """How one split is turned into examples."""

    tokenizer: Any | None
    max_length: int | None
    is_training: bool


class HubTask(ABC):
    model_classes: ClassVar[Any]
    """The mapping of transformers from a config's type to the model class."""
    row_formats: ClassVar[Sequence[RowFormat]]
    """How a user's rows may look."""
    columns: ClassVar[Mapping[str, Any]]
    """Those of prepared rows, with their types."""
    data_kinds: ClassVar[Sequence[DataKind]] = (DataKind.ROWS,)
    task_settings: ClassVar[Sequence[str]] = ()
    """The settings that it heeds, of those that some tasks don't."""
    lazy_logits = False
    causal_input: str | None = None
    peft_type: str | None = None
    large_inputs: tuple[str, ...] = ()
    classifies = False
    fixed_length: int | None = None
    """What each example counts for as tokens, if they are all alike."""

    def __init__(self, config: Config, materials: TaskInputs) -> None:
        self.config, self.model, self.label_smoothing = config, materials.model, config.label_smoothing

    @staticmethod
    def processor(model: HubSource, config: Config) -> Any | None:
        return model.tokenizer()

    def inspect_model(self, skeleton: Any) -> None:  # noqa: B027
        """Learn what only the built model can tell."""

    def default_length(self, positions: int | None, is_running_text: bool) -> int | None:
        """The value of `data.max_length` if the user gives none."""
        return positions

    def assumed_targets(self, length: int) -> int:
        """The labels of a full row, for planning without data."""
        return 1

    def cache_key(self) -> Any:
        """All that shapes the examples as plain data, besides the settings and the tokenizer. None forbids caching."""
        return []

    def referenced(self, source: DataSource) -> Any:
        """A fingerprint of any files that the rows only name."""
        return None

    def rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        return RowReader(self.config, self.row_formats).rows(source, remarks)

    @abstractmethod
    def examples(self, row: Row, reading: EncodeOptions) -> Iterable[Example]:
        """Check and tokenize. A row that lacks its input or its label gives none."""

    @abstractmethod
    def collate(self, rows: ExampleTable, indices: Array, request: CollateOptions) -> MicroBatch: ...

    @abstractmethod
    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch: ...

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        return None

    def prediction(self, output: Any) -> Any:
        return output["logits"]

    @abstractmethod
    def loss(self, prediction: Any, labels: dict[Any, Tensor], scale: LossWeight) -> LossOutput: ...

    def generates(self, rows: ExampleTable) -> bool:
        return False

    def prompts(self, rows: ExampleTable, indices: Array) -> list[Array]:
        return []

    @abstractmethod
    def score(self, rows: ExampleTable, outcome: EvalOutput, tokenizer: Any) -> Scores: ...

    def random(self, index: int, request: CollateOptions) -> np.random.Generator:
        """An example's own draws for one epoch. In evaluation they are the same whatever the seed."""
        return np.random.default_rng([self.config.seed if request.epoch else 0, request.epoch, int(index)])

    def require_tokenizer(self, tokenizer: Any) -> Any:
        if tokenizer is None:
            raise ConfigError(
                f"model={self.model.name} has no tokenizer that loads, and text needs one. "
                "Save its tokenizer beside it, or give rows that hold input_ids."
            )
        return tokenizer
