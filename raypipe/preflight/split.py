"""The check before training: on a small input, the segments must give the unsplit model's loss and gradients."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.engine.job import PROBE_SHAPE, Job
from raypipe.engine.passes import MicroBatchState
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.models.loading import CPU
from raypipe.ops.randomness import isolated_rng
from raypipe.partition.output_specs import leaves
from raypipe.partition.segment import SegmentModel
from raypipe.partition.units import UnitDispatcher
from raypipe.preflight.dummy_weights import dummy_weight_pool, load_dummy_model, load_dummy_stages
from raypipe.schedules.plan import Plan
from raypipe.transports.base import Message

_MOST_PARAMETERS = 3e9
_MOST_FLOPS = 1e11
_TOLERANCE = 1e-3
_LEAK = 1e-5
_SEED = 1

Findings = dict[str, Tensor]
"""By module in running order: its output, then the loss, then the gradients."""


def is_small_enough_to_verify(job: Job) -> bool:
    parameters = sum(weight.numel for weight in job.graph.weights.values())
    return parameters <= _MOST_PARAMETERS and sum(unit.flops for unit in job.graph.units) <= _MOST_FLOPS


def verify_split(job: Job, plan: Plan) -> bool:
    """Refuse the run if the split changes the result. Return whether there was a result to compare with."""
    job = replace(job, task=copy.copy(job.task))
    job.task.label_smoothing = 0.0  # or the model's own loss could not be compared
    with isolated_rng(), torch.enable_grad():
        pool = dummy_weight_pool(job)
        try:
            expected = _unsplit(job, pool)
        except ConfigError:
            raise
        except Exception:  # the model itself does not run on made-up weights
            return False
        try:
            found = _split(job, plan, pool)
        except Exception as error:
            raise _refusal(job, first_line(error)) from error
    scale = max((each.norm() for name, each in expected.items() if "gradient" in name), default=0)
    for name, wanted in expected.items():
        distance = (found.get(name, torch.zeros(())) - wanted).norm()
        allowed = _TOLERANCE * (wanted.norm() + (0.01 * scale if "gradient" in name else 0))
        if wanted.isfinite().all() and not distance <= allowed:
            raise _refusal(job, f"on a trial input, {name} differs from that of the unsplit model")
    return bool(expected["the loss"].isfinite())


def _refusal(job: Job, reason: str) -> ConfigError:
    return ConfigError(
        f"model={job.model.name} can't be trained with these cuts: {reason}. Give cuts that keep that module with the "
        "ones before it, or use alg=ddp."
    )


def _unsplit(job: Job, pool: Tensor) -> Findings:
    model = load_dummy_model(job, pool, set(job.graph.weights))
    whole = SegmentModel(UnitDispatcher(model), job.graph, 0, len(job.graph.units), CPU)  # for its seeds
    findings: Findings = {}
    _observe(whole, findings)
    batch = job.task.dummy_batch(PROBE_SHAPE, padded=True)
    loss = job.task.loss(job.task.prediction(whole(batch.inputs, [], {}, _SEED).result), batch.labels, 1.0)
    if loss.objective is not None and loss.objective.requires_grad:
        loss.objective.backward()
    if (labels := job.task.labels_for_model_loss(batch)) is not None and loss.objective is not None:
        whole.observe = lambda index, output: None
        with torch.no_grad():
            own = whole(batch.inputs | {"labels": labels}, [], {}, _SEED).result["loss"]
        if abs(own * len(batch.labels["targets"]) / loss.objective - 1) > _TOLERANCE:
            raise ConfigError(
                f"{type(model).__name__} defines a loss of its own, which is not that of task={job.config.task}. "
                "Choose another model, or pass this one and a loss function to raypipe.train."
            )
    if job.task.causal_input is not None:
        _require_causal(job, whole.dispatcher, job.task.causal_input)
    if job.task.lazy_logits:  # those have no numbers to look at, so the loss speaks for them
        findings.pop(f"the output of {job.graph.units[-1].name}", None)
    return _with_gradients(findings | {"the loss": loss.total}, job, [model])


@torch.no_grad()
def _require_causal(job: Job, units: UnitDispatcher, key: str) -> None:
    """A model that sees the token that it is to predict would reach a perfect loss, and learn nothing."""
    inputs, model = job.task.dummy_batch(PROBE_SHAPE, padded=False).inputs, units.model.eval()
    changed = inputs | {key: torch.cat([inputs[key][:, :-2], inputs[key][:, -2:] + 1], dim=1)}

    def early_logits(arguments: dict[Any, Any]) -> Tensor:
        with isolated_rng():
            return units.call_model(arguments)["logits"][:, :-2]

    first, second = early_logits(inputs), early_logits(changed)
    if (first - second).norm() > _LEAK * first.norm():
        fix = "Use task=masked_lm, or set is_decoder to true in its config.json"
        raise ConfigError(
            f"model={job.model.name} lets each token see the later ones, so with task={job.config.task} it would be "
            f"shown the answers. {fix if hasattr(model.config, 'is_decoder') else 'Choose another model'}."
        )


def _split(job: Job, plan: Plan, pool: Tensor) -> Findings:
    models, passes = load_dummy_stages(job, plan, pool)
    findings: Findings = {}
    for each in passes.values():
        _observe(each.model, findings)

    flights = [MicroBatchState(job.task.dummy_batch(PROBE_SHAPE, padded=True), _SEED, 1.0, {}) for _ in plan.segments]
    for index, flight in enumerate(flights):
        for target, (tensors, note) in passes[index].forward(flight).items():
            flights[target].received[index] = Message({key: each.clone() for key, each in tensors.items()}, note)
    gradients: list[list[Message]] = [[] for _ in flights]
    for index in reversed(range(len(flights))):
        for source, message in passes[index].backward(flights[index], gradients[index]).items():
            gradients[source].append(message)
    assert flights[-1].loss is not None
    return _with_gradients(findings | {"the loss": flights[-1].loss}, job, models)


def _observe(segment: SegmentModel, findings: Findings) -> None:
    def observe(index: int, output: Any) -> None:
        tensors = [each.detach().flatten() for each in leaves(output) if type(each) is Tensor]
        if tensors := [each.float() for each in tensors[:1] if each.is_floating_point()]:
            findings[f"the output of {segment.graph.units[index].name}"] = tensors[0].clone()

    segment.observe = observe


def _with_gradients(findings: Findings, job: Job, models: list[nn.Module]) -> Findings:
    for unit in reversed(job.graph.units):
        for name in sorted(unit.parameters):
            if parts := [grad for model in models if (grad := model.get_parameter(name).grad) is not None]:
                findings[f"the gradient of {name}"] = torch.stack(parts).sum(0)
    return findings
