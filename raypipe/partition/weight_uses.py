"""Finding, in the dry run, the weights that a model uses in some other way than by calling their layers.

Such a weight can't be held in every form: Mamba multiplies by one of its linear layers' weights itself, and Gemma 3n
clamps one in place.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

_INSIDE_ADAPTER = re.compile(
    r"\.(base_layer|lora_\w+)(\..*)?$"
)  # peft casts what it takes from the layer that it wraps


class WeightUses:
    """The weights that are written in place, and those that go into a product outside their own layers."""

    def __init__(self, model: nn.Module) -> None:
        self.written: set[str] = set()
        self.borrowed: set[str] = set()
        self._model = model
        self._names: dict[StorageWeakRef, str] = {}
        self._running_layers: list[int] = []
        self._layers_by_weight: dict[str, set[int]] = defaultdict(set)
        first_names: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            layer = model.get_submodule(_INSIDE_ADAPTER.sub("", name.rpartition(".")[0]))
            self._layers_by_weight[first_names.setdefault(id(parameter), name)].add(id(layer))

    def add_values(self, name: str, storage: StorageWeakRef) -> None:
        """Note that `storage` holds the values of the parameter `name`."""
        self._names[storage] = name

    @contextmanager
    def following_calls(self) -> Iterator[None]:
        """Keep track of the layers that are running, during this block."""
        layers = set().union(*self._layers_by_weight.values())
        with ExitStack() as stack:
            for module in self._model.modules():
                if id(module) in layers:
                    stack.enter_context(module.register_forward_pre_hook(partial(self._enter, id(module))))
                    stack.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, layer: int, *_: Any) -> None:
        self._running_layers.append(layer)

    def _leave(self, *_: Any) -> None:
        self._running_layers.pop()

    def record(self, factors: Iterable[StorageWeakRef], written: Iterable[StorageWeakRef]) -> None:
        """Note one operation: what it multiplies, if it is a product, and what it changes in place."""
        self.written.update(self._names[storage] for storage in written if storage in self._names)
        for storage in factors:
            name = self._names.get(storage)
            if name is not None and self._layers_by_weight[name].isdisjoint(self._running_layers):
                self.borrowed.add(name)
