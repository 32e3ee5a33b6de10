"""The `Trainer` of a trial on shared stages."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from raypipe.config import Config, Devices
from raypipe.engine.job import Job
from raypipe.engine.pipeline import Notify, Pipeline
from raypipe.errors import SharingError, StageLostError
from raypipe.schedules.plan import Plan
from raypipe.trainer.preparation import PreparedRun, prepare
from raypipe.trainer.sharing_coordinator import SharingCoordinator
from raypipe.trainer.trainer import Trainer


@dataclass(frozen=True)
class _SharedLauncher:
    """The `Launcher` of one trial on shared stages."""

    stages: SharingCoordinator
    kind: int

    def choose_devices(self, config: Config) -> Devices:
        return self.stages.devices

    def start(self, config: Config, devices: Devices, notify: Notify) -> AbstractContextManager[Pipeline]:
        return self.stages.join(self.kind)


class SharedTrainer(Trainer):
    """Trains one trial on shared stages. It raises `SharingError` if the trial has to go on alone.

    `kind` is the index of the trial's workload among those of `stages`. The other arguments are those of `Trainer`.
    """

    def __init__(self, stages: SharingCoordinator, kind: int, config: Config, *args: Any, **options: Any) -> None:
        config = config.with_changes(**asdict(stages.devices))
        super().__init__(config, *args, launcher=_SharedLauncher(stages, kind), **options)
        self._stages = stages
        self._kind = kind

    @contextmanager
    def _prepare(self) -> Iterator[PreparedRun]:
        """Take the graph that was planned for. A new trace could take another thread's random draw for the model's."""
        yield prepare(self.config, self.display, known_graph=self._stages.workloads[self._kind].graph)

    def _make_plan(self, job: Job, pipeline: Pipeline) -> Plan:
        plan = self._stages.get_plan(self._kind).plan
        planned = self._stages.jobs[self._kind].config.with_changes(agg=plan.agg)
        for key in ("agg", "precision"):
            if job.config.get(key) not in (None, planned.get(key)):
                raise SharingError(
                    f"It began with {key}={job.config.get(key)}, and the others have {planned.get(key)}."
                )
        return plan

    def _record_run(self, prepared: PreparedRun, job: Job, plan: Plan) -> None:
        super()._record_run(prepared, job, plan)
        self.folder.mark_shared()

    def _give_reference(self, prepared: PreparedRun, job: Job, plan: Plan, pipeline: Pipeline) -> None:
        with self._stages.alone_in_reference_pass() if job.task.needs_reference else nullcontext():
            super()._give_reference(prepared, job, plan, pipeline)

    def _handle_lost_stage(self, error: StageLostError) -> None:
        """Stages that keep dying may be another trial's doing, so this one then goes on alone."""
        if isinstance(error, SharingError):
            raise error
        if 0 < self.config.retries == self._restart_policy.restarts:
            raise SharingError(f"{error} The shared stages have had their {self.config.retries} retries.")
        super()._handle_lost_stage(error)
