"""The emulated NCCL, with a thread for each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from raypipe.transports.gloo import new_gloo_group
from tests import emulated_cuda

pytestmark = [pytest.mark.gpu, pytest.mark.emulated_gpu]


@pytest.fixture
def groups():
    """Both ends of a communicator that has not connected yet."""
    store = dist.HashStore()
    return [dist.ProcessGroupNCCL(store, rank, 2, dist.ProcessGroupNCCL.Options()) for rank in range(2)]


@pytest.fixture
def log():
    log = emulated_cuda.nccl_log()
    log.clear()
    return log


def all_reduce(groups, devices=("cuda:0", "cuda:1")):
    """Have rank 0 add 1 and rank 1 add 2, and return what each gets."""

    def run_rank(group, device):
        tensor = torch.full((1,), group.rank() + 1.0, device=device)
        group.allreduce([tensor]).wait()
        return tensor.item()

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run_rank, groups, devices))


def test_every_rank_gets_the_sum(groups):
    assert all_reduce(groups) == [3, 3]


def test_messages_wait_for_their_receives_and_arrive_in_order_whatever_their_tags(groups):
    all_reduce(groups)
    sends = [groups[0].send([torch.full((2,), tag, device="cuda:0")], 1, tag) for tag in (5, 6)]
    assert not any(send.is_completed() for send in sends)
    buffers = torch.zeros(2, 2, dtype=torch.int64, device="cuda:1")
    receives = [groups[1].recv([buffer], 0, tag) for buffer, tag in zip(buffers, (6, 5), strict=True)]
    torch.cuda.synchronize()
    assert all(work.is_completed() for work in sends + receives)
    assert buffers.tolist() == [[5, 5], [6, 6]]


def test_nccl_refuses_host_tensors_and_gloo_sends_no_others(groups):
    with pytest.raises(ValueError, match="must be CUDA"):
        groups[0].send([torch.ones(1)], 1, 0)
    gloo = new_gloo_group(dist.HashStore(), 0, 1, "127.0.0.1")
    with pytest.raises(RuntimeError, match="CUDA tensor"):
        gloo.send([torch.ones(1, device="cuda")], 0, 0)


def test_two_ranks_on_one_card_are_refused(groups):
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        all_reduce(groups, devices=("cuda:0", "cuda:0"))


def test_the_log_has_each_call_with_its_stream(groups, log):
    all_reduce(groups)
    log.clear()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        receive = groups[0].recv([torch.ones(1, device="cuda:0")], 1, 0)
    groups[1].send([torch.ones(1, device="cuda:1")], 0, 0)
    receive.wait()
    groups[1].shutdown()
    groups[0].abort()
    first, second = (group.number for group in groups)
    assert log == [
        ("recv", first, side.stream_id),
        ("send", second, 0),
        ("wait", first, 0),
        ("shutdown", second, 0),
        ("abort", first, 0),
    ]


def test_an_abort_ends_a_receive_that_nothing_answers_and_refuses_more(groups):
    all_reduce(groups)
    buffer = torch.ones(1, device="cuda:0")
    receive = groups[0].recv([buffer], 1, 0)
    groups[0].abort()
    for call in (receive.wait, lambda: groups[0].recv([buffer], 1, 0)):
        with pytest.raises(dist.DistBackendError, match="aborted"):
            call()


def test_the_fault_of_peer_access_has_its_cause_in_the_last_line(groups, monkeypatch):
    monkeypatch.setenv("EMULATED_NCCL_FAULT", "p2p")
    with pytest.raises(dist.DistBackendError) as caught:
        all_reduce(groups)
    first, code, heading, cause = str(caught.value).splitlines()
    assert first.startswith("NCCL error in: ") and "unhandled cuda error" in first
    assert code.startswith("ncclUnhandledCudaError: ")
    assert heading == "Last error:"
    assert cause == "Cuda failure 217 'peer access is not supported between these two devices'"


def test_a_hang_blocks_the_first_operation_and_lets_other_threads_run(monkeypatch):
    def start_first_operation():
        group = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)
        thread = threading.Thread(target=group.allreduce, args=([torch.ones(1, device="cuda")],), daemon=True)
        thread.start()
        return thread

    healthy = start_first_operation()
    healthy.join(60)
    monkeypatch.setenv("EMULATED_NCCL_FAULT", "hang")
    hung = start_first_operation()
    hung.join(1)
    assert hung.is_alive() and not healthy.is_alive()


@pytest.mark.parametrize("fault", ["hang", "p2p"])
def test_turning_peer_access_off_cures_a_fault(groups, monkeypatch, fault):
    monkeypatch.setenv("EMULATED_NCCL_FAULT", fault)
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert all_reduce(groups) == [3, 3]
