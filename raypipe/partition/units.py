"""Finding the modules whose calls are units, and taking control when the model calls one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from raypipe.errors import ConfigError


class UnitCall(NamedTuple):
    """A call that the model is about to make."""

    name: str
    module: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)


Handler = Callable[[UnitCall], Any]

CROSS_MASK = "cross_attention_mask"
"""An input that goes to the decoder alone. Models otherwise take that mask from the encoder's."""
_LISTS = (nn.ModuleList, nn.Sequential)


class UnitDispatcher:
    """Routes a model's unit calls to a handler. The model's code and its parameter names stay as they are."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._handler: Handler | None = None
        seen = set()
        for name, module in _unit_modules(model, ""):
            if module not in seen:
                seen.add(module)
                module.forward = self._intercept(name, module, module.forward)

    def call_model(self, inputs: dict[Any, Any]) -> Any:
        """The inputs whose keys are numbers go by position."""
        args = [value for key, value in inputs.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in inputs.items() if isinstance(key, str)}
        if (mask := kwargs.pop(CROSS_MASK, None)) is None:
            return self.model(*args, **kwargs)

        def swap(_: Any, given: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return given, named | {"encoder_attention_mask": mask}

        model: Any = self.model
        with model.get_decoder().register_forward_pre_hook(swap, with_kwargs=True):
            return model(*args, **kwargs)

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
                if torch._C._current_graph_task_id() != -1:  # in a backward pass, where it would draw other numbers
                    raise ConfigError(
                        f"The model runs {name} under torch.utils.checkpoint. Take that out, and set recompute=true."
                    )
                return forward(*args, **kwargs)
            self._handler = None  # a shared module called from inside a unit is part of that unit
            try:
                if (collected := router_logits()) is None:
                    return handler(UnitCall(name, module, forward, args, kwargs))
                output, logits = handler(UnitCall(name, module, partial(_collecting, forward, collected), args, kwargs))
                collected += logits
                return output
            finally:
                self._handler = handler

        intercepted.__wrapped__ = forward  # type: ignore[attr-defined]  # models inspect their layers' signatures
        return intercepted


def _collecting(forward: Callable[..., Any], collected: list[Any], *args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
    """Make what hooks collect inside a unit a part of its output, so that it can cross a cut."""
    before = len(collected)
    output = forward(*args, **kwargs)
    own, collected[before:] = collected[before:], []
    return output, own


def _unit_modules(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if not child.state_dict(keep_vars=True):
            continue
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        # An element of a list is a block, whatever it holds. The list that is the model itself is the exception.
        kinds = (nn.ModuleList if not prefix else ()) if isinstance(parent, _LISTS) else _LISTS
        if is_container or any(isinstance(inner, kinds) for inner in child.modules()):
            yield from _unit_modules(child, f"{prefix}{name}.")
        elif not isinstance(child, nn.ParameterList | nn.ParameterDict):
            yield prefix + name, child


def router_logits() -> list[Tensor] | None:
    """The list to which hooks inside the layers add their routers' logits, if the running model collects them."""
    return (_active_collector.get() or {}).get("router_logits")
