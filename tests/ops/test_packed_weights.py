"""Packed weights, against what bitsandbytes makes of the whole tensor."""

import bitsandbytes.functional as bnb
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError
from raypipe.ops import cpu, weight_formats
from raypipe.ops.packed_weights import PackedWeight
from raypipe.ops.weight_formats import QUANTIZED_FORMATS
from tests.quantized import round_trip

CPU = torch.device("cpu")


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("precision", ["nf4", "int8"])
@given(rows=st.integers(1, 300), half_columns=st.integers(1, 150), data=st.data())
def test_any_rows_unpack_to_the_values_of_bitsandbytes(precision, rows, half_columns, data):
    weight = draw(rows + 1, 2 * half_columns)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(weight_formats._QUANTIZED_AT_ONCE, "cpu", 1024)
        packed = PackedWeight.pack(weight, QUANTIZED_FORMATS[precision], CPU, is_transposed=False)
    start = data.draw(st.integers(0, rows))
    end = data.draw(st.integers(start + 1, rows + 1))
    torch.testing.assert_close(packed.unpack_part(start, end, torch.float32), round_trip(weight, precision)[start:end])


def test_nf4_takes_the_bytes_that_the_planner_counts():
    weight = draw(512, 256)
    values = PackedWeight.pack(weight, QUANTIZED_FORMATS["nf4"], CPU, is_transposed=False).packed
    codes, state = bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    assert torch.equal(values.codes, codes.flatten()) and torch.equal(values.scales, state.absmax)
    held = values.codes.nbytes + values.scales.nbytes + values.scale_coding[1].nbytes
    assert held == QUANTIZED_FORMATS["nf4"].count_bytes(512, 256)


def test_autograd_saves_no_unpacked_copy_of_an_expert_under_autocast():
    weight = draw(3, 16, 32)
    packed = PackedWeight.pack(weight, QUANTIZED_FORMATS["nf4"], CPU, is_transposed=False)
    inputs = draw(5, 32).requires_grad_()
    saved = []
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = inputs @ packed[-2].T
    assert [type(tensor) for tensor in saved] == [PackedWeight]
    output.sum().backward()
    torch.testing.assert_close(inputs.grad, round_trip(weight, "nf4")[1].sum(0).expand(5, -1), rtol=0.02, atol=0.03)
    with pytest.raises(ConfigError, match="changes a frozen weight in place"):
        packed.mul_(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_product_in_tiles_is_the_whole_product(monkeypatch, dtype, is_packed, is_transposed):
    for name, value in {"_CONVERTED_ELEMENTS": 1000, "_CONVERTED_ROWS": 30, "_MIN_CONVERTED_LINES": 50}.items():
        monkeypatch.setattr(cpu, name, value)
    weight = draw(170, 130).half()
    right = PackedWeight.pack(weight, QUANTIZED_FORMATS["nf4"], CPU, is_transposed=False) if is_packed else weight
    plain = round_trip(weight.float(), "nf4") if is_packed else weight
    if is_transposed:
        right, plain = right.T, plain.T
    left, bias = draw(70, len(right)).to(dtype), draw(right.shape[1]).to(dtype)
    expected = left.double() @ plain.to(dtype).double() + bias
    product = cpu.matmul(left, right, bias)
    assert product.dtype is dtype
    assert (product - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm() + 1e-3
