"""A frozen weight that looks like an ordinary tensor, and is unpacked only for the moment of each use.

So the code of any architecture, and that of peft, runs on it unchanged. Autograd saves the packed weight, and never
an unpacked copy. weight_formats.py has the forms in which it can be held.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from raypipe.errors import ConfigError
from raypipe.ops.weight_formats import MakeTensor, PackedValues, WeightFormat

aten = torch.ops.aten


class PackedWeight(Tensor):
    """A tensor of at least two dimensions whose data is `packed`.

    Transposing it, casting it and taking one expert's matrix give another `PackedWeight` over the same data. Every
    other operation gets an unpacked copy.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    packed: PackedValues
    is_transposed: bool
    """Whether its last two dimensions are the other way round in the packed matrix."""
    first_row: int
    """The row of the packed matrix at which it begins."""

    @staticmethod
    def __new__(
        cls: type["PackedWeight"],
        packed: PackedValues,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        is_transposed: bool = False,
        first_row: int = 0,
    ) -> "PackedWeight":
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        if is_transposed:
            strides[-2:] = [1, shape[-2]]
        weight = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        weight.packed = packed
        weight.is_transposed = is_transposed
        weight.first_row = first_row
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({tuple(self.shape)}, {type(self.packed).__name__})"

    @staticmethod
    def pack(values: Tensor, form: WeightFormat, device: torch.device, is_transposed: bool) -> "PackedWeight":
        """Return a tensor of the host as a packed float32 weight on `device`."""
        matrix = (values.mT if is_transposed else values).flatten(0, -2)
        return PackedWeight(form.pack(matrix, device), values.shape, torch.float32, device, is_transposed)

    @staticmethod
    def make_dummy(
        shape: Sequence[int], form: WeightFormat, device: torch.device, make_zeros: MakeTensor
    ) -> "PackedWeight":
        """Return a packed float32 weight of zeros."""
        packed = form.make_dummy(math.prod(shape[:-1]), shape[-1], make_zeros)
        return PackedWeight(packed, shape, torch.float32, device)

    def copy_to(self, device: torch.device) -> "PackedWeight":
        """Return a copy on `device` that is packed as this one is."""
        return PackedWeight(self.packed.to(device), self.shape, self.dtype, device, self.is_transposed, self.first_row)

    def unpack(self, dtype: torch.dtype, device: torch.device | str | None = None) -> Tensor:
        """Return the whole weight as an ordinary tensor, by default on its own device."""
        shape = self._packed_shape
        rows = range(self.first_row, self.first_row + math.prod(shape[:-1]))
        values = self.packed.unpack(rows, shape[-1], dtype).view(shape).to(device or self.device)
        return values.mT if self.is_transposed else values

    def unpack_part(self, start: int, end: int, dtype: torch.dtype) -> Tensor:
        """Return the rows `start` to `end - 1` of a matrix, or those columns if it is transposed."""
        rows = range(self.first_row + start, self.first_row + end)
        values = self.packed.unpack(rows, self._packed_shape[-1], dtype)
        return values.T if self.is_transposed else values

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        """The transposed matrix. Every linear layer takes it, and this way is quicker than torch's dispatcher."""
        return self._transpose() if self.ndim == 2 else super().T

    def _transpose(self) -> "PackedWeight":
        shape = _swap_last_two(self.shape)
        return PackedWeight(self.packed, shape, self.dtype, self.device, not self.is_transposed, self.first_row)

    @property
    def _packed_shape(self) -> tuple[int, ...]:
        return _swap_last_two(self.shape) if self.is_transposed else tuple(self.shape)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if isinstance(args[0], PackedWeight):
            if op is aten.set_.source_Tensor and getattr(args[1], "packed", None) is args[0].packed:
                return args[0]  # torch sets a weight to itself when peft parametrizes it
            if op._schema.arguments[0].alias_info is not None and op._schema.arguments[0].alias_info.is_write:
                raise ConfigError(
                    f"The model changes a frozen weight in place, with {op.overloadpacket}, so that weight can't be "
                    "quantized. Leave frozen_precision out."
                )
            view = args[0]._find_view(op, args[1:], kwargs)
            if view is not None:
                return view
        args, kwargs = tree_map_only(PackedWeight, lambda weight: weight.unpack(weight.dtype), (args, kwargs))
        return op(*args, **kwargs)

    def _find_view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "PackedWeight | None":
        """Return the result of `op(self, *args, **kwargs)` if it can stay packed, or else None."""
        if self._is_transposition(op, args):
            return self._transpose()
        shape = tuple(self.shape)
        dtype = self.dtype
        first_row = self.first_row
        if op is aten.select.int and self.ndim == 3 and args[0] == 0:
            first_row += args[1] % shape[0] * self._packed_shape[1]
            shape = shape[1:]
        elif op is aten._to_copy.default and kwargs.get("device", self.device) == self.device:
            dtype = kwargs.get("dtype", dtype)
            if not dtype.is_floating_point:
                return None
        elif op not in (aten.detach.default, aten.alias.default):
            return None
        return PackedWeight(self.packed, shape, dtype, self.device, self.is_transposed, first_row)

    def _is_transposition(self, op: Any, args: tuple[Any, ...]) -> bool:
        """Return whether an operation swaps the last two dimensions."""
        dims = tuple(range(self.ndim))
        if op is aten.transpose.int:
            return {dims[args[0]], dims[args[1]]} == set(dims[-2:])
        if op is aten.permute.default:
            return tuple(dims[dim] for dim in args[0]) == _swap_last_two(dims)
        return op is aten.t.default


def _swap_last_two(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2])


def as_plain(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a weight, packed or not, as an ordinary tensor of `dtype`. That may be the weight itself."""
    if isinstance(weight, PackedWeight):
        return weight.unpack(dtype)
    return weight.to(dtype)
