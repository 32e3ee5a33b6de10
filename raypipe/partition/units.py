"""Finding the modules whose calls are units, and taking control when the model calls one.

A unit is one call of a block (an element of an `nn.ModuleList` or `nn.Sequential`), or of a module with weights
outside such lists, like the embedding. The model's own code between those calls is the glue.

With few blocks for each stage, whole blocks can't be shared out evenly, so a large block is two units. Its first half
ends with its first child that has a matrix, which is nearly always its attention. A segment that begins with the
second half runs the block's own code, and gets that child's output from the previous segment.

This file uses one private name of transformers, `_active_collector`. The others are in
models/transformers_internals.py, which this package may not import.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from raypipe.errors import ConfigError

CROSS_ATTENTION_MASK = "cross_attention_mask"
"""The name of an input that goes to the decoder alone. Without it, models use the encoder's mask in its place."""

MIN_PARAMETERS_TO_HALVE = 1 << 20
"""In a block with fewer parameters, a cut costs more than a better balance gains."""

_BLOCK_LISTS = (nn.ModuleList, nn.Sequential)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


class UnitCall(NamedTuple):
    """A call of a module that the model is about to make."""

    name: str
    module: nn.Module
    forward: Callable[..., Any]
    """The module's `forward` from before it was intercepted."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        """Make the call, and return its output."""
        return self.forward(*self.args, **self.kwargs)


class WrapperModule(nn.Module):
    """A unit without weights around a part of the model's code, which it is given as a function to call.

    That code is a part of the unit, unless a handler opens the unit with `UnitDispatcher.open`.
    """

    def forward(self, code: Callable[[], Any]) -> Any:
        """Run the code, and return the unit's output."""
        return self.finish(code())

    def finish(self, result: Any) -> Any:
        """Return the unit's output, given the result of the code."""
        raise NotImplementedError


UnitHandler = Callable[[UnitCall], Any]
"""A function that is given a call in place of the module. The model takes what it returns as the module's output."""


def set_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """Override the `forward` of this one module, or with None go back to that of its class.

    No other code assigns to a module's `forward`. models/patches.py lists the overrides and explains their order.
    """
    if forward is None:
        vars(module).pop("forward", None)
    else:
        vars(module)["forward"] = forward


class UnitDispatcher:
    """Routes a model's unit calls to a handler. The model's code and its parameter names stay as they are."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._handler: UnitHandler | None = None
        intercepted = set()
        for name, module in _find_unit_modules(model, prefix=""):
            if module not in intercepted:
                intercepted.add(module)
                self._intercept(name, module)

    def call_model(self, inputs: dict[Any, Any]) -> Any:
        """Call the model and return its output. Inputs whose keys are integers are passed by position."""
        args = [value for key, value in inputs.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in inputs.items() if isinstance(key, str)}
        if "decoder_input_ids" not in kwargs or CROSS_ATTENTION_MASK not in kwargs:
            return self.model(*args, **kwargs)
        cross_mask = kwargs.pop(CROSS_ATTENTION_MASK)

        def use_cross_mask(_: nn.Module, decoder_args: Any, decoder_kwargs: dict[str, Any]) -> tuple[Any, Any]:
            return decoder_args, decoder_kwargs | {"encoder_attention_mask": cross_mask}

        model: Any = self.model
        with model.get_decoder().register_forward_pre_hook(use_cross_mask, with_kwargs=True):
            return model(*args, **kwargs)

    @contextmanager
    def handled_by(self, handler: UnitHandler | None) -> Iterator[None]:
        """Give every unit call in this block to `handler`. With None, the modules run as usual."""
        previous = self._handler
        self._handler = handler
        try:
            yield
        finally:
            self._handler = previous

    def open(self, call: UnitCall, handler: UnitHandler) -> UnitCall:
        """Run the code in a `WrapperModule`, and give its unit calls to `handler`. Return what is left of `call`."""
        assert isinstance(call.module, WrapperModule)
        with self.handled_by(handler):
            result = call.args[0]()
        finish = call.module.finish
        if _get_collected_router_logits() is not None:
            finish = partial(_take_router_logits, finish)
        return call._replace(forward=finish, args=(result,))

    def _intercept(self, name: str, module: nn.Module) -> None:
        forward = module.forward

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            handler = self._handler
            if handler is None:
                # A unit that ran again during a backward pass would draw other random numbers.
                in_backward_pass = torch._C._current_graph_task_id() != -1
                if in_backward_pass:
                    raise ConfigError(
                        f"The model runs {name} under torch.utils.checkpoint. Take that out, and set recompute=true."
                    )
                return forward(*args, **kwargs)

            self._handler = None  # a shared module that is called from inside a unit is part of that unit
            try:
                return _call_handler(handler, UnitCall(name, module, forward, args, kwargs))
            finally:
                self._handler = handler

        dispatch.__wrapped__ = forward  # type: ignore[attr-defined]  # models inspect their layers' signatures
        set_forward(module, dispatch)


def _call_handler(handler: UnitHandler, call: UnitCall) -> Any:
    """Give `call` to `handler`, and return the output that the model should see.

    A mixture of experts collects its routers' logits in a list, through hooks inside its layers. The handler sees
    those logits as part of the unit's output, so that they can cross a cut.
    """
    collected = _get_collected_router_logits()
    if collected is None:
        return handler(call)
    output, router_logits = handler(call._replace(forward=partial(_take_router_logits, call.forward)))
    collected.extend(router_logits)
    return output


def _get_collected_router_logits() -> list[Tensor] | None:
    collected: list[Tensor] | None = (_active_collector.get() or {}).get("router_logits")
    return collected


def _take_router_logits(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, list[Tensor]]:
    """Call `forward`. Return its output, and the logits that were collected from it, which are taken out again."""
    collected = _get_collected_router_logits()
    if collected is None:  # the block is being recomputed
        collected = []
    num_before = len(collected)
    output = forward(*args, **kwargs)
    router_logits = collected[num_before:]
    del collected[num_before:]
    return output, router_logits


def _find_unit_modules(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the name and module of each unit below `parent`. `prefix` is the path of `parent` and a dot, or empty."""
    # A child that holds one of these lists is not a unit itself: the units are further down.
    list_types: tuple[type[nn.Module], ...]
    if not isinstance(parent, _BLOCK_LISTS):
        list_types = _BLOCK_LISTS
    elif prefix:
        list_types = ()  # an element of a list is a block, whatever it holds
    else:
        list_types = (nn.ModuleList,)  # unless that list is the model itself

    for name, child in parent.named_children():
        if not child.state_dict(keep_vars=True) and not isinstance(child, WrapperModule):
            continue
        if isinstance(child, _CONTAINERS) or any(isinstance(inner, list_types) for inner in child.modules()):
            yield from _find_unit_modules(child, f"{prefix}{name}.")
        elif not isinstance(child, nn.ParameterList | nn.ParameterDict):
            yield prefix + name, child


def is_block_name(name: str) -> bool:
    """Return whether the module of a unit with this name is a block: an element of a list."""
    return name.rpartition(".")[2].isdecimal()


def may_be_halved(name: str, module: nn.Module) -> bool:
    """Return whether `module` is a block that is worth cutting in two, and safe to cut.

    Both segments run the block's code as far as the cut, so the block must have no buffer that it could update.
    """
    num_parameters = sum(parameter.numel() for parameter in module.parameters())
    has_buffers = next(module.buffers(), None) is not None
    return is_block_name(name) and num_parameters >= MIN_PARAMETERS_TO_HALVE and not has_buffers


def find_weighted_children(block: nn.Module) -> Iterator[str]:
    """Yield the names of the block's children that have parameters. This looks inside lists, where T5 keeps them."""
    for name, child in block.named_children():
        if isinstance(child, _CONTAINERS):
            for inner_name in find_weighted_children(child):
                yield f"{name}.{inner_name}"
        elif next(child.parameters(), None) is not None:
            yield name


@contextmanager
def intercept_child(block: nn.Module, child_name: str, handler: UnitHandler) -> Iterator[None]:
    """Give the next call of one child of `block` to `handler`. Later calls of that child run as usual."""
    child = block.get_submodule(child_name)
    forward = child.forward
    previous_override = vars(child).get("forward")

    def dispatch_once(*args: Any, **kwargs: Any) -> Any:
        set_forward(child, previous_override)
        return handler(UnitCall(child_name, child, forward, args, kwargs))

    dispatch_once.__wrapped__ = forward  # type: ignore[attr-defined]
    set_forward(child, dispatch_once)
    try:
        yield
    finally:
        set_forward(child, previous_override)
