"""Verifying a plan's cuts: on a small input, the segments must give the unsplit model's outputs, loss and gradients."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.engine.job import PROBE_SHAPE, Job
from raypipe.engine.passes import MicroBatchState, forward_context
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.models import token_rows
from raypipe.models.loading import CPU
from raypipe.ops.randomness import isolated_rng
from raypipe.partition.ghost import Ghost
from raypipe.partition.output_specs import leaves
from raypipe.partition.segment import SegmentModel
from raypipe.partition.units import UnitDispatcher
from raypipe.preflight.dummy_weights import load_dummy_model, load_dummy_stages, make_dummy_weight_pool
from raypipe.schedules.plan import Plan
from raypipe.tasks.base import MicroBatch
from raypipe.transports.base import Message

_MAX_PARAMETERS = 3e9
_MAX_FLOPS = 1e11
_RELATIVE_TOLERANCE = 1e-3
_GRADIENT_FLOOR = 0.01
"""This fraction of the largest gradient norm is added to a gradient's own, since a tiny one is mostly rounding."""
_LEAK_TOLERANCE = 1e-5
_SEED = 1
_LOSS = "the loss"
_GRADIENT_OF = "the gradient of "

_Results = dict[str, Tensor]
"""What a run computed, in the order of computing it: each unit's output, the loss, and then the gradients.

The keys are phrases for an error message, such as "the output of lm_head".
"""


def is_small_enough_to_verify(job: Job) -> bool:
    """Return whether `verify_cuts` can run the job's model on the driver's CPU in reasonable time and memory."""
    parameters = sum(spec.numel for spec in job.graph.weights.values())
    flops = sum(unit.flops for unit in job.graph.units)
    return parameters <= _MAX_PARAMETERS and flops <= _MAX_FLOPS


def verify_cuts(job: Job, plan: Plan) -> bool:
    """Raise a `ConfigError` if the cuts change the model's results, or if the model does not suit the task.

    Return False if nothing could be verified, because the unsplit model gives no finite loss on dummy weights.
    """
    job = replace(job, task=copy.copy(job.task))
    job.task.label_smoothing = 0.0  # or the model's own loss could not be compared
    with isolated_rng(), torch.enable_grad():
        pool = make_dummy_weight_pool(job)
        try:
            expected = _run_unsplit(job, pool)
        except ConfigError:
            raise
        except Exception:  # the model itself does not run on dummy weights
            return False
        try:
            actual = _run_split(job, plan, pool)
        except Exception as error:
            raise _bad_cuts_error(job, first_line(error)) from error

    difference = _find_first_difference(actual, expected)
    if difference is not None:
        raise _bad_cuts_error(job, f"on a trial input, {difference} differs from that of the unsplit model")
    return bool(expected[_LOSS].isfinite())


def _find_first_difference(actual: _Results, expected: _Results) -> str | None:
    """Return the key of the first finite result that is off by more than rounding, or None."""
    grad_norms = {key: tensor.norm() for key, tensor in expected.items() if key.startswith(_GRADIENT_OF)}
    max_grad_norm = max(grad_norms.values(), default=0)
    for key, expected_tensor in expected.items():
        distance = (actual.get(key, torch.zeros(())) - expected_tensor).norm()
        magnitude = expected_tensor.norm()
        if key in grad_norms:
            magnitude = magnitude + _GRADIENT_FLOOR * max_grad_norm
        is_within_tolerance = distance <= _RELATIVE_TOLERANCE * magnitude  # never, if the distance is NaN
        if expected_tensor.isfinite().all() and not is_within_tolerance:
            return key
    return None


def _bad_cuts_error(job: Job, reason: str) -> ConfigError:
    return ConfigError(
        f"model={job.model.name} can't be trained with these cuts: {reason}. Give cuts that keep that module with the "
        "ones before it, or use alg=ddp."
    )


def _run_unsplit(job: Job, pool: Tensor) -> _Results:
    """Run the whole model forward and backward, and check on the way that it suits the task."""
    model = load_dummy_model(job, pool, set(job.graph.weights))
    token_rows.use_rows_in_embeddings(model)
    token_rows.use_rows_in_heads(model)
    # It runs as one segment of all its units, so that dropout draws from the same seeds as in the split run.
    unsplit = SegmentModel(UnitDispatcher(model), job.graph, 0, len(job.graph.units), CPU)
    results: _Results = {}
    _record_outputs(unsplit, results)
    with forward_context(job.task.dummy_batch(PROBE_SHAPE, padded=True), CPU, torch.float32) as micro_batch:
        output = unsplit(micro_batch.inputs, specs=[], received={}, seed=_SEED).result
    loss = job.task.compute_loss(job.task.select_prediction(output), micro_batch.labels, 1.0)
    if loss.objective is not None and loss.objective.requires_grad:
        loss.objective.backward()

    unsplit.observe = lambda index, output: None
    _check_model_loss(job, unsplit, micro_batch, loss.objective)
    if job.task.causal_input is not None:
        _check_causal(job, unsplit.dispatcher, job.task.causal_input)

    if job.task.lazy_logits:  # the split run never materializes those, so the loss speaks for them
        results.pop(f"the output of {job.graph.units[-1].name}", None)
    results[_LOSS] = loss.total
    _record_gradients(job, [model], results)
    return results


def _check_model_loss(job: Job, unsplit: SegmentModel, micro_batch: MicroBatch, task_loss: Tensor | None) -> None:
    """Refuse a model whose own loss, which is a mean over the labels, does not match the task's sum over them."""
    labels = job.task.labels_for_model_loss(micro_batch)
    if labels is None or task_loss is None:
        return
    with torch.no_grad():
        model_loss = unsplit(micro_batch.inputs | {"labels": labels}, specs=[], received={}, seed=_SEED).result["loss"]
    label_count = len(micro_batch.labels["targets"])
    if abs(model_loss * label_count / task_loss - 1) > _RELATIVE_TOLERANCE:
        model_class = type(unsplit.dispatcher.model).__name__
        raise ConfigError(
            f"{model_class} defines a loss of its own, which is not that of task={job.config.task}. "
            "Choose another model, or pass this one and a loss function to raypipe.train."
        )


@torch.no_grad()
def _check_causal(job: Job, dispatcher: UnitDispatcher, input_name: str) -> None:
    """Refuse a model whose logits depend on later tokens: it would reach a perfect loss, and learn nothing."""
    inputs = job.task.dummy_batch(PROBE_SHAPE, padded=False).inputs
    model = dispatcher.model.eval()
    token_ids = inputs[input_name]
    altered_ids = torch.cat([token_ids[:, :-2], token_ids[:, -2:] + 1], dim=1)

    def compute_early_logits(model_inputs: dict[Any, Any]) -> Tensor:
        with isolated_rng():
            return dispatcher.call_model(model_inputs)["logits"][:, :-2]

    logits = compute_early_logits(inputs)
    altered_logits = compute_early_logits(inputs | {input_name: altered_ids})
    if (logits - altered_logits).norm() > _LEAK_TOLERANCE * logits.norm():
        fix = "Choose another model"
        if hasattr(model.config, "is_decoder"):
            fix = "Use task=masked_lm, or set is_decoder to true in its config.json"
        raise ConfigError(
            f"model={job.model.name} lets each token see the later ones, so with task={job.config.task} it would be "
            f"shown the answers. {fix}."
        )


def _run_split(job: Job, plan: Plan, pool: Tensor) -> _Results:
    """Run the plan's segments forward and then backward, one after the other, as the stages would."""
    models, runners = load_dummy_stages(job, plan, pool)
    results: _Results = {}
    for runner in runners.values():
        _record_outputs(runner.segment_model, results)

    states = []
    whole = job.task.dummy_batch(PROBE_SHAPE, padded=True)
    for segment in plan.segments:
        unread = whole.inputs.keys() & job.find_unread_inputs([segment])
        ghosts = {name: Ghost(whole.inputs[name].shape, whole.inputs[name].dtype, CPU) for name in unread}
        micro_batch = replace(whole, inputs=whole.inputs | ghosts)
        states.append(MicroBatchState(micro_batch, _SEED, loss_weight=1.0, received={}))
    for index, state in enumerate(states):
        for target, message in runners[index].forward(state).items():
            copies = {key: tensor.clone() for key, tensor in message.tensors.items()}
            states[target].received[index] = Message(copies, message.metadata)

    gradients: list[list[Message]] = [[] for _ in states]
    for index in reversed(range(len(states))):
        for source, message in runners[index].backward(states[index], gradients[index]).items():
            gradients[source].append(message)

    assert states[-1].loss is not None
    results[_LOSS] = states[-1].loss
    _record_gradients(job, models, results)
    return results


def _record_outputs(segment: SegmentModel, results: _Results) -> None:
    """Make `segment` add to `results` the first tensor that each of its units returns, if that is floating-point."""

    def observe(index: int, output: Any) -> None:
        tensors = [leaf for leaf in leaves(output) if type(leaf) is Tensor]
        if tensors and tensors[0].is_floating_point():
            results[f"the output of {segment.graph.units[index].name}"] = tensors[0].detach().flatten().float().clone()

    segment.observe = observe


def _record_gradients(job: Job, models: list[nn.Module], results: _Results) -> None:
    """Add each parameter's gradient to `results`, summed over the `models` that hold a copy of it."""
    for unit in reversed(job.graph.units):
        for name in sorted(unit.parameters):
            gradients = []
            for model in models:
                gradient = model.get_parameter(name).grad
                if gradient is not None:
                    gradients.append(gradient)
            if gradients:
                results[_GRADIENT_OF + name] = torch.stack(gradients).sum(0)
