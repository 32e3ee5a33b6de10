"""The `Trainer`, which takes a run from its config to the exported model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial

from raypipe.checkpoint.export import Exporter
from raypipe.checkpoint.manager import CheckpointManager, SourceCheckpoint
from raypipe.checkpoint.model_card import ModelCard
from raypipe.checkpoint.store import CheckpointStore
from raypipe.config import Config, Devices
from raypipe.console.display import Display, ProgressOnlyDisplay
from raypipe.console.log_capture import LogCapture
from raypipe.console.summaries import format_training_summary
from raypipe.engine.job import Job, Workload
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import LinkSetupError, MemoryShortageError, RunError, StageLostError, StageMemoryError, Terminated
from raypipe.io.storage import is_disk_full
from raypipe.models.plain_module import load_exported
from raypipe.results.best_step import find_best_step
from raypipe.results.output_folder import DAMAGE_KEY
from raypipe.results.run_folder import RunFolder
from raypipe.results.tables import Result, RunTables
from raypipe.runtime.launcher import ClusterLauncher, Launcher
from raypipe.schedules.plan import Plan
from raypipe.trackers.sender import TrackerGroup
from raypipe.trainer.callbacks import Callback, CallbackList
from raypipe.trainer.loop import DeferredSignals, PausableRun, TrainingLoop
from raypipe.trainer.opened_model import must_download_weights
from raypipe.trainer.plain_module import prepare_module
from raypipe.trainer.planning import check_fit, describe_plan_briefly, make_plan, warn_of_small_micro_batches
from raypipe.trainer.preparation import PreparedRun, Purpose, prepare
from raypipe.trainer.python_objects import NO_OBJECTS, HubObjects, ModuleObjects
from raypipe.trainer.recovery import FailedStep, RestartPolicy
from raypipe.trainer.reference_pass import give_reference
from raypipe.trainer.resizing import Resizer
from raypipe.trainer.stages import fall_back_to_gloo, load_stages, open_launcher, start_stages, warn_of_new_weights
from raypipe.trainer.tracking import RunTrackers

_MIN_NUMEL_TO_CHECK_FIRST = 500_000_000
"""A smaller model is downloaded sooner than the stages could be started to check that it fits."""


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
        callbacks: The user's callbacks.
        group: The sweep that the run is a trial of, for the trackers.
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
        callbacks: Iterable[Callback] = (),
        group: TrackerGroup | None = None,
    ) -> None:
        self.config = folder.keep_stored_choices(config).with_changes(out=str(folder.path))
        self.folder = folder
        self.display = display
        self.log_capture = log_capture
        self.objects = objects
        self.launcher = launcher
        self.start_from = start_from
        self._store = CheckpointStore.of_run(folder.path)
        self._callbacks = CallbackList(callbacks, folder.path)
        self._trackers = RunTrackers(folder, display, group)
        self._signals = DeferredSignals()
        self._is_training = False
        self._was_warned_of_memory = False
        self._restart_policy = RestartPolicy(self.config, self._store, display)
        self._resizer: Resizer | None = None
        """Only a run with `min_stages`, on a cluster, has one."""
        self._failed_step: FailedStep | None = None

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
        with self._explaining_full_disk(), self._trackers, ExitStack() as stack:
            get_launcher = cache(lambda: stack.enter_context(open_launcher(self.launcher, self.display)))
            self._check_fit_before_download(get_launcher)
            prepared = stack.enter_context(self._prepare())  # trace the model and tokenize the data
            self._check_folder(prepared)
            if self.folder.is_finished(prepared.workload.config, prepared.workload.steps):
                return self._report_finished_run()
            self._announce_resume(prepared)
            result = yield from self._attempt_until_done(prepared, get_launcher())

        self.display.show_summary(format_training_summary(result))
        self._callbacks.call("on_end", result)
        self._callbacks.raise_error()
        return result

    def request_stop(self) -> bool:
        """From another thread, have the run save and raise `Terminated`. Return whether it may have steps to save."""
        self._signals.caught = self._signals.caught or Terminated()
        return self._is_training

    def _attempt_until_done(self, prepared: PreparedRun, launcher: Launcher) -> PausableRun[Result]:
        """Run one attempt after another, each on new stages and from the last checkpoint."""
        self._resizer = self._make_resizer(launcher)
        while True:
            self._failed_step = None
            try:
                result = yield from self._plan_train_and_export(prepared, launcher)
                if result is not None:
                    return result
            except StageLostError as error:
                self._handle_lost_stage(error)
            except LinkSetupError as error:
                if not self._restart_policy.retry_links(error):
                    prepared = replace(prepared, workload=fall_back_to_gloo(error, prepared.workload, self.display))

    def _handle_lost_stage(self, error: StageLostError) -> None:
        """Announce the next attempt, or raise `RunError`."""
        try:
            self._restart_policy.retry_lost_stage(error, self._failed_step)
        except RunError:
            if not isinstance(error, StageMemoryError) or self._resizer is None or not self._resizer.is_short:
                raise
            self._resizer.wait_for_more_stages(str(error))  # the forecast for fewer stages was wrong

    def _plan_train_and_export(self, prepared: PreparedRun, launcher: Launcher) -> PausableRun[Result | None]:
        """Run one attempt, from starting the stages to the exported model. Return None if it needs other stages."""
        with self._start_stages(prepared.workload, launcher) as (job, pipeline):
            plan = self._make_plan(job, pipeline)
            if plan is None:
                return None
            self._record_run(prepared, job, plan)

            load_stages(pipeline, job, plan, self.folder, self.display, self.log_capture)
            self._restart_policy.note_open_links()
            self.display.info(f"Writing to out={self.folder.path}")
            self._give_reference(prepared, job, plan, pipeline)
            checkpoints = CheckpointManager(
                job.config, pipeline, self.folder, self.display, partial(self._callbacks.call, "on_save")
            )
            restored_step = checkpoints.restore(self.start_from)
            if restored_step == 0:
                warn_of_new_weights(job, pipeline, self.display, is_training=True)

            loop = TrainingLoop(
                job,
                plan,
                pipeline,
                checkpoints,
                prepared.processor,
                self.folder,
                self.display,
                self._signals,
                self._callbacks,
                self._trackers,
                should_leave=lambda: self._resizer is not None and self._resizer.should_grow(),
            )
            self._warn_of_gap(loop.tables, restored_step)
            self._is_training = True
            try:
                yield from loop.run()  # train, evaluate and save
            finally:
                self._is_training = False
                if loop.is_in_stretch:
                    self._failed_step = FailedStep(job, plan)
            if not loop.has_ended:
                return None

            self.display.start_phase("Writing the model")
            best_step = checkpoints.load_best(loop.tables, loop.step)
            tables = replace(loop.tables, best_step=best_step)
            self._trackers.send_best(loop.step, tables)
            card = ModelCard(job.config.with_plan(plan), tables, loop.step if best_step is None else best_step)
            exporter = Exporter(job, prepared.skeleton, prepared.processor, prepared.class_names, card)
            exporter.export_pipeline(pipeline, plan, self.folder)
            self.folder.mark_exported(
                loop.step, best_step, is_finished=loop.step >= job.steps or loop.is_out_of_patience
            )
        return tables.to_result()

    def _give_reference(self, prepared: PreparedRun, job: Job, plan: Plan, pipeline: Pipeline) -> None:
        give_reference(job, plan, pipeline, prepared.fingerprints, self.folder, self.display)

    def _check_fit_before_download(self, get_launcher: Callable[[], Launcher]) -> None:
        """If the weights have yet to be downloaded, first plan without them, and report a plan that does not fit."""
        is_new_run = self.folder.record is None
        if not is_new_run or isinstance(self.objects, ModuleObjects) or not must_download_weights(self.config):
            return
        workload = prepare(self.config, ProgressOnlyDisplay(self.display), Purpose.INSPECT, self.objects).workload
        is_small = sum(weight.numel for weight in workload.graph.weights.values()) < _MIN_NUMEL_TO_CHECK_FIRST
        if is_small and self.config.memory is None:
            return
        with self._start_stages(workload, get_launcher()) as (job, pipeline):
            self._was_warned_of_memory = not check_fit(job, pipeline, self.display)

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
        self._keep_former_best()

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

    def _keep_former_best(self) -> None:
        """If the run is resumed without its `best` or with another, exempt the step that was best from pruning."""
        stored = self.folder.stored_config
        if stored is None or stored.best_metric in (None, self.config.best_metric):
            return
        step = find_best_step(RunTables.read(self.folder.path, ["evals"]), stored, among=self._store.complete_steps())
        if step is not None:
            self._store.pin(step)
            self.display.warn(
                f"The run had best={stored.best_metric}, and has it no longer. It keeps the checkpoint of step "
                f"{step}, which was the best, for `raypipe export --step {step}`."
            )

    def _warn_of_gap(self, tables: RunTables, last_step: int) -> None:
        gap = tables.describe_gap(last_step)
        if gap is not None:
            self.display.warn(gap)

    def _report_finished_run(self) -> Result:
        assert self.folder.record is not None
        tables = RunFolder.read_tables(self.folder.path)
        self._warn_of_gap(tables, self.folder.record.get("stopped", self.folder.record["steps"]))
        if DAMAGE_KEY in self.folder.record:
            self.folder.write_record(self.folder.record)
        result = tables.to_result()
        self.display.show_summary(f"This run had already finished.\n{format_training_summary(result)}")
        return result

    def _make_resizer(self, launcher: Launcher) -> Resizer | None:
        if self.config.min_stages is None:
            return None
        if not isinstance(launcher, ClusterLauncher):
            self.display.warn("min_stages has no effect in a sweep or under Ray Train, which reserve the stages.")
            return None
        if not launcher.cluster.may_grow:  # one machine has no node to lose
            return None
        return Resizer(self.config, launcher, self.folder, self.display)

    @contextmanager
    def _start_stages(self, workload: Workload, launcher: Launcher) -> Iterator[tuple[Job, Pipeline]]:
        """Choose the devices of an attempt, and start its stages, with what the run's folder and its faults decide."""
        stored = self.folder.stored_config
        config = workload.config
        if stored is not None:  # these decide the result, so they can't be chosen anew
            config = config.with_changes(agg=stored.agg, device=stored.device, precision=stored.precision)
        devices = launcher.choose_devices(config)

        with ExitStack() as stack:
            has_begun = stored is not None or self._restart_policy.restarts > 0
            if self._resizer is not None and not has_begun:  # a new run waits for all its stages
                self._resizer.check_first_devices(devices)
            elif self._resizer is not None:
                launcher = stack.enter_context(self._resizer.reserve(devices))
                devices = launcher.choose_devices(config)
                config = self._resizer.fit_layout(replace(workload, config=config), devices)
            if stored is not None:
                config = _keep_stored_layout(config, devices, stored)
            config = self._restart_policy.apply_lean_layout(config, devices.workers)
            yield stack.enter_context(start_stages(launcher, replace(workload, config=config), devices, self.display))

    def _make_plan(self, job: Job, pipeline: Pipeline) -> Plan | None:
        """Return the plan, or None if nodes are missing and the model does not fit on the rest."""
        if self._resizer is None or not self._resizer.is_short:
            return make_plan(job, pipeline, self.display, was_warned=self._was_warned_of_memory)
        try:
            return make_plan(job, pipeline, self.display, must_fit=True)
        except MemoryShortageError as error:
            self._resizer.wait_for_more_stages(str(error))
            return None

    def _record_run(self, prepared: PreparedRun, job: Job, plan: Plan) -> None:
        """Show the plan, and write run.json, config.yaml and plan.json."""
        self.display.info(describe_plan_briefly(job, plan))
        warn_of_small_micro_batches(job, plan, self.display)
        self.folder.start(job.config.with_plan(plan), plan, prepared.fingerprints, job.steps, prepared.class_names)
        self.folder.register_eval_sets(prepared.eval_set_fingerprints(job.config))


def _keep_stored_layout(config: Config, devices: Devices, stored: Config) -> Config:
    """Return `config` with the plan that a resumed run had, if it has the same devices and leaves the plan open."""
    same_devices = devices.stages == stored.stages and devices.replicas == stored.replicas
    same_limits = config.memory == stored.memory and config.segments == stored.segments
    if not same_devices or not same_limits or config.cuts is not None:
        return config
    return config.with_changes(
        cuts=stored.cuts,
        placement=stored.placement,
        schedule=config.schedule or stored.schedule,
        recompute=stored.recompute if config.recompute is None else config.recompute,
        offload_embedding=stored.offload_embedding if config.offload_embedding is None else config.offload_embedding,
    )
