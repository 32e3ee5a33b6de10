"""`raypipe.Task`, the public base class of a user's own task. `user_task_wrapper.py` connects it to the engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar


class Task(ABC):
    """A task of your own for a Hugging Face model. Pass an instance as `raypipe.train(config, task=...)`.

    Arrays may differ in size from row to row. They are padded at their ends: `input_ids` with the padding token,
    integer labels with -100, and everything else with 0, unless `padding` has a value for that name.
    """

    model_class: ClassVar[Any]
    """The class that loads the model, such as `transformers.AutoModelForTokenClassification` or a specific model's."""
    padding: ClassVar[Mapping[str, float]] = {}
    """The values to pad with, by the name of an input or a label, where the default does not suit."""

    @abstractmethod
    def encode(self, row: dict[str, Any], tokenizer: Any) -> tuple[Mapping[str, Any], Any] | None:
        """Return the model's arguments for one row and its labels, or None to drop the row.

        The labels are an array, or a dict of arrays.
        """

    @abstractmethod
    def loss(self, output: Any, labels: Any) -> Any:
        """Return the sum, not the mean, of a micro-batch's losses. `labels` is a tensor, or a dict of tensors."""

    def count(self, labels: Any) -> int:
        """Return how many terms one row adds to the summed loss. A step's loss is divided by the total count."""
        return 1

    def predict(self, output: Any) -> Any:
        """Return a tensor with one entry for each row of a micro-batch, to be passed to `metrics`."""
        return None

    def metrics(self, predictions: list[Any], labels: list[Any]) -> dict[str, float]:
        """Return the metrics of an evaluation set, given each row's prediction and labels as NumPy arrays.

        A prediction still has the padding of its micro-batch.
        """
        return {}
