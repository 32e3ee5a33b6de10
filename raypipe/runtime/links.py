"""Opening, timing and closing the links between workers, from the driver and under a deadline.

A link that is set up wrongly often hangs at its first transfer, while its workers go on answering pings. So the driver
has each link make that transfer before any weight is loaded, and knows which one failed.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import ray

from raypipe.engine.devices import LinkSpeed
from raypipe.errors import BrokenLinkError, DeadlineError, LinkSetupError, StageLostError
from raypipe.generation.decoding import find_generation_links
from raypipe.runtime.connections import Connections, StoreAddress, WorkerGroup
from raypipe.runtime.rpc import CallThread, StageClient
from raypipe.runtime.supervisor import StageSupervisor
from raypipe.schedules.build import build_evaluation_program, build_training_program
from raypipe.schedules.plan import Plan
from raypipe.transports.advice import advise_on_link

_TIMING_DEADLINES = 5  # timing a link moves half a gigabyte, so it gets this many times the deadline


class _JointCall(NamedTuple):
    """A call of a method of `Connections` that several workers have to make at once."""

    workers: tuple[int, ...]
    args: tuple[Any, ...]


def list_worker_groups(plan: Plan) -> list[WorkerGroup]:
    """Return the groups in which a plan's workers connect: those of each replica, and then those of each stage."""
    workers = tuple(range(plan.workers))
    groups = []
    if plan.stages > 1:
        links = build_training_program(plan).links | build_evaluation_program(plan).links | find_generation_links(plan)
        for replica in range(plan.replicas):
            same_replica = workers[replica * plan.stages : (replica + 1) * plan.stages]
            groups.append(WorkerGroup(f"replica {replica}", same_replica, frozenset(links)))
    if plan.replicas > 1:
        all_pairs = frozenset(permutations(range(plan.replicas), 2))
        for stage in range(plan.stages):
            groups.append(WorkerGroup(f"stage {stage}", workers[stage :: plan.stages], all_pairs, True))
    return groups


class LinkManager:
    """Has workers connect, and raises `LinkSetupError` if they can't. Those workers may then be blocked for good.

    Args:
        supervisor: The supervisor of the workers.
        clients: A client for each worker.
        nodes: The node of each worker.
        rendezvous_folder: A folder on the driver's node, for `FileStore`s.
        timeout: The seconds that connecting a group, or the first transfer on a link, may take.
    """

    def __init__(
        self,
        supervisor: StageSupervisor,
        clients: list[StageClient],
        nodes: list[str],
        rendezvous_folder: Path,
        timeout: float,
    ) -> None:
        self.nodes = nodes
        self.timeout = timeout
        self._supervisor = supervisor
        self._clients = clients
        self._rendezvous_folder = rendezvous_folder

    def open(self, transport: str, groups: Sequence[WorkerGroup]) -> None:
        """Have the workers join their groups, and make the first transfer on every link."""
        if not groups:
            return
        store_address = self._new_store_address()
        joins = []
        first_transfers = []
        first_all_reduces = []
        for group in groups:
            joins.append(_JointCall(group.workers, (group, transport, store_address, self._clients)))
            if group.is_replica_group:
                first_all_reduces.append(_JointCall(group.workers, (group,)))
                continue
            for sender, receiver in sorted(group.links):
                ends = (group.workers[sender], group.workers[receiver])
                first_transfers.append(_JointCall(ends, (group, sender, receiver)))

        for method, calls, action in (
            (Connections.join, joins, "Connecting"),
            (Connections.open_link, first_transfers, "The first transfer between"),
            (Connections.open_replica_group, first_all_reduces, "The first all-reduce between"),
        ):
            for simultaneous_calls in _divide_into_rounds(calls):
                with self._explaining_failure(transport, action, simultaneous_calls):
                    self._call(method, simultaneous_calls, self.timeout)

    def close(self, groups: Sequence[WorkerGroup]) -> None:
        """Have the workers leave their groups."""
        for calls in _divide_into_rounds([_JointCall(group.workers, (group,)) for group in groups]):
            try:
                self._call(Connections.leave, calls, self.timeout)
            except DeadlineError as error:
                raise StageLostError(
                    f"Stage {error.workers[0]} has not closed its links within connect_timeout={self.timeout:g} s."
                ) from None

    def time_link(self, transport: str, first: int, second: int) -> LinkSpeed:
        """Connect two workers, measure their link, and disconnect them."""
        group = WorkerGroup("link timing", (first, second), frozenset({(0, 1), (1, 0)}))
        self.open(transport, [group])
        calls = [_JointCall(group.workers, (group,))]
        with self._explaining_failure(transport, "A large transfer between", calls):
            speed: LinkSpeed = self._call(Connections.time_link, calls, _TIMING_DEADLINES * self.timeout)[0]
        self.close([group])
        return speed

    def _call(self, method: Any, calls: Sequence[_JointCall], timeout: float) -> list[Any]:
        refs = {}
        for call in calls:
            for worker in call.workers:
                refs[worker] = self._clients[worker].submit(CallThread.MAIN, "on_connections", method, *call.args)
        return self._supervisor.gather(refs, timeout=timeout)

    @contextmanager
    def _explaining_failure(self, transport: str, action: str, calls: Sequence[_JointCall]) -> Iterator[None]:
        """Turn a hang or an error of `calls` into a `LinkSetupError`, unless a stage was lost, which explains it."""
        try:
            yield
            return
        except DeadlineError as error:
            worker = error.workers[0]
            outcome = f"did not end within {error.seconds:g} s (connect_timeout={self.timeout:g})."
        except BrokenLinkError as error:
            worker = error.worker
            outcome = f"failed. {error}"

        with suppress(DeadlineError):  # a stage that spins inside a library may not answer
            everyone = range(len(self._clients))
            self._supervisor.call(everyone, "ping", thread=CallThread.CONTROL, timeout=self._supervisor.verdict_seconds)

        workers = next(call.workers for call in calls if worker in call.workers)
        *others, last = sorted(workers)
        stages = f"stages {', '.join(map(str, others))} and {last}"
        is_within_node = len({self.nodes[worker] for worker in workers}) == 1
        advice = advise_on_link(transport, outcome, is_within_node)
        raise LinkSetupError(f"{action} {stages} over {transport} {outcome}", advice, transport)

    def _new_store_address(self) -> StoreAddress:
        """Return the address of a fresh store, through which the workers find each other.

        A TCP store is one more open port, so a file serves when all workers are on the driver's node.
        """
        if set(self.nodes) == {ray.get_runtime_context().get_node_id()}:
            return self._rendezvous_folder / uuid.uuid4().hex
        address: StoreAddress = self._supervisor.call([0], "on_connections", Connections.start_tcp_store)[0]
        return address


def _divide_into_rounds(calls: Sequence[_JointCall]) -> list[list[_JointCall]]:
    """Divide calls into rounds in which no worker has two, so that none waits for a worker that is busy."""
    rounds: list[list[_JointCall]] = []
    for call in calls:
        for round_calls in rounds:
            if all(set(call.workers).isdisjoint(other.workers) for other in round_calls):
                round_calls.append(call)
                break
        else:
            rounds.append([call])
    return rounds
