"""Links that hang, fail or corrupt their first transfer. tests/gpu/test_links.py has those over NCCL."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raypipe
from raypipe.runtime.links import _divide_into_rounds, _JointCall
from raypipe.transports.advice import advise_on_link, summarize_link_error
from raypipe.transports.base import Message
from raypipe.transports.gloo import GlooTransport
from tests import reference
from tests.harness import assert_matches, run_with_restarts, start_actors

# The layout of torch's message, with causes from NCCL's sources.
NCCL_ERROR = """NCCL error in: /pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:3699, unhandled system error \
(run with NCCL_DEBUG=INFO for details), NCCL version 2.27.3
ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
Last error:
{cause}"""


def hang(send, transport, peer, message):
    threading.Event().wait()


def send_zeros(send, transport, peer, message):
    return send(transport, peer, Message({key: 0 * tensor for key, tensor in message.tensors.items()}))


def die(send, transport, peer, message):
    os.kill(os.getpid(), signal.SIGKILL)


def launch_with_fault(fault, starts):
    """Return a function for `run_with_restarts`. In the first attempt, `fault` takes the place of stage 1's sends."""

    def install(device):
        send = GlooTransport.send
        GlooTransport.send = lambda *args: fault(send, *args)

    @contextmanager
    def start(config, devices, notify):
        with start_actors(config) as pipeline:
            if not starts:
                pipeline.on_device(1, install)
            starts.append(time.monotonic())
            yield pipeline

    return start


@pytest.mark.extended
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (hang, r"did not end within 2 s \(connect_timeout=2\)"),
        pytest.param(send_zeros, "failed. Stage 0: The data that arrived is not what was sent", marks=pytest.mark.slow),
    ],
)
def test_a_link_that_does_not_work_ends_the_run_with_the_fix(cluster, settings_for, rows, fault, outcome):
    starts = []
    message = f"The first transfer between stages 0 and 1 over gloo {outcome}.* GLOO_SOCKET_IFNAME.* transport=ray"
    with pytest.raises(raypipe.RunError, match=message):
        run_with_restarts(settings_for("gpt2", rows, connect_timeout=2), launch_with_fault(fault, starts))
    assert len(starts) == 1, "it was tried again"


@pytest.mark.slow
def test_a_stage_that_dies_during_the_first_transfer_is_a_lost_stage(cluster, settings_for, rows, capsys):
    settings = settings_for("gpt2", rows)
    assert_matches(run_with_restarts(settings, launch_with_fault(die, [])), reference.train(settings, rows))
    assert "The process of stage 1 died. Restarting from the last checkpoint (1 of 3)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cause", "is_within_node", "setting"),
    [
        ("Cuda failure 217 'peer access is not supported between these two devices'", True, "NCCL_P2P_DISABLE=1"),
        ("Error while creating shared memory segment /dev/shm/nccl-Ab12Cd (size 9637888)", True, "--shm-size"),
        ("socketStartConnect: Connect to 172.17.0.1<40321> failed : No route to host", False, "NCCL_SOCKET_IFNAME"),
        ("Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'", True, "Update"),
    ],
)
def test_an_error_of_nccl_is_told_by_its_last_line_with_the_setting_that_helps(cause, is_within_node, setting):
    summary = summarize_link_error(NCCL_ERROR.format(cause=cause))
    assert summary == f"NCCL's last error: {cause}."
    assert setting in advise_on_link("nccl", summary, is_within_node)


def test_an_error_of_nccl_with_no_last_line_is_told_by_its_kind():
    assert summarize_link_error(NCCL_ERROR.format(cause="")).startswith("ncclSystemError: System call")


@given(st.lists(st.sets(st.integers(0, 7), min_size=2, max_size=3).map(tuple)))
def test_every_link_is_opened_once_and_no_worker_opens_two_at_a_time(links):
    calls = [_JointCall(workers, (number,)) for number, workers in enumerate(links)]
    rounds = _divide_into_rounds(calls)
    assert sorted(call for calls in rounds for call in calls) == sorted(calls)
    for calls in rounds:
        workers = [worker for call in calls for worker in call.workers]
        assert len(workers) == len(set(workers))
