"""The forms in which a frozen weight can be packed: in 4, 8 or 16 bits, or in host memory.

A format sees a weight as a matrix, whose columns are the weight's last dimension. bitsandbytes does the quantizing, and
the values are those of its `Linear4bit` and `Linear8bitLt`. Those layers themselves are not used: on some CPUs,
`Linear4bit` repacks its weight in an evaluation and then passes no gradient, and on a GPU, `Linear8bitLt` also rounds
its inputs to 8 bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.imports import import_bitsandbytes

BLOCK_SIZE = 64
"""The number of 4-bit values that share a scale."""
_SCALES_PER_BLOCK = 256  # with double quantization, the number of 8-bit scales that share a float32 one
_QUANTIZED_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 23}  # on a CPU that takes about 20 bytes for each element
_INT8_MAX = 127

MakeTensor = Callable[[tuple[int, ...], torch.dtype], Tensor]
"""Makes a tensor of zeros with a shape and a dtype."""


class PackedValues(Protocol):
    """The data of one packed weight."""

    def unpack(self, rows: range, columns: int, dtype: torch.dtype) -> Tensor:
        """Return some rows of the matrix, which has that many columns. The result may be a view of the data."""

    def to(self, device: torch.device) -> "PackedValues":
        """Return a copy for use on `device`."""


class WeightFormat(Protocol):
    """A way to pack a weight."""

    @property
    def is_quantized(self) -> bool:
        """Whether it has fewer than 16 bits."""

    def count_bytes(self, rows: int, columns: int) -> int:
        """Return the memory that a matrix takes on its device."""

    def pack(self, matrix: Tensor, device: torch.device) -> PackedValues:
        """Return a matrix of the host, packed for `device`. It is moved there a part at a time."""

    def make_dummy(self, rows: int, columns: int, make_zeros: MakeTensor) -> PackedValues:
        """Return a packed matrix of zeros."""


@dataclass(frozen=True)
class FourBitValues:
    """Two 4-bit codes in each byte, with a scale for each block."""

    codes: Tensor
    code_name: str
    block_size: int
    scales: Tensor
    """In float32, or with double quantization as 8-bit codes."""
    scale_coding: tuple[Tensor, Tensor, Tensor] | None = None
    """With double quantization: the value of each 8-bit code, the scales' own scales, and their mean."""

    def unpack(self, rows: range, columns: int, dtype: torch.dtype) -> Tensor:
        start = rows.start * columns
        end = rows.stop * columns
        if start == 0 and end == 2 * len(self.codes):
            return self._decode(dtype).view(len(rows), columns)
        first_group = start // (self.block_size * _SCALES_PER_BLOCK)
        offset = first_group * _SCALES_PER_BLOCK * self.block_size
        values = self._take_blocks(first_group, math.ceil(end / self.block_size))._decode(dtype)
        return values.view(-1)[start - offset : end - offset].view(len(rows), columns)

    def _take_blocks(self, first_group: int, end_block: int) -> "FourBitValues":
        """Return a view of some blocks, of which the first begins a group of scales."""
        first_block = first_group * _SCALES_PER_BLOCK
        codes = self.codes[first_block * self.block_size // 2 : end_block * self.block_size // 2]
        scale_coding = None
        if self.scale_coding is not None:
            code, group_scales, mean = self.scale_coding
            scale_coding = (code, group_scales[first_group:], mean)
        return replace(self, codes=codes, scales=self.scales[first_block:end_block], scale_coding=scale_coding)

    def _decode(self, dtype: torch.dtype) -> Tensor:
        """Return all values, with a block in each row: that shape never makes bitsandbytes compile a fallback."""
        import_bitsandbytes()
        operators = torch.ops.bitsandbytes  # `bitsandbytes.functional` adds much Python to each call
        scales = self.scales
        if self.scale_coding is not None:
            code, group_scales, mean = self.scale_coding
            scales = operators.dequantize_blockwise.default(scales, group_scales, code, _SCALES_PER_BLOCK, code.dtype)
            scales.add_(mean)
        shape = (len(scales), self.block_size)
        values: Tensor = operators.dequantize_4bit.default(
            self.codes, scales, self.block_size, self.code_name, shape, dtype
        )
        return values

    def to(self, device: torch.device) -> "FourBitValues":
        scale_coding: Any = self.scale_coding and tuple(part.to(device, copy=True) for part in self.scale_coding)
        codes = self.codes.to(device, copy=True)
        return replace(self, codes=codes, scales=self.scales.to(device, copy=True), scale_coding=scale_coding)


@dataclass(frozen=True)
class FourBit:
    """The 4-bit format of QLoRA (Dettmers et al. 2023)."""

    code_name: str = "nf4"
    """`nf4`, or in a checkpoint also `fp4`."""
    double_quantization: bool = True
    is_quantized = True

    def count_bytes(self, rows: int, columns: int) -> int:
        blocks = math.ceil(rows * columns / BLOCK_SIZE)
        if not self.double_quantization:
            return blocks * (BLOCK_SIZE // 2 + 4)
        return blocks * (BLOCK_SIZE // 2 + 1) + 4 * math.ceil(blocks / _SCALES_PER_BLOCK)

    def pack(self, matrix: Tensor, device: torch.device) -> FourBitValues:
        functional = import_bitsandbytes().functional
        blocks = math.ceil(matrix.numel() / BLOCK_SIZE)
        codes = torch.empty(blocks * BLOCK_SIZE // 2, dtype=torch.uint8, device=device)
        scales = torch.empty(blocks, dtype=torch.float32, device=device)
        size = _QUANTIZED_AT_ONCE[device.type]
        for part, part_codes, part_scales in zip(
            matrix.reshape(-1).split(size), codes.split(size // 2), scales.split(size // BLOCK_SIZE), strict=True
        ):
            whole_blocks = F.pad(part.to(device), (0, -len(part) % BLOCK_SIZE))
            packed, state = functional.quantize_4bit(whole_blocks, blocksize=BLOCK_SIZE, quant_type=self.code_name)
            part_codes.copy_(packed.view(-1))
            part_scales.copy_(state.absmax)
        if not self.double_quantization:
            return FourBitValues(codes, self.code_name, BLOCK_SIZE, scales)

        mean = scales.mean()
        scale_codes, state = functional.quantize_blockwise(scales - mean, blocksize=_SCALES_PER_BLOCK)
        return FourBitValues(codes, self.code_name, BLOCK_SIZE, scale_codes, (state.code, state.absmax, mean))

    def make_dummy(self, rows: int, columns: int, make_zeros: MakeTensor) -> FourBitValues:
        blocks = math.ceil(rows * columns / BLOCK_SIZE)
        codes = make_zeros((blocks * BLOCK_SIZE // 2,), torch.uint8)
        return FourBitValues(codes, self.code_name, BLOCK_SIZE, make_zeros((blocks,), torch.float32))


def read_four_bit(codes: Tensor, saved_state: dict[str, Tensor]) -> FourBitValues:
    """Return a weight of a checkpoint as it is. `saved_state` has the tensors that bitsandbytes saved beside it."""
    state = import_bitsandbytes().functional.QuantState.from_dict(saved_state, torch.device("cpu"))
    codes = codes.reshape(-1).view(torch.uint8)
    missing_bytes = len(state.absmax) * state.blocksize // 2 - len(codes)
    if missing_bytes:
        codes = F.pad(codes, (0, missing_bytes))
    if not state.nested:
        return FourBitValues(codes, state.quant_type, state.blocksize, state.absmax.float())
    scale_coding = (state.state2.code.float(), state.state2.absmax.float(), state.offset.float())
    return FourBitValues(codes, state.quant_type, state.blocksize, state.absmax, scale_coding)


@dataclass(frozen=True)
class EightBitValues:
    """8-bit integers, with the largest magnitude of each row."""

    codes: Tensor
    scales: Tensor

    def unpack(self, rows: range, columns: int, dtype: torch.dtype) -> Tensor:
        scales = self.scales[rows.start : rows.stop, None] * (1 / _INT8_MAX)
        return self.codes[rows.start : rows.stop].to(dtype).mul_(scales)

    def to(self, device: torch.device) -> "EightBitValues":
        return EightBitValues(self.codes.to(device, copy=True), self.scales.to(device, copy=True))


@dataclass(frozen=True)
class EightBit:
    """The weights of LLM.int8() (Dettmers et al. 2022)."""

    is_quantized = True

    def count_bytes(self, rows: int, columns: int) -> int:
        return rows * (columns + 4)

    def pack(self, matrix: Tensor, device: torch.device) -> EightBitValues:
        functional = import_bitsandbytes().functional
        codes = torch.empty(matrix.shape, dtype=torch.int8, device=device)
        scales = torch.empty(len(matrix), dtype=torch.float32, device=device)
        rows = max(1, _QUANTIZED_AT_ONCE[device.type] // matrix.shape[1])
        for part, part_codes, part_scales in zip(
            matrix.split(rows), codes.split(rows), scales.split(rows), strict=True
        ):
            quantized, largest, _ = functional.int8_vectorwise_quant(part.contiguous().to(device, torch.float16))
            part_codes.copy_(quantized)
            part_scales.copy_(largest)
        return EightBitValues(codes, scales)

    def make_dummy(self, rows: int, columns: int, make_zeros: MakeTensor) -> EightBitValues:
        return EightBitValues(make_zeros((rows, columns), torch.int8), make_zeros((rows,), torch.float32))


@dataclass(frozen=True)
class PlainValues:
    """An ordinary matrix, which may be on the host."""

    matrix: Tensor

    def unpack(self, rows: range, columns: int, dtype: torch.dtype) -> Tensor:
        return self.matrix[rows.start : rows.stop].to(dtype)

    def to(self, device: torch.device) -> "PlainValues":
        return PlainValues(self.matrix.to(device, copy=True))


@dataclass(frozen=True)
class Plain:
    """An ordinary matrix in another dtype, or in another place, than the model's own code expects."""

    dtype: torch.dtype
    on_host: bool = False
    is_quantized = False

    def count_bytes(self, rows: int, columns: int) -> int:
        return 0 if self.on_host else rows * columns * self.dtype.itemsize

    def pack(self, matrix: Tensor, device: torch.device) -> PlainValues:
        return PlainValues(matrix.to("cpu" if self.on_host else device, self.dtype, copy=True))

    def make_dummy(self, rows: int, columns: int, make_zeros: MakeTensor) -> PlainValues:
        return PlainValues(make_zeros((rows, columns), self.dtype))


QUANTIZED_FORMATS: dict[str, WeightFormat] = {"nf4": FourBit(), "int8": EightBit()}
"""The formats by their value of `frozen_precision`."""
