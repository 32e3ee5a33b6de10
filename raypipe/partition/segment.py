"""Running one segment: the model's own `forward`, with the units before it skipped and those after it never reached."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.errors import SplitError
from raypipe.ops.randomness import derive_seed, seed_python
from raypipe.partition.block_halves import diverted
from raypipe.partition.ghost import Ghost
from raypipe.partition.graph import ActivationKey, ModelGraph
from raypipe.partition.output_specs import TensorSpec, leaves, rebuild, run_outlined
from raypipe.partition.units import UnitCall, UnitDispatcher


@dataclass
class SegmentOutput:
    specs: list[Any]
    """One for each unit so far; None for one that LayerDrop skipped."""
    activations: dict[ActivationKey, Tensor] = field(default_factory=dict)
    """What later segments need."""
    computed_units: set[int] = field(default_factory=set)
    """The units that this segment computed."""
    result: Any = None
    """From the last segment, the model's output."""


class _Leave(BaseException):
    """Ends the model's forward pass early. A model's own `except Exception` does not catch it."""


class SegmentModel:
    """Units `first` to `end - 1` of a model."""

    def __init__(self, units: UnitDispatcher, graph: ModelGraph, first: int, end: int, device: torch.device) -> None:
        self.dispatcher, self.graph, self.first, self.end, self.device = units, graph, first, end, device
        self.observe: Callable[[int, Any], None] = lambda index, output: None
        """Sees the output of each unit that is computed."""
        self.is_last = end == len(graph.units)
        self.exports: dict[int, list[ActivationKey]] = {}
        for value in sorted(graph.inputs(end, len(graph.units))):
            self.exports.setdefault(value.unit, []).append(value)
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.append(torch.cuda.default_generators[device.index or 0])

    def __call__(
        self,
        inputs: dict[Any, Any],
        outlines: list[Any],
        received: dict[ActivationKey, Tensor],
        seed: int,
        start: int = 0,
    ) -> SegmentOutput:
        """Run on one micro-batch, given the outlines of all earlier units and the values that cross into this segment.

        Each unit, and the glue after it, draws from a seed of its own: the cuts don't change what dropout does.
        These inputs make the model begin at unit `start`, as `encoder_outputs` makes it leave out its encoder.
        """
        output = SegmentOutput(list(outlines))
        index = start - 1

        def handle(call: UnitCall) -> Any:
            nonlocal index
            index = self._next(index, call.name)
            output.specs += [None] * (min(index, self.end) - len(output.specs))
            if index >= self.end:
                raise _Leave
            is_halved = self.graph.units[index].ends_with is not None
            index += is_halved
            if index < self.first:
                result = self._skip(index, call, outlines[index], received)
            else:
                self._seed(seed, index - is_halved, "unit")
                with self._first_half(index - 1, call, output, received, seed) if is_halved else nullcontext():
                    result = self._compute(index, call, output)
                if index == self.end - 1 and not self.is_last:
                    raise _Leave
            self._seed(seed, index, "glue")
            return result

        self._seed(seed, index, "glue")
        seed_python(seed)
        try:
            with self.dispatcher.handled_by(handle):
                output.result = self.dispatcher.call_model(inputs)
            self._next(index, None)
            output.specs += [None] * (self.end - len(output.specs))
        except _Leave:
            pass
        except SplitError as error:
            where = self.graph.units[min(max(index, 0), self.end - 1)].name
            raise SplitError(f"The model can't be split like this: near {where}, {error}.") from error
        return output

    @contextmanager
    def _first_half(
        self, index: int, block: UnitCall, output: SegmentOutput, received: dict[ActivationKey, Tensor], seed: int
    ) -> Iterator[None]:
        """Encloses the call of a block, within which unit `index` ends."""

        def handle(call: UnitCall) -> Any:
            if index < self.first:
                result = self._skip(index, call, output.specs[index], received)
            else:
                result = self._compute(index, call, output)
            if index == self.end - 1:
                raise _Leave
            self._seed(seed, index + 1, "unit")
            return result

        child = self.graph.units[index].ends_with or ""
        with diverted(block.module, child, handle):
            yield
        if index == self.end - 1:
            raise SplitError(f"it left out {child}, which its dry run ran, so the block can't be cut there")
        if len(output.specs) == index + 1:  # it left that child out, which matters to no other segment
            output.specs.insert(index, None)

    def _next(self, index: int, module: str | None) -> int:
        """The unit after `index` that a call of `module` is. None stands for the model's end."""
        units, index = self.graph.units, index + 1
        while index < len(units) and units[index].optional and units[index].module != module:
            index += 1
        expected = units[index].module if index < len(units) else None
        if module != expected:
            raise SplitError(
                f"it ran {module or 'nothing more'} where its dry run ran {expected or 'nothing more'}, "
                "so its layers depend on the data"
            )
        return index

    def _seed(self, *position: int | str) -> None:
        seed = derive_seed(*position)
        for generator in self._generators:
            generator.manual_seed(seed)
        if self.graph.uses_python_rng:
            seed_python(seed)

    def _skip(self, index: int, call: UnitCall, outlined: Any, received: dict[ActivationKey, Tensor]) -> Any:
        def tensor(position: int, form: TensorSpec) -> Tensor:
            real = received.get(ActivationKey(index, position))
            if real is None:
                return Ghost(form.shape, form.dtype, self.device, form.strides)
            # A copy, because models change their inputs in place.
            if form.strides is None:
                return real.clone(memory_format=torch.contiguous_format)
            return real.new_empty_strided(form.shape, form.strides).copy_(real)

        return rebuild(outlined, call, tensor)

    def _compute(self, index: int, call: UnitCall, output: SegmentOutput) -> Any:
        result, outlined = run_outlined(call)
        output.specs.append(outlined)
        output.computed_units.add(index)
        self.observe(index, result)
        flat, forms = list(leaves(result)), list(leaves(outlined))
        if any(
            isinstance(leaf, Ghost) and isinstance(form, TensorSpec) for leaf, form in zip(flat, forms, strict=True)
        ):
            raise SplitError("it used a tensor that its dry run did not use, and another stage holds it")
        for value in self.exports.get(index, ()):
            if value.position >= len(forms) or not isinstance(forms[value.position], TensorSpec):
                raise SplitError("it did not return a tensor that it returned in its dry run")
            # The receiver repeats the glue that follows, so it must get the value before that glue changes it.
            # And a view of a weight would change with an asynchronous step.
            tensor = flat[value.position]
            is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
            output.activations[value] = tensor if index == self.end - 1 and not is_weight else tensor.clone()
        return result
