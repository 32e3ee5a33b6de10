"""Keeping tied weights identical on several stages: one stage sums the gradients, and all step with that same sum."""

from torch import Tensor

from raypipe.schedules.plan import Tie
from raypipe.transports.base import Message


class TiedWeights:
    def __init__(self, ties: tuple[Tie, ...], stage: int, parameters: dict[str, Tensor]) -> None:
        self._ties, self._parameters = ties, parameters
        self.borrowed = {name for tie in ties if stage in tie.stages[1:] for name in tie.parameters}
        """The copies that another stage counts in the norm, and saves."""

    def gradients(self, owner: int, holder: int) -> Message:
        """This stage's gradients of the weights that `owner` sums and `holder` has a copy of."""
        names = (
            name for tie in self._ties if tie.stages[0] == owner and holder in tie.stages for name in tie.parameters
        )
        return Message({name: grad for name in names if (grad := self._parameters[name].grad) is not None})

    def add(self, part: Message) -> None:
        for name, gradient in part.tensors.items():
            parameter = self._parameters[name]
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def adopt(self, total: Message) -> None:
        for name, gradient in total.tensors.items():
            self._parameters[name].grad = gradient
