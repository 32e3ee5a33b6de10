"""One stage of the pipeline: it trains and evaluates its part of the model, on its own device."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import torch

from raypipe.data.examples import Array
from raypipe.engine.asynchronous import AsynchronousUpdater
from raypipe.engine.batches import Batch, BatchLoader, StepGate
from raypipe.engine.executor import ProgramExecutor
from raypipe.engine.job import Job
from raypipe.engine.passes import SegmentRunner
from raypipe.engine.replicas import ReplicaReducer
from raypipe.engine.stage_weights import FrozenWeights, StageWeights
from raypipe.engine.step_meter import StepMeter
from raypipe.engine.synchronous import SynchronousUpdater, TiedWeights
from raypipe.engine.updater import Updater
from raypipe.io.tensor_files import WrittenFile
from raypipe.models.loading import set_training_mode
from raypipe.models.patches import patch_model
from raypipe.optim.optimizers import LossScaler, StageOptimizer
from raypipe.optim.weight_decay import find_biases_and_norms
from raypipe.results.stage_reports import StageReport
from raypipe.schedules.build import build_evaluation_program, build_training_program
from raypipe.schedules.plan import Plan
from raypipe.tasks.base import CollateOptions
from raypipe.transports.base import StageCoroutine, Transport
from raypipe.transports.replica_groups import ReplicaGroup


class StageProgress(NamedTuple):
    """What a stage has done since the driver last asked."""

    reports: list[StageReport]
    """One report for each step that has ended."""
    evaluated: int
    """The number of micro-batches that the stage has scored in the current evaluation."""


class Stage:
    """A stage's weights, optimizer and data loader, and the executor that runs its program.

    `train` and `evaluate` are generators that yield each transfer that they have to wait for. An actor blocks on it,
    and `LocalPipeline` goes on with another stage. Saving and export are in raypipe.checkpoint.
    """

    def __init__(
        self,
        job: Job,
        plan: Plan,
        worker: int,
        device: torch.device,
        transport: Transport,
        replica_group: ReplicaGroup | None = None,
        frozen_weights: FrozenWeights | None = None,
    ) -> None:
        """Load the stage. `transport` reaches the other stages of its replica, and `replica_group` its own copies.

        `frozen_weights` are shared with the stages of other trials on this device.
        """
        self.job = job
        self.plan = plan
        self.worker = worker
        self.device = device
        self.replica, self.index = divmod(worker, plan.stages)
        self.pending_write: Future[WrittenFile] | None = None
        """The stage's file of the latest checkpoint, which may still be being written."""

        self.weights = StageWeights(job, plan.segments, self.index, device, plan.host_weights, frozen_weights)
        self.model = self.weights.model
        patched = patch_model(self.model, job.graph, job.task.lazy_logits)
        grad_queue = patched.grad_queue
        runners = {}
        for segment in plan.segments_on(self.index):
            runners[segment] = SegmentRunner(patched, job.graph, job.task, plan, segment, device, job.dtype)

        no_decay = find_biases_and_norms(self.model) if job.config.optimizer.no_decay else ()
        self.optimizer = StageOptimizer(self.weights.trained, job.config.optimizer, no_decay, job.config.seed)
        self.loss_scaler = LossScaler(job.config.loss_scale, device) if job.dtype is torch.float16 else None
        self.reducer = None
        if replica_group is not None:
            self.reducer = ReplicaReducer(replica_group, self.replica, self.weights.trained.values(), grad_queue)
        self.updater: Updater
        if job.config.is_asynchronous:
            self.updater = AsynchronousUpdater(
                job, plan, self.index, self.model, self.optimizer, grad_queue, self.reducer, device
            )
        else:
            tied_weights = TiedWeights(plan.ties, self.index, self.weights.parameters)
            self.updater = SynchronousUpdater(self.optimizer, self.loss_scaler, tied_weights, self.reducer, device)

        self.loader = BatchLoader(job, plan, self.replica, self._collate_options())
        self.meter = StepMeter(worker, device, job.config.trace)
        self.gate = StepGate()
        self.executor = ProgramExecutor(self.index, runners, grad_queue, self.updater, transport, self.meter, device)
        self._training_program = build_training_program(plan)
        self._evaluation_program = build_evaluation_program(plan)

    def train(self, steps: range) -> StageCoroutine:
        """Run a stretch of optimizer steps. The pipeline is empty before it and after it."""
        yield from self.executor.run(self._training_program, self.gate.admit(self.begin_stretch(steps)))
        self.end_stretch()

    def begin_stretch(self, steps: range) -> Iterator[Batch]:
        """Get ready to train, and return the batches of `steps`."""
        set_training_mode(self.model, self.job.config)
        self.updater.begin_stretch()
        self.meter.begin_stretch()
        return self.loader.training_batches(steps)

    def end_stretch(self) -> None:
        """Wait until the steps that have run can all be reported."""
        self.updater.end_stretch()
        self.meter.end_stretch()

    def evaluate(self, name: str | None, micro_batches: list[Array] | None = None) -> StageCoroutine:
        """Run the evaluation set `name` forward, and return this stage's part of the `EvalOutput`.

        None names the training set. `micro_batches` has the indices of the examples to run, if not of all.
        """
        self.model.eval()
        if self.reducer is not None:
            yield from self.reducer.broadcast_buffers(self.weights.buffers().values())
        round_size = self._evaluation_program.micro_batches_per_round
        batches = self.loader.evaluation_batches(self.job.get_examples(name), micro_batches, round_size)
        yield from self.executor.run(self._evaluation_program, batches)
        return self.executor.pop_eval_output()

    def set_reference(self, train: Array | None, evals: dict[str, Array]) -> None:
        """Give the training set and each evaluation set its `ExampleTable.reference`."""
        tables = {name: replace(self.job.evals[name], reference=values) for name, values in evals.items()}
        self.job = replace(self.job, train=replace(self.job.train, reference=train), evals=tables)
        self.loader = replace(self.loader, job=self.job)

    def progress(self) -> StageProgress:
        """Return what has been done since the last call. Another thread may call this at any time."""
        return StageProgress(self.meter.collect_reports(), self.executor.evaluated_micro_batches)

    def reset_progress(self) -> None:
        """Start the count of evaluated micro-batches from zero."""
        self.executor.evaluated_micro_batches = 0

    def hold_steps(self) -> int:
        """Begin no further step until `release_steps` is called. Return the latest step that has begun."""
        return self.gate.hold()

    def release_steps(self, last_step: float) -> None:
        """Go on training, and end the stretch after `last_step` at the latest."""
        self.gate.release(last_step)

    def newly_initialized_weights(self) -> list[str]:
        """Return the names of the weights that the pretrained model lacks."""
        return self.weights.newly_initialized

    def has_finite_weights(self) -> bool:
        """Return whether the weights are fit to be saved."""
        return self.weights.is_finite()

    def _collate_options(self) -> CollateOptions:
        """A stage prepares labels only if it takes the loss, and large inputs only if it reads them."""
        segments = [self.plan.segments[index] for index in self.plan.segments_on(self.index)]
        takes_loss = self.plan.segments[-1].stage == self.index
        return CollateOptions(labelled=takes_loss, unused_inputs=self.job.find_unread_inputs(segments))
