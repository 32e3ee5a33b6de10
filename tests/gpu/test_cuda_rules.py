"""The rules of CUDA that the emulated device keeps. On a real card these tests show whether it has the right ones."""

import copy
import gc
import inspect
import pickle
import threading
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.gpu
WAIT_MESSAGE = "called a synchronizing CUDA operation"

# The cases of indexing, `nonzero`, `one_hot` and `repeat_interleave` agree with `test_sync_warning` in torch's suite.
WAITING = {
    "item": lambda given: given.scalar.item(),
    "bool": lambda given: bool(given.scalar),
    "tolist": lambda given: given.values.tolist(),
    "equal": lambda given: torch.equal(given.values, given.values + 1),
    "copy to the host": lambda given: given.values.cpu(),
    "copy to the device": lambda given: given.host_ids.cuda(),
    "copy from pinned memory": lambda given: given.host_ids.pin_memory().cuda(),
    "tensor from a list": lambda given: torch.tensor([1, 2], device="cuda"),
    "tensor from a number": lambda given: torch.tensor(1.0, device="cuda"),
    "nonzero": lambda given: given.values.nonzero(),
    "where of a mask alone": lambda given: torch.where(given.mask),
    "masked_select": lambda given: given.values.masked_select(given.mask),
    "index by a mask": lambda given: given.values[given.mask],
    "index by a list": lambda given: given.values[[0, 2]],
    "index by ids on the host": lambda given: given.values[given.host_ids],
    "put a tensor under a mask": lambda given: given.values.__setitem__(given.mask, given.scalar),
    "put a number at ids": lambda given: given.values.__setitem__(given.ids, 1.0),
    "put a number at a position": lambda given: given.values.__setitem__(0, 1.0),
    "masked_fill with a tensor": lambda given: given.values.masked_fill(given.mask, given.scalar),
    "repeat_interleave": lambda given: given.values.repeat_interleave(given.ids),
    "bincount": lambda given: given.ids.bincount(minlength=4),
    "histc without a range": lambda given: given.ids.histc(4),
    "unique": lambda given: given.ids.unique(),
    "unique_consecutive": lambda given: given.ids.unique_consecutive(),
    "isin with many candidates": lambda given: torch.isin(given.ids, torch.arange(100, device="cuda")),
    "one_hot": lambda given: F.one_hot(given.ids),
    "stream": lambda given: torch.cuda.current_stream().synchronize(),
}
NOT_WAITING = {
    "arithmetic": lambda given: (given.values * given.scalar + 1).sum(),
    "a scalar on the host": lambda given: given.values * torch.tensor(2.0),
    "full": lambda given: torch.full((2,), 1.0, device="cuda"),
    "any": lambda given: given.mask.any(),
    "where": lambda given: torch.where(given.mask, given.values, 0),
    "copy to the host": lambda given: given.values.to("cpu", non_blocking=True),
    "copy to the device": lambda given: given.host_ids.pin_memory().to("cuda", non_blocking=True),
    "index by ids": lambda given: given.values[given.ids],
    "put a number under a mask": lambda given: given.values.__setitem__(given.mask, 1.0),
    "put a number in a slice": lambda given: given.values.__setitem__(slice(2), 1.0),
    "put a tensor at ids": lambda given: given.values.__setitem__(given.ids, given.scalar),
    "repeat_interleave": lambda given: given.values.repeat_interleave(given.ids, output_size=6),
    "histc": lambda given: given.ids.histc(4, 0, 3),
    "isin with few candidates": lambda given: torch.isin(given.ids, given.ids),
    "one_hot": lambda given: F.one_hot(given.ids, 4),
    "event": lambda given: torch.cuda.current_stream().record_event().synchronize(),
}
MIXING = {
    "add": lambda given: given.ids + given.host_ids,
    "cat": lambda given: torch.cat([given.ids, given.host_ids]),
    "stack of scalars": lambda given: torch.stack([given.scalar, torch.tensor(1.0)]),
    "write to a scalar on the host": lambda given: torch.tensor(1.0).add_(given.scalar),
    "product": lambda given: given.values[None] @ torch.ones(4, 1),
    "embedding": lambda given: F.embedding(given.host_ids, given.values[:, None]),
    "index of a host tensor": lambda given: given.host_ids[given.ids],
    "put values from the host": lambda given: given.values.index_put_((given.ids,), torch.ones(4)),
    "foreach": lambda given: torch._foreach_add_([given.ids], [given.host_ids]),
    "generator": lambda given: torch.rand(2, device="cuda", generator=torch.Generator()),
}


@pytest.fixture
def given():
    """Small tensors, which are on the device unless their name says otherwise."""
    ids = torch.arange(4, device="cuda")
    return SimpleNamespace(ids=ids, host_ids=ids.cpu(), values=ids.float(), mask=ids > 1, scalar=ids.float().sum())


@contextmanager
def sync_debug_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def find_waits(function, *arguments):
    """Return the file and line of each wait in a call."""
    with warnings.catch_warnings(record=True) as caught, sync_debug_mode("warn"):
        warnings.simplefilter("always")
        function(*arguments)
    return [(warning.filename, warning.lineno) for warning in caught if WAIT_MESSAGE in str(warning.message)]


@pytest.mark.parametrize("name", WAITING)
def test_an_operation_that_needs_values_on_the_host_waits(given, name):
    assert find_waits(WAITING[name], given)
    with sync_debug_mode("error"), pytest.raises(RuntimeError, match=WAIT_MESSAGE):
        WAITING[name](given)


@pytest.mark.parametrize("name", NOT_WAITING)
def test_other_operations_do_not_wait(given, name):
    assert find_waits(NOT_WAITING[name], given) == []


def test_a_wait_is_reported_at_the_line_that_caused_it(given):
    assert find_waits(lambda: given.scalar.item()) == [(__file__, inspect.currentframe().f_lineno)]


def test_a_wait_in_a_backward_pass_is_reported(given):
    loss = given.values.requires_grad_()[given.mask].sum()
    assert find_waits(loss.backward)


@pytest.mark.parametrize("name", MIXING)
def test_a_tensor_on_the_host_is_refused(given, name):
    with pytest.raises(RuntimeError, match=r"same device|device type for generator"):
        MIXING[name](given)


def test_tensors_of_two_gpus_meet_only_in_a_copy(given):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(1):
        other = given.ids.to("cuda")
    assert (other.device.index, torch.cuda.current_device()) == (1, 0)
    assert (other + other).tolist() == [0, 2, 4, 6]
    with pytest.raises(RuntimeError, match="same device"):
        other + given.ids


def test_views_results_and_copies_stay_on_the_device(given):
    out = torch.empty(0, device="cuda")
    assert torch.add(given.values, 1, out=out) is out
    out.view(2, 2)[0].zero_()
    for tensor in (out, copy.deepcopy(out), pickle.loads(pickle.dumps(out))):
        assert tensor.is_cuda and tensor.tolist() == [0, 0, 3, 4]


def test_autocast_has_the_lists_of_cuda():
    matrix = torch.ones(2, 2, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.float16):
        product = matrix @ matrix
        # A CPU's autocast leaves these three in half precision.
        results = [product.softmax(-1), product.sum(), F.layer_norm(product, [2])]
    assert product.dtype == torch.float16
    assert {result.dtype for result in results} == {torch.float32}
    (results[0] * torch.eye(2, device="cuda")).sum().backward()
    assert matrix.grad.dtype == torch.float32


def test_a_product_of_bf16_is_bf16_wherever_it_is_written():
    left = torch.ones(2, 3, dtype=torch.bfloat16, device="cuda")
    product = left @ left.T
    out = torch.mm(left, left.T, out=left.new_empty(0))
    out.T.addmm_(left, left.T)
    assert (product.dtype, product.tolist(), out.tolist()) == (torch.bfloat16, [[3, 3]] * 2, [[6, 6]] * 2)
    with pytest.raises(RuntimeError, match="same dtype"):
        left @ left.T.float()


def test_a_product_of_bf16_can_be_summed_in_float32():
    left = torch.ones(1, 257, dtype=torch.bfloat16, device="cuda")  # bf16 has no 257
    total = torch.mm(left, left.T, out_dtype=torch.float32)
    assert total.item() == 257
    assert torch.addmm(total, left, left.T, out_dtype=torch.float32, alpha=2).item() == 771
    torch.addmm(total, left, left.T, out_dtype=torch.float32, out=total)
    assert total.item() == 514
    torch.mm(left, left.T, out_dtype=torch.float32, out=total)
    assert total.item() == 257
    with pytest.raises(RuntimeError, match="out_dtype"):
        torch.mm(left, left.T, out_dtype=torch.float64)


def test_flash_attention_takes_half_precision_without_a_mask():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with flash attention")

    def can_use_flash(dtype, mask=None, key_heads=4, enable_gqa=False):
        query = torch.ones(1, 4, 8, 64, dtype=dtype, device="cuda")
        key = query[:, :key_heads]
        params = torch.backends.cuda.SDPAParams(query, key, key, mask, 0.0, mask is None, enable_gqa)
        return torch.backends.cuda.can_use_flash_attention(params)

    assert can_use_flash(torch.bfloat16)
    assert can_use_flash(torch.bfloat16, key_heads=2, enable_gqa=True)
    assert not can_use_flash(torch.bfloat16, key_heads=2)
    assert not can_use_flash(torch.float32)
    assert not can_use_flash(torch.bfloat16, mask=torch.ones(8, 8, dtype=torch.bool, device="cuda"))


def test_the_device_draws_from_a_generator_of_its_own():
    def drop():
        return F.dropout(torch.ones(100, device="cuda")).tolist()

    host_state = torch.get_rng_state()
    torch.cuda.manual_seed(1)
    first = drop()
    assert torch.equal(torch.get_rng_state(), host_state)
    assert drop() != first
    torch.cuda.manual_seed(1)
    assert drop() == first


def test_each_thread_has_its_own_current_stream():
    side = torch.cuda.Stream()
    seen = []
    with torch.cuda.stream(side):
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_stream()))
        thread.start()
        thread.join()
        seen.append(torch.cuda.current_stream())
    assert seen == [torch.cuda.default_stream(), side]
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != side


def test_a_backward_pass_runs_on_the_stream_of_its_forward_pass():
    side = torch.cuda.Stream()
    seen = []
    with torch.cuda.stream(side):
        doubled = torch.ones((), device="cuda", requires_grad=True) * 2
    doubled.register_hook(lambda _: seen.append(torch.cuda.current_stream()))
    torch.cuda.current_stream().wait_stream(side)
    doubled.backward()
    assert seen == [side]


def test_memory_is_counted_while_a_tensor_or_its_view_lives():
    size = 1 << 19
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    view = (torch.zeros(size, dtype=torch.uint8, device="cuda") + 1)[:1]
    assert torch.cuda.memory_allocated() == before + size
    del view
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_reserved() >= torch.cuda.max_memory_allocated() == before + 2 * size


def test_more_than_the_free_memory_is_refused():
    free, total = torch.cuda.mem_get_info()
    assert 0 < free < total
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(total, dtype=torch.uint8, device="cuda")


def test_only_pinned_memory_is_pinned():
    assert torch.ones(2).pin_memory().is_pinned()
    assert not torch.ones(2).is_pinned()
