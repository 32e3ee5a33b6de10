"""A pipeline of Ray actors in one placement group, as the driver sees it."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raypipe.config import Config
from raypipe.disk import cache_folder
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Device, Link, Watcher
from raypipe.engine.stage import Stage
from raypipe.errors import ConfigError, PeerLostError, RaypipeError, RunError, StageLostError, first_line
from raypipe.plan import Plan
from raypipe.runtime.actor import CONCURRENCY_GROUPS, Failure, Meeting, StageActor

T = TypeVar("T")
_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 5.0  # how long a broken link may wait for its cause to be reported
_REMIND_SECONDS = 60.0

# glibc gives large blocks back to the system at once, so every step would fault its tensors in again. These keep
# the blocks, and ask for huge pages.
CPU_ALLOCATOR = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@contextmanager
def actor_pipeline(
    config: Config, resources: dict[str, float], say: Callable[[str], None]
) -> Iterator["ActorPipeline"]:
    """Start an actor for each stage of each replica, and end them all however the block ends."""
    group = ray.util.placement_group([resources] * config.workers, strategy="PACK")
    actors: list[Any] = []
    meetings = TemporaryDirectory(dir=cache_folder("meetings"), ignore_cleanup_errors=True)
    try:
        patience = 5.0
        while not group.wait(patience):
            wanted = " and ".join(f"{amount:g} {kind}" for kind, amount in resources.items())
            free = " and ".join(f"{ray.available_resources().get(kind, 0):g} {kind}" for kind in resources)
            say(
                f"Waiting for the cluster to provide {wanted} for each of {config.workers} stages; {free} are free. "
                "To ask for less, lower stages or cpus_per_stage."
            )
            patience = _REMIND_SECONDS
        threads = max(1, int(resources["CPU"]))
        environment = {"OMP_NUM_THREADS": str(threads)} | (CPU_ALLOCATOR if config.device == "cpu" else {})
        environment |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if config.deterministic else {}
        actor_class = ray.remote(concurrency_groups=CONCURRENCY_GROUPS)(StageActor)
        for index in range(config.workers):
            options = actor_class.options(
                num_cpus=resources["CPU"],
                num_gpus=resources.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
                runtime_env={"env_vars": environment},
            )
            actors.append(options.remote(index, config.device, threads))
        yield ActorPipeline(actors, Path(meetings.name))
    finally:
        for actor in actors:
            ray.kill(actor)
        ray.util.remove_placement_group(group)
        meetings.cleanup()


class ActorPipeline:
    def __init__(self, actors: list[Any], meetings: Path) -> None:
        self.actors, self._meetings = actors, meetings
        described = self._call(range(len(actors)), "describe")
        sharing = Counter(pool for _, pool in described)
        self.devices: list[Device] = [each._replace(memory=each.memory // sharing[pool]) for each, pool in described]

    def on_device(self, worker: int, function: Callable[[torch.device], T]) -> T:
        return self._call([worker], "on_device", function)[0]

    def time_link(self, transport: str, first: int, second: int) -> Link:
        pair = [first, second]
        return Link(*self._call(pair, "time_link", transport, pair, self._meeting(), [self.actors[i] for i in pair])[0])

    def require(self, paths: list[Path]) -> None:
        for stage, missing in enumerate(self._call(self._all, "missing", paths)):
            if missing:
                raise ConfigError(
                    f"Stage {stage} runs on a node that can't see {missing[0]}. Put `out`, a model's folder and "
                    "the cache (RAYPIPE_CACHE) on a disk that all nodes share."
                )

    def load(self, job: Job, plan: Plan, logs: Path) -> None:
        self._call(self._all, "load", job, plan, logs, self._meeting(), self.actors)

    def each(self, method: Callable[[Stage], Any], watch: Watcher | None = None) -> list[Any]:
        return self._call(self._all, "run", method, watch=watch)

    @property
    def _all(self) -> range:
        return range(len(self.actors))

    def _meeting(self) -> Meeting:
        """torch's TCP store is one more open port, so stages on one node meet in a file."""
        if len({each.node for each in self.devices}) == 1:
            return self._meetings / uuid.uuid4().hex
        return self._call([0], "serve_store")[0]

    def _call(self, workers: Sequence[int], method: str, *args: Any, watch: Watcher | None = None) -> list[Any]:
        """Wait on all stages at once: when one fails, its peers stay blocked for good."""
        calls = {self.actors[worker].attempt.remote(method, *args): worker for worker in workers}
        results: dict[int, Any] = {}
        symptom: tuple[float, PeerLostError] | None = None
        while calls:
            done, _ = ray.wait(list(calls), timeout=_POLL_SECONDS)
            for call in done:
                stage = calls.pop(call)
                try:
                    results[stage] = _get(stage, call)
                except PeerLostError as error:
                    symptom = symptom or (time.monotonic(), error)
            if symptom and (not calls or time.monotonic() - symptom[0] > _GRACE_SECONDS):
                raise StageLostError(str(symptom[1]))
            if watch is not None and not (done and calls):
                asked = [actor.progress.remote() for actor in self.actors]
                watch([_get(stage, call) for stage, call in enumerate(asked)])
        return [results[stage] for stage in workers]


def _get(stage: int, call: Any) -> Any:
    try:
        result = ray.get(call)
    except ray.exceptions.RayTaskError as error:
        _log.error("Stage %d:\n%s", stage, error)
        raise RunError(f"Stage {stage} failed: {type(error.cause).__name__}: {first_line(error.cause)}.") from None
    except ray.exceptions.RayError as error:
        _log.error("Stage %d:\n%s", stage, error)
        if getattr(error, "actor_init_failed", False):
            cause = str(error).strip().splitlines()[-1]
            raise RunError(f"Stage {stage} could not start: {cause}. Is raypipe installed on every node?") from None
        how = "ran out of memory" if isinstance(error, ray.exceptions.OutOfMemoryError) else "died"
        raise StageLostError(f"The process of stage {stage} {how}.") from None
    if isinstance(result, Failure):
        _log.error("Stage %d:\n%s", stage, result.trace)
        raise _error(stage, result)
    return result


def _error(stage: int, failure: Failure) -> BaseException:
    if failure.kind is not None and issubclass(failure.kind, RaypipeError):
        return failure.kind(failure.message if failure.kind is ConfigError else f"Stage {stage}: {failure.message}")
    if failure.name == "ActorDiedError":  # from a send through the object store
        return PeerLostError(f"Stage {stage} lost its peer.")
    message = f"Stage {stage} failed: {failure.name}: {failure.message.strip()}"
    if failure.name == "OutOfMemoryError":
        message = (
            f"Stage {stage} ran out of GPU memory. Resume with recompute=true or more stages, "
            "or start in a new out with a higher agg."
        )
    error = RunError(message)
    error.add_note(failure.trace)
    return error
