"""Cutting inside a block. With few blocks a stage, whole ones can't be shared out evenly.

A block's first half ends with its first child that has a matrix, which is nearly always its attention. A segment that
begins with the second half runs the block's own code, and gets that child's output from the segment before.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from raypipe.partition.units import Handler, UnitCall

MIN_PARAMETERS = 1 << 20
"""In a smaller block, a cut costs more than any balance gains."""


def may_be_halved(name: str, block: nn.Module) -> bool:
    """Both segments run the block's code up to that child, so it must have no buffer to update."""
    is_large = sum(each.numel() for each in block.parameters()) >= MIN_PARAMETERS
    return name.rpartition(".")[2].isdecimal() and is_large and next(block.buffers(), None) is None


def children_of(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Those with parameters. T5 keeps its in a list."""
    for name, child in block.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from ((f"{name}.{inner}", each) for inner, each in children_of(child))
        elif next(child.parameters(), None) is not None:
            yield name, child


@contextmanager
def diverted(block: nn.Module, name: str, handler: Handler) -> Iterator[None]:
    """Give the next call of that child to `handler`."""
    child = block.get_submodule(name)
    own, forward = vars(child).get("forward"), child.forward

    def put_in(function: Callable[..., Any] | None) -> None:
        vars(child).pop("forward", None)
        vars(child).update({} if function is None else {"forward": function})

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        put_in(own)
        return handler(UnitCall(name, child, forward, args, kwargs))

    intercepted.__wrapped__ = forward  # type: ignore[attr-defined]
    put_in(intercepted)
    try:
        yield
    finally:
        put_in(own)
