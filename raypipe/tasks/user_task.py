"""The base class of a user's own task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar


class Task(ABC):
    """A task of your own for a Hugging Face model. Pass an instance as `raypipe.train(config, task=...)`.

    Arrays may differ in size from row to row. They are padded at their ends: `input_ids` with the padding token, labels
    of whole numbers with -100, and all else with 0, unless `padding` has a value for that name.
    """

    model_class: ClassVar[Any]
    """Such as `transformers.AutoModelForTokenClassification`, or one model's own class."""
    padding: ClassVar[Mapping[str, float]] = {}

    @abstractmethod
    def encode(self, row: dict[str, Any], tokenizer: Any) -> tuple[Mapping[str, Any], Any] | None:
        """The model's arguments for one row, and its labels: an array, or a dict of them. None drops the row."""

    @abstractmethod
    def loss(self, output: Any, labels: Any) -> Any:
        """The sum, not the mean, of the losses of a micro-batch. `labels` is a tensor, or a dict of them."""

    def count(self, labels: Any) -> int:
        """How many terms one row adds to that sum. A step's loss is divided by the total."""
        return 1

    def predict(self, output: Any) -> Any:
        """For `metrics`: a tensor with an entry for each row of a micro-batch."""
        return None

    def metrics(self, predictions: list[Any], labels: list[Any]) -> dict[str, float]:
        """From the arrays of every row of an evaluation set. A prediction still has its micro-batch's padding."""
        return {}
