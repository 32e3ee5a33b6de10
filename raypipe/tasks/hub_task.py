"""The base class of all tasks on a Hugging Face model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from raypipe.config import Config, Trait, keys_with
from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.files import DataKind
from raypipe.data.notes import NoteCounts
from raypipe.data.reader import RowReader
from raypipe.data.roles import Row, RowFormat
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores

Columns = dict[str, Any]
"""The arrays of one example or of one micro-batch, by name."""


class TaskInputs(NamedTuple):
    """What a task is built from. The task keeps only the model, because it is pickled and sent to every stage."""

    model: HubSource
    """The model as the user named it, before the task has changed its head."""
    processor: Any | None
    """The tokenizer or the image processor, if the model has one."""
    source: DataSource | None
    """The training data, or else the first evaluation set. It is None when planning without data."""
    will_train: bool
    """Whether the model is to be trained. If not, its head has to fit the data as it is."""
    other_sources: Sequence[DataSource] = ()
    """The training sources after the first."""


class EncodeOptions(NamedTuple):
    """How the rows of one split are turned into examples."""

    tokenizer: Any | None
    """The tokenizer or the image processor, if the model has one."""
    max_length: int | None
    """The length in tokens beyond which an example is truncated."""
    is_training: bool
    """Whether this is the training split. Its examples are never scored, so they carry no metadata."""
    notes: NoteCounts
    """Where to count what the user should know of the rows."""


class HubTask(ABC):
    """A `PipelineTask` that also reads the user's rows, and may adapt the model's head to them.

    A subclass sets `model_classes`, `row_formats` and `columns`, and implements the abstract methods. The attributes
    and methods that come from `PipelineTask` are explained there.
    """

    model_classes: ClassVar[Any]
    """The mapping in transformers from a config class to the model class for this task."""
    row_formats: ClassVar[Sequence[RowFormat]]
    """The sets of columns that the user's data may have."""
    columns: ClassVar[Mapping[str, Any]]
    """The names and NumPy dtypes of the arrays that an example may hold."""
    data_kinds: ClassVar[Sequence[DataKind]] = (DataKind.ROWS,)
    """The kinds of data that the task accepts."""
    task_settings: ClassVar[Sequence[str]] = ()
    """The task-specific settings that this task uses. A user who sets another task's gets a warning."""
    fixed_length: int | None = None
    """How many tokens every example counts as, if all have the same size."""
    preparation_cost = 1
    """How many times longer a byte of its data takes to prepare than a byte of text."""

    lazy_logits = False
    causal_input: str | None = None
    peft_type: str | None = None
    large_inputs: tuple[str, ...] = ()
    classifies = False
    needs_reference = False
    generation_settings: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        self.config = config
        self.model = inputs.model
        self.label_smoothing = config.label_smoothing

    # Setting up, on the driver.

    @staticmethod
    def load_processor(model: HubSource, config: Config) -> Any | None:
        """Load the model's tokenizer or image processor. Return None if it has none."""
        return model.load_tokenizer()

    def inspect_model(self, skeleton: Any, processor: Any | None) -> None:  # noqa: B027
        """Record whatever only the built model can tell. `skeleton` is that model without its weights."""

    def default_max_length(self, max_positions: int | None, is_running_text: bool) -> int | None:
        """Return the value of `data.max_length` to use if the user gives none."""
        return max_positions

    def assumed_targets(self, length: int) -> int:
        """Return how many labels an example of `length` tokens is assumed to have when planning without data."""
        return 1

    # From rows to examples, once before the run.

    def read_rows(self, source: DataSource, remarks: list[str]) -> Iterator[Row]:
        """Iterate over the rows of `source`. What the user should know of how they were read is added to `remarks`."""
        return RowReader(self.config, self.row_formats).read_rows(source, remarks)

    @abstractmethod
    def encode_row(self, row: Row, options: EncodeOptions) -> Iterable[Example]:
        """Check and tokenize a row, and yield its examples. A row that lacks its input or its label yields none."""

    def combine_examples(self, examples: Iterator[Example], options: EncodeOptions) -> Iterator[Example]:
        """Return a source's examples as they are to be stored. A task whose rows need one another does that here."""
        return examples

    def require_tokenizer(self, tokenizer: Any) -> Any:
        """Return `tokenizer`, or raise a `ConfigError` if it is None."""
        if tokenizer is None:
            raise ConfigError(
                f"model={self.model.name} has no tokenizer that loads, and text needs one. "
                "Save its tokenizer beside it, or give rows that hold input_ids."
            )
        return tokenizer

    def row_settings(self) -> dict[str, Any]:
        """Return the task's name and the settings that change the rows of a file, for use in cache keys."""
        settings = {key: self.config.get(key) for key in keys_with(Trait.CHANGES_EXAMPLES)}
        settings["task"] = self.config.task
        return settings

    def cache_key(self) -> Any:
        """Return, as plain data, all that the examples depend on besides `row_settings` and the tokenizer.

        None means that the examples must be prepared anew for every run.
        """
        return []

    def fingerprint_linked_files(self, source: DataSource) -> Any:
        """Return a fingerprint of the files that the rows name by path, or None if they name none."""
        return None

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return an example as text, as it is in the first epoch. By default a task can't, and returns no spans."""
        return []

    # From examples to a loss, on the stages.

    @abstractmethod
    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Return the examples at `indices` as one micro-batch on the CPU."""

    def example_rng(self, index: int, options: CollateOptions) -> np.random.Generator:
        """Return the random generator of one example in one epoch. In evaluation it does not depend on the seed."""
        seed = self.config.seed if options.epoch else 0
        return np.random.default_rng([seed, options.epoch, int(index)])

    @abstractmethod
    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return a made-up micro-batch of the given shape."""

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        """Return None: by default the task's loss is not compared with the model's built-in one."""
        return None

    def select_prediction(self, output: Any) -> Any:
        """Return the logits."""
        return output["logits"]

    @abstractmethod
    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return a micro-batch's summed loss and, in training, the objective to call `backward` on."""

    # Evaluation.

    def compute_step_metrics(self, statistics: Sequence[float]) -> dict[str, float | None]:
        """Return no metrics."""
        return {}

    def generates(self, examples: ExampleTable) -> bool:
        """Return False: by default a task generates no text."""
        return False

    def load_prompts(self, examples: ExampleTable, indices: Array) -> list[Array]:
        """Return no prompts. A task that generates overrides this."""
        return []

    @abstractmethod
    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return an evaluation's metrics, apart from `eval_loss`, and its predictions."""
