"""The `Trainer`, which takes a run from its config to the exported model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from raypipe.checkpoint.export import Exporter
from raypipe.checkpoint.manager import CheckpointManager, SourceCheckpoint
from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config, Devices
from raypipe.console.display import Display
from raypipe.console.log_capture import LogCapture
from raypipe.console.summaries import format_training_summary
from raypipe.engine.job import Job, Workload
from raypipe.errors import RunError, StageLostError, StageMemoryError, Terminated
from raypipe.io.storage import is_disk_full
from raypipe.models.plain_module import load_exported
from raypipe.results.output_folder import DAMAGE_KEY
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import Result, RunTables
from raypipe.runtime.launcher import Launcher
from raypipe.schedules.plan import Plan
from raypipe.trainer.loop import DeferredSignals, PausableRun, TrainingLoop
from raypipe.trainer.plain_module import prepare_module
from raypipe.trainer.planning import describe_plan_briefly, make_plan
from raypipe.trainer.preparation import PreparedRun, prepare
from raypipe.trainer.python_objects import NO_OBJECTS, HubObjects, ModuleObjects
from raypipe.trainer.stages import load_stages, open_launcher, start_stages, warn_of_new_weights

RESTART_NOTICE = "Restarting from the last checkpoint"
"""These words are in the warning of every restart."""


class Trainer:
    """Trains one run into its folder, or resumes the run that the folder holds.

    The trainer runs in the driver process and holds no weights. It calls the stages once for each stretch of steps.

    Args:
        config: The request, already through `validate_config`.
        folder: The run folder, already opened.
        display: Where progress and warnings go.
        log_capture: The libraries' log messages, which go to the run folder once that exists.
        objects: What the user passed as Python objects, in the place of names in the config.
        launcher: Where the stages come from. By default, the Ray cluster, or a private Ray if there is none.
        start_from: A checkpoint of another run to start from.
    """

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        display: Display,
        log_capture: LogCapture,
        *,
        objects: HubObjects | ModuleObjects = NO_OBJECTS,
        launcher: Launcher | None = None,
        start_from: SourceCheckpoint | None = None,
    ) -> None:
        self.config = folder.keep_stored_choices(config).with_changes(out=str(folder.path))
        self.folder = folder
        self.display = display
        self.log_capture = log_capture
        self.objects = objects
        self.launcher = launcher
        self.start_from = start_from
        self._store = CheckpointStore.of_run(folder.path)
        self._signals = DeferredSignals()
        self._is_training = False
        self._restarts = 0
        self._saved_steps_at_last_oom: list[int] | None = None

    def train(self) -> Result:
        """Run to the end, and return the result."""
        run = self.run()
        try:
            while True:
                next(run)
        except StopIteration as end:
            result: Result = end.value
        if isinstance(self.objects, ModuleObjects):
            load_exported(self.objects.model, self.folder.model)
        return result

    def run(self) -> PausableRun[Result]:
        """Take the run from preparation to export.

        This is a generator that pauses between stretches of steps, where Ray Tune and Ray Train report their metrics.
        """
        with self._explaining_full_disk(), self._prepare() as prepared:  # trace the model and tokenize the data
            self._check_folder(prepared)
            if self.folder.is_finished(prepared.workload.config, prepared.workload.steps):
                return self._report_finished_run()
            self._announce_resume(prepared)

            with open_launcher(self.launcher, self.display) as launcher:
                result = None
                while result is None:
                    try:
                        result = yield from self._plan_train_and_export(prepared, launcher)
                    except StageLostError as error:
                        self._count_restart(error)  # and go on from the last checkpoint, on new stages

        self.display.show_summary(format_training_summary(result))
        return result

    def request_stop(self) -> bool:
        """From another thread, have the run save and raise `Terminated`. Return whether it may have steps to save."""
        self._signals.caught = self._signals.caught or Terminated()
        return self._is_training

    def _plan_train_and_export(self, prepared: PreparedRun, launcher: Launcher) -> PausableRun[Result]:
        """Run one attempt, from starting the stages to the exported model."""
        workload, devices = self._choose_devices(prepared.workload, launcher)
        with start_stages(launcher, workload, devices, self.display) as (job, pipeline):
            plan = make_plan(job, pipeline, self.display)
            self._record_run(prepared, job, plan)

            load_stages(pipeline, job, plan, self.folder, self.display, self.log_capture)
            self.display.info(f"Writing to out={self.folder.path}")
            checkpoints = CheckpointManager(job.config.checkpoint, pipeline, self.folder, self.display)
            restored_step = checkpoints.restore(self.start_from)
            if restored_step == 0:
                warn_of_new_weights(job, pipeline, self.display, is_training=True)

            loop = TrainingLoop(
                job, plan, pipeline, checkpoints, prepared.processor, self.folder, self.display, self._signals
            )
            self._warn_of_gap(loop.tables, restored_step)
            self._is_training = True
            try:
                yield from loop.run()  # train, evaluate and save
            finally:
                self._is_training = False

            self.display.start_phase("Writing the model")
            exporter = Exporter(job, prepared.skeleton, prepared.processor, prepared.class_names)
            exporter.export_pipeline(pipeline, plan, self.folder)
            self.folder.mark_finished()
        return loop.tables.to_result()

    @contextmanager
    def _prepare(self) -> Iterator[PreparedRun]:
        if isinstance(self.objects, ModuleObjects):
            with prepare_module(self.config, self.objects, self.display) as prepared:
                yield prepared
        else:
            yield prepare(self.config, self.display, objects=self.objects)

    @contextmanager
    def _explaining_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise RunError(
                f"{error.filename or 'A file'} can't be written: {error.strerror}. Any checkpoint is intact. "
                f"Make room on the disk of the run or of the cache, and resume with out={self.folder.path}."
            ) from None

    def _check_folder(self, prepared: PreparedRun) -> None:
        """Refuse the run, before anything is written, if the folder holds another one."""
        self.folder.check_settings(prepared.workload.config)
        self.folder.check_fingerprints(prepared.fingerprints)
        self.folder.check_length(prepared.workload.config, prepared.workload.steps)
        self._store.check_format()
        if self.folder.record is not None and DAMAGE_KEY in self.folder.record:
            self.display.warn(self.folder.record[DAMAGE_KEY])

    def _announce_resume(self, prepared: PreparedRun) -> None:
        """If the folder holds a run, keep hold of it, and say how the rest of that run differs from its start."""
        record = self.folder.record
        if record is None:
            return
        if self._store.complete_steps():
            RunTables.read(self.folder.path)  # which refuses a damaged table before any stage starts
        self.folder.lock.ensure_held()  # through any wait for nodes

        old_steps, new_steps = record["steps"], prepared.workload.steps
        lr_schedule = self.config.optimizer.schedule
        if self.folder.has_first_format and prepared.corrections:
            self.display.warn(
                "An earlier raypipe began this run, and labelled its data differently. The corrected labels apply from "
                f"here on: {'; '.join(prepared.corrections)}. To train on them from the start, choose another out."
            )
        if 0 < old_steps < new_steps and lr_schedule != "constant":
            self.display.warn(
                f"The run grows from {old_steps} to {new_steps} steps, so its learning rate jumps to the "
                f"longer {lr_schedule} schedule."
            )
        elif new_steps < old_steps or (self.folder.has_first_format and 0 < old_steps < new_steps):
            self.display.warn(f"The run now has {new_steps} steps, in the place of {old_steps}.")

    def _warn_of_gap(self, tables: RunTables, last_step: int) -> None:
        gap = tables.describe_gap(last_step)
        if gap is not None:
            self.display.warn(gap)

    def _report_finished_run(self) -> Result:
        assert self.folder.record is not None
        tables = RunTables.read(self.folder.path)
        self._warn_of_gap(tables, self.folder.record["steps"])
        if DAMAGE_KEY in self.folder.record:
            self.folder.write_record(self.folder.record)
        result = tables.to_result()
        self.display.show_summary(f"This run had already finished.\n{format_training_summary(result)}")
        return result

    def _choose_devices(self, workload: Workload, launcher: Launcher) -> tuple[Workload, Devices]:
        """Return the devices, and the workload with the settings that a resumed run takes from its folder."""
        stored = self.folder.stored_config
        if stored is None:
            return workload, launcher.choose_devices(workload.config)

        # These decide the result, so they can't be chosen anew.
        config = workload.config.with_changes(agg=stored.agg, device=stored.device, precision=stored.precision)
        devices = launcher.choose_devices(config)

        same_devices = devices.stages == stored.stages and devices.replicas == stored.replicas
        same_limits = config.memory == stored.memory and config.segments == stored.segments
        if same_devices and same_limits and config.cuts is None:
            config = config.with_changes(
                cuts=stored.cuts,
                placement=stored.placement,
                schedule=config.schedule or stored.schedule,
                recompute=stored.recompute if config.recompute is None else config.recompute,
            )
        return replace(workload, config=config), devices

    def _record_run(self, prepared: PreparedRun, job: Job, plan: Plan) -> None:
        """Show the plan, and write run.json, config.yaml and plan.json."""
        self.display.info(describe_plan_briefly(job, plan))
        self.folder.start(job.config.with_plan(plan), plan, prepared.fingerprints, job.steps, prepared.class_names)
        self.folder.register_eval_sets(prepared.eval_set_fingerprints(job.config))

    def _count_restart(self, error: StageLostError) -> None:
        """Announce a restart, or raise `RunError` if there have been enough."""
        out_of_memory = isinstance(error, StageMemoryError)
        failed_here_before = False
        if out_of_memory:
            saved_steps = self._store.complete_steps()
            failed_here_before = saved_steps == self._saved_steps_at_last_oom
            self._saved_steps_at_last_oom = saved_steps

        if failed_here_before or self._restarts == self.config.retries:
            if failed_here_before:
                reason = "That has happened twice in a row"
            else:
                reason = f"It has had its {self._restarts} retries"
            fix = f"Resume out={self.folder.path}"
            if out_of_memory:
                fix += " with recompute=true or more stages, or start in a new out with a higher agg"
            raise RunError(f"{error} {reason}. {fix}.") from None

        self._restarts += 1
        self.display.warn(f"{error} {RESTART_NOTICE} ({self._restarts} of {self.config.retries}).")
