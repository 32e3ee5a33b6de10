"""Finding the modules whose calls are units, and taking control when the model calls one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn


class Call(NamedTuple):
    """A call that the model is about to make."""

    name: str
    module: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)


Handler = Callable[[Call], Any]


class Units:
    """Routes a model's unit calls to a handler. The model's code and its parameter names stay as they are."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._handler: Handler | None = None
        seen = set()
        for name, module in _unit_modules(model, ""):
            if module not in seen:
                seen.add(module)
                module.forward = self._intercept(name, module, module.forward)

    @contextmanager
    def handled_by(self, handler: Handler | None) -> Iterator[None]:
        previous, self._handler = self._handler, handler
        try:
            yield
        finally:
            self._handler = previous

    def _intercept(self, name: str, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            handler = self._handler
            if handler is None:
                return forward(*args, **kwargs)
            self._handler = None  # a shared module called from inside a unit is part of that unit
            try:
                return handler(Call(name, module, forward, args, kwargs))
            finally:
                self._handler = handler

        intercepted.__wrapped__ = forward  # type: ignore[attr-defined]  # models inspect their layers' signatures
        return intercepted


def _unit_modules(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if next(child.parameters(), None) is None:
            continue
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        holds_blocks = any(isinstance(inner, nn.ModuleList) for inner in child.modules())
        if is_container or (holds_blocks and not isinstance(parent, nn.ModuleList)):
            yield from _unit_modules(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child
