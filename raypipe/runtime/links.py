"""Opening, timing and closing the links between workers, from the driver and under a deadline.

A link that is set up wrongly often hangs at its first transfer, while its workers go on answering pings. So the driver
has each link make that transfer before any weight is loaded, and knows which one failed.
"""

import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import ray

from raypipe.engine.devices import LinkSpeed
from raypipe.errors import BrokenLinkError, DeadlineError, LinkSetupError, RunError, StageDiedError, StageLostError
from raypipe.generation.decoding import find_generation_links
from raypipe.runtime.connections import Connections, StoreAddress, WorkerGroup
from raypipe.runtime.rpc import CallThread, StageClient, submit_on_node
from raypipe.runtime.supervisor import StageSupervisor
from raypipe.schedules.build import build_evaluation_program, build_training_program
from raypipe.schedules.plan import Plan
from raypipe.transports.advice import NCCL_CAUSE_HEADING, advise_on_link, summarize_link_error

_log = logging.getLogger(__name__)

_TIMING_DEADLINES = 5  # timing a link moves half a gigabyte, so it gets this many times the deadline
_OUTPUT_WAIT_SECONDS = 15.0
_OUTPUT_BYTES = 8192


class _JointCall(NamedTuple):
    """A call of a method of `Connections` that several workers have to make at once."""

    workers: tuple[int, ...]
    args: tuple[Any, ...]


def list_worker_groups(plan: Plan, *others: Plan) -> list[WorkerGroup]:
    """Return the groups in which a plan's workers connect: those of each replica, and then those of each stage.

    They also have the links of `others`, which are plans with the same layout.
    """
    workers = tuple(range(plan.workers))
    groups = []
    if plan.stages > 1:
        links = build_training_program(plan).links | build_evaluation_program(plan).links | find_generation_links(plan)
        links = links.union(*(build_training_program(other).links for other in others))
        for replica in range(plan.replicas):
            same_replica = workers[replica * plan.stages : (replica + 1) * plan.stages]
            groups.append(WorkerGroup(f"replica {replica}", same_replica, frozenset(links)))
    if plan.replicas > 1:
        for stage in range(plan.stages):
            groups.append(_make_replica_group(f"stage {stage}", workers[stage :: plan.stages]))
    return groups


def _make_replica_group(name: str, workers: tuple[int, ...]) -> WorkerGroup:
    return WorkerGroup(name, workers, frozenset(permutations(range(len(workers)), 2)), is_replica_group=True)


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
        self._output_files: list[list[str]] = []

    def open(self, transport: str, groups: Sequence[WorkerGroup]) -> None:
        """Have the workers join their groups, and make the first transfer on every link."""
        if not groups:
            return
        self._output_files = self._supervisor.call(range(len(self._clients)), "find_output_files")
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

    def check_all_reduce(self, transport: str) -> None:
        """Connect all workers as the replicas of one stage, make one all-reduce, and disconnect them."""
        group = _make_replica_group("all-reduce check", tuple(range(len(self._clients))))
        self.open(transport, [group])
        self.close([group])

    def _call(self, method: Any, calls: Sequence[_JointCall], timeout: float) -> list[Any]:
        refs = {}
        for call in calls:
            for worker in call.workers:
                refs[worker] = self._clients[worker].submit(CallThread.MAIN, "on_connections", method, *call.args)
        return self._supervisor.gather(refs, timeout=timeout)

    @contextmanager
    def _explaining_failure(self, transport: str, action: str, calls: Sequence[_JointCall]) -> Iterator[None]:
        """Turn a hang or an error of `calls` into a `LinkSetupError`, unless a lost stage explains it."""
        try:
            yield
            return
        except DeadlineError as error:
            worker = error.workers[0]
            outcome = f"did not end within {error.seconds:g} s (connect_timeout={self.timeout:g})."
        except BrokenLinkError as error:
            worker = error.worker
            outcome = f"failed. {error}"
        except StageDiedError as error:
            raise self._explain_death(error, transport, action, calls) from None

        everyone = range(len(self._clients))
        try:
            with suppress(DeadlineError):  # a stage that spins inside a library may not answer
                timeout = self._supervisor.verdict_seconds
                self._supervisor.call(everyone, "ping", thread=CallThread.CONTROL, timeout=timeout)
        except StageDiedError as error:
            raise self._explain_death(error, transport, action, calls) from None
        workers = next(call.workers for call in calls if worker in call.workers)
        for end in workers:
            self._log_output(end)
        raise self._make_error(transport, action, workers, outcome)

    def _explain_death(
        self, error: StageDiedError, transport: str, action: str, calls: Sequence[_JointCall]
    ) -> RunError:
        """When NCCL fails in the middle of a transfer, torch prints the error and aborts the process."""
        workers = next((call.workers for call in calls if error.worker in call.workers), None)
        if transport != "nccl" or workers is None:
            return error
        outcome = f"failed. {error}"
        output = self._log_output(error.worker)
        if NCCL_CAUSE_HEADING in output:
            outcome += f" {summarize_link_error(output)}"
        return self._make_error(transport, action, workers, outcome, is_crash=True)

    def _log_output(self, worker: int) -> str:
        """Log and return the end of what a worker has printed, even if it has died."""
        output = ""
        with suppress(ray.exceptions.RayError):
            ref = submit_on_node(self.nodes[worker], _read_ends_of_files, self._output_files[worker])
            output = ray.get(ref, timeout=_OUTPUT_WAIT_SECONDS)
        _log.error("The end of the output of stage %d:\n%s", worker, output)
        return output

    def _make_error(
        self, transport: str, action: str, workers: Sequence[int], outcome: str, is_crash: bool = False
    ) -> LinkSetupError:
        *others, last = sorted(workers)
        problem = f"{action} stages {', '.join(map(str, others))} and {last} over {transport} {outcome}"
        is_within_node = len({self.nodes[worker] for worker in workers}) == 1
        return LinkSetupError(problem, advise_on_link(transport, outcome, is_within_node), transport, is_crash)

    def _new_store_address(self) -> StoreAddress:
        """Return the address of a fresh store, through which the workers find each other.

        A TCP store is one more open port, so a file serves when all workers are on the driver's node.
        """
        if set(self.nodes) == {ray.get_runtime_context().get_node_id()}:
            return self._rendezvous_folder / uuid.uuid4().hex
        address: StoreAddress = self._supervisor.call([0], "on_connections", Connections.start_tcp_store)[0]
        return address


def _read_ends_of_files(paths: Sequence[str]) -> str:
    texts = []
    for path in filter(os.path.isfile, paths):
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - _OUTPUT_BYTES))
            texts.append(file.read().decode(errors="replace"))
    return "\n".join(texts)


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
