"""Each transport delivers any message whole and in order."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.engine.pipeline import run_blocking
from raypipe.engine.stage import Stage
from raypipe.schedules.build import build_evaluation_program, build_training_program
from raypipe.transports.base import Inbox, Message, MessageHeader, Rendezvous, as_byte_buffers
from raypipe.transports.gloo import GlooTransport, new_gloo_group
from raypipe.transports.local import local_transports
from raypipe.transports.nccl import NcclTransport
from raypipe.transports.object_refs import deliver
from tests import reference
from tests.harness import assert_matches, run

CPU = torch.device("cpu")
HOST = "127.0.0.1"


def nccl_on_gloo(rendezvous):
    """The NCCL transport's own code, with a gloo group for each link: no tags, and a send waits for its receive."""
    return NcclTransport(rendezvous, lambda store, rank: new_gloo_group(store, rank, 2, HOST))


def connect_ranks(new_transport, world_size, links):
    """Return a transport for each rank. Creating one waits for the others, so each is created in its own thread."""
    store = dist.HashStore()

    def connect(rank):
        return new_transport(Rendezvous(rank, world_size, frozenset(links), CPU, HOST, store))

    with ThreadPoolExecutor(world_size) as threads:
        return list(threads.map(connect, range(world_size)))


def make_messages():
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


@pytest.mark.parametrize("new_transport", [GlooTransport, nccl_on_gloo, None], ids=["gloo", "nccl", "local"])
def test_shapes_and_dtypes_may_change_with_every_message_in_both_directions(new_transport):
    transports = connect_ranks(new_transport, 2, {(0, 1), (1, 0)}) if new_transport else local_transports(2)
    sends = []
    for message in make_messages():
        sends += [transports[0].send(1, message), transports[1].send(0, message)]
    for rank in (0, 1):
        for sent in make_messages():
            assert_same(transports[rank].receive(1 - rank).result(), sent)
    assert [send.result() for send in sends] == [None] * 10


def test_gloo_delivers_messages_of_every_size_around_that_of_its_first_frame():
    sender, receiver = connect_ranks(GlooTransport, 2, {(0, 1)})

    def assert_delivered(data_bytes, metadata_bytes):
        sent = Message({"x": torch.randint(256, (data_bytes,), dtype=torch.uint8)}, metadata="x" * metadata_bytes)
        sender.send(1, sent)
        assert_same(receiver.receive(0).result(), sent)

    for size in range(2040, 2056):  # around gloo.py's _MAX_INLINE_BYTES
        assert_delivered(data_bytes=size, metadata_bytes=0)
    for size in range(3700, 4200):  # around its _FRAME_BYTES, less the rest of the header
        assert_delivered(data_bytes=8, metadata_bytes=size)


def test_the_local_transport_holds_a_send_until_its_receive_and_reads_it_only_then():
    sender, receiver = local_transports(2)
    tensor = torch.zeros(1)
    send = sender.send(1, Message({"x": tensor}))
    assert not send.done()
    tensor += 1
    assert receiver.receive(0).result().tensors["x"].item() == 1
    assert send.done()


def test_object_refs_are_put_back_in_order_and_copied_out_of_the_store():
    inbox = Inbox()
    sender = 7
    sent = make_messages()
    arrays = []
    for message in sent:
        arrays.append([buffer.numpy().copy() for buffer in as_byte_buffers(message)])
    for number in (3, 1, 0, 4, 2):
        deliver(inbox, sender, number, MessageHeader.from_message(sent[number]), arrays[number])
    for array in arrays[0]:
        array[:] = 0
    for message in sent:
        assert_same(inbox.next_from(sender).result(timeout=0), message)


class ThreadedPipeline(LocalPipeline):
    """A thread for each stage, over the NCCL transport. Dropout is off, as the threads share a generator."""

    def load(self, job, plan, out):
        links = build_training_program(plan).links | build_evaluation_program(plan).links
        transports = connect_ranks(nccl_on_gloo, plan.stages, links)
        self.stages = [Stage(job, plan, index, CPU, transport) for index, transport in enumerate(transports)]

    def run_on_stages(self, function, on_progress=None):
        with ThreadPoolExecutor(len(self.stages)) as threads:
            results = list(threads.map(lambda stage: run_blocking(function(stage)), self.stages))
        if on_progress is not None:
            on_progress([stage.progress() for stage in self.stages])
        return results


@pytest.mark.sampled(4)
@pytest.mark.parametrize("alg", ["seq", "gpipe", "1f1b", "interleaved", "zero_bubble"])
@pytest.mark.parametrize("placement", [[0, 1, 2, 3], [0, 1, 1, 0], [0, 1, 0, 1], [2, 0, 1, 0]], ids=str)
def test_every_schedule_runs_on_the_nccl_transport(settings_for, rows, alg, placement):
    layout = {"stages": max(placement) + 1, "cuts": [f"transformer.h.{i}" for i in (1, 2, 3)], "placement": placement}
    settings = settings_for("gpt2", rows, rows, alg=alg, **layout)
    assert_matches(run(settings, ThreadedPipeline()), reference.train(settings, rows))
