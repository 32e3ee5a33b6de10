"""Each transport delivers any message whole and in order."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from raypipe.engine.pipeline import LocalPipeline, run_blocking
from raypipe.engine.stage import Stage
from raypipe.schedules.build import evaluation_program, training_program
from raypipe.transports.base import Header, Inbox, Message, Rendezvous, payload
from raypipe.transports.gloo import GlooTransport, gloo_group
from raypipe.transports.local import local_transports
from raypipe.transports.nccl import NcclTransport
from raypipe.transports.object_refs import deliver
from tests import reference
from tests.harness import assert_matches, run

CPU = torch.device("cpu")
HOST = "127.0.0.1"


def nccl_on_gloo(wiring):
    """The NCCL transport's own code, with a gloo group for each link: no tags, and a send waits for its receive."""
    return NcclTransport(wiring, lambda store, rank: gloo_group(store, rank, 2, HOST))


def connected(make, stages, links):
    store = dist.HashStore()
    with ThreadPoolExecutor(stages) as threads:
        return list(
            threads.map(make, [Rendezvous(each, stages, frozenset(links), CPU, HOST, store) for each in range(stages)])
        )


def messages():
    torch.manual_seed(0)
    return [
        Message({"a": torch.randn(3, 5), (1, 2): torch.randn(4, 6).T[1:]}, metadata={"shapes": [1, 2]}),
        Message({}),
        Message({"scalar": torch.tensor(2.5, dtype=torch.float64), "empty": torch.empty(0, 7)}),
        Message({"mask": torch.rand(9) > 0.5, "half": torch.randn(5).bfloat16(), "ids": torch.arange(6).expand(2, 6)}),
        Message({"one": torch.randn(4, 4)[:1, 2], "large": torch.randn(1_000_003)}, metadata="x" * 100_000),
    ]


def assert_same(received, sent):
    assert received.metadata == sent.metadata
    torch.testing.assert_close(received.tensors, sent.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("make", [GlooTransport, nccl_on_gloo, None], ids=["gloo", "nccl", "local"])
def test_shapes_and_dtypes_may_change_with_every_message_in_both_directions(make):
    ends = connected(make, 2, {(0, 1), (1, 0)}) if make else local_transports(2)
    sends = [ends[stage].send(1 - stage, message) for message in messages() for stage in (0, 1)]
    for stage in (0, 1):
        for sent in messages():
            assert_same(ends[stage].receive(1 - stage).result(), sent)
    assert [send.result() for send in sends] == [None] * 10


def test_gloo_delivers_messages_of_every_size_around_that_of_its_first_frame():
    sender, receiver = connected(GlooTransport, 2, {(0, 1)})
    for data, note in [*((size, 0) for size in range(2040, 2056)), *((8, size) for size in range(3700, 4200))]:
        sent = Message({"x": torch.randint(256, (data,), dtype=torch.uint8)}, metadata="x" * note)
        sender.send(1, sent)
        assert_same(receiver.receive(0).result(), sent)


def test_the_local_transport_holds_a_send_until_its_receive_and_reads_it_only_then():
    sender, receiver = local_transports(2)
    tensor = torch.zeros(1)
    send = sender.send(1, Message({"x": tensor}))
    assert not send.done()
    tensor += 1
    assert receiver.receive(0).result().tensors["x"].item() == 1
    assert send.done()


def test_object_refs_are_put_back_in_order_and_copied_out_of_the_store():
    inbox, sent = Inbox(), messages()
    arrays = [[part.numpy().copy() for part in payload(message)] for message in sent]
    for number in (3, 1, 0, 4, 2):
        deliver(inbox, 7, number, Header.of(sent[number]), arrays[number])
    for array in arrays[0]:
        array[:] = 0
    for message in sent:
        assert_same(inbox.next_from(7).result(timeout=0), message)


class ThreadedPipeline(LocalPipeline):
    """A thread for each stage, over the NCCL transport. Dropout is off, as the threads share a generator."""

    def load(self, job, plan, logs):
        links = training_program(plan).links | evaluation_program(plan).links
        ends = connected(nccl_on_gloo, plan.stages, links)
        self.stages = [Stage(job, plan, index, CPU, end) for index, end in enumerate(ends)]

    def run_on_stages(self, method, watch=None):
        with ThreadPoolExecutor(len(self.stages)) as threads:
            results = list(threads.map(lambda stage: run_blocking(method(stage)), self.stages))
        if watch:
            watch([stage.progress() for stage in self.stages])
        return results


@pytest.mark.sampled(4)
@pytest.mark.parametrize("alg", ["seq", "gpipe", "1f1b", "interleaved", "zero_bubble"])
@pytest.mark.parametrize("placement", [[0, 1, 2, 3], [0, 1, 1, 0], [0, 1, 0, 1], [2, 0, 1, 0]], ids=str)
def test_every_schedule_runs_on_the_nccl_transport(settings_for, rows, alg, placement):
    layout = {"stages": max(placement) + 1, "cuts": [f"transformer.h.{i}" for i in (1, 2, 3)], "placement": placement}
    settings = settings_for("gpt2", rows, rows, alg=alg, **layout)
    assert_matches(run(settings, ThreadedPipeline()), reference.train(settings, rows))
