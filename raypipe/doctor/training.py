"""Training a tiny model through the stages, and comparing the result with a plain loop's on this machine's CPU."""

import json
import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from raypipe.config import Config, Devices, load_config
from raypipe.config.resolved import resolve
from raypipe.console.display import Display
from raypipe.doctor.findings import Findings, Verdict
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage, StageProgress
from raypipe.errors import LinkSetupError
from raypipe.ops.randomness import isolated_rng
from raypipe.planner.choose import choose_plan
from raypipe.planner.hardware import MeasuredHardware
from raypipe.trainer.preparation import prepare
from raypipe.trainer.validation import validate_config
from raypipe.transports.advice import advise_on_link

_VOCABULARY = 128
_SHORTEST_ROW = 8
_LONGEST_ROW = 24
_STEPS = 2
_MICRO_BATCHES = 4
_ROWS_PER_MICRO_BATCH = 2
_LEARNING_RATE = 0.05
_SMALLEST_CHANGE = 0.003  # of a weight: a smaller update is mostly lost to the rounding of the weight itself
_MIN_TIMEOUT_SECONDS = 30
_LOSS_SCALE = 1024  # low enough that fp16 skips no step

TOLERANCES = {"fp32": 1e-4, "bf16": 8 * torch.finfo(torch.bfloat16).eps, "fp16": 8 * torch.finfo(torch.float16).eps}
"""By how much a loss, or the change of a weight, may differ from the plain loop's in float32, relative to its size."""


class _Outcome(NamedTuple):
    """The result of training."""

    losses: list[float]
    weights: dict[str, Tensor]


class TinyRun:
    """A few steps of a small Llama with tied embeddings, on ragged rows. It is written to `folder`."""

    def __init__(self, folder: Path, request: Config, devices: Devices) -> None:
        self._timeout = max(request.connect_timeout, _MIN_TIMEOUT_SECONDS)
        self._batch = _MICRO_BATCHES * _ROWS_PER_MICRO_BATCH * devices.replicas
        with isolated_rng():
            model = _build_model(layers=devices.stages)
            lengths = torch.randint(_SHORTEST_ROW, _LONGEST_ROW + 1, (_STEPS * self._batch,))
            rows = [torch.randint(_VOCABULARY, (length,)) for length in lengths.tolist()]
        model.save_pretrained(folder / "model")
        (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in rows))

        settings = {
            "model": str(folder / "model"),
            "task": "causal_lm",
            "data": {"train": str(folder / "rows.jsonl"), "shuffle": False},
            "optimizer": {"name": "sgd", "lr": _LEARNING_RATE, "clip": None, "schedule": "constant"},
            "batch": self._batch,
            "agg": _MICRO_BATCHES,
            "steps": _STEPS,
            "alg": "zero_bubble",
            "cuts": [f"model.layers.{stage}" for stage in range(1, devices.stages)],
            "loss_scale": _LOSS_SCALE,
            "deterministic": request.deterministic,
        }
        self._workload = prepare(validate_config(load_config(settings)), Display()).workload
        self._initial_weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        self._expected = self._train_plainly(model, rows)

    def check(self, pipeline: Pipeline, devices: Devices, precision: str, findings: Findings) -> None:
        """Train through `pipeline` in one precision, and add how near the result is to the plain loop's."""
        actual = self._train_through(pipeline, devices, precision)
        errors = {}
        for step, (loss, expected_loss) in enumerate(zip(actual.losses, self._expected.losses, strict=True), 1):
            errors[f"the loss of step {step}"] = abs(loss / expected_loss - 1)
        for name, expected in self._expected.weights.items():
            change = (expected - self._initial_weights[name]).norm() + _SMALLEST_CHANGE * expected.norm()
            errors[f"the update of {name}"] = float((actual.weights[name] - expected).norm() / change)
        worst = max(errors, key=lambda key: math.inf if math.isnan(errors[key]) else errors[key])

        subject = describe_training(devices, precision)
        if errors[worst] <= TOLERANCES[precision]:
            findings.add(Verdict.OK, f"{subject}: within {errors[worst]:.1e} of a plain loop in fp32.")
            return
        if precision == "fp32":
            advice = (
                "A device or a link may corrupt data, or TF32 may be forced on. Unset "
                "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, and try another transport or other GPUs."
            )
        else:
            advice = (
                f"If fp32 passes, the {precision} kernels of this device or build are at fault. Set precision=fp32."
            )
        problem = f"{worst} is off by {errors[worst]:.1e}, and rounding explains {TOLERANCES[precision]:.1e}"
        findings.add(Verdict.FAILED, f"{subject}: {problem}.", advice)

    def _train_through(self, pipeline: Pipeline, devices: Devices, precision: str) -> _Outcome:
        """Plan, load and train as a run does, but write nothing: the nodes need not share a folder."""
        workload = replace(self._workload, config=self._workload.config.with_changes(precision=precision))
        job = workload.to_job(resolve(workload.config, devices))
        pipeline.send_files(job.files_to_send, lambda text: None)
        pipeline.load(job, choose_plan(job, MeasuredHardware(job, pipeline)), None)  # with no folder for logs

        summed_losses = [0.0] * _STEPS
        deadline = time.monotonic() + self._timeout

        def add_losses(progress: list[StageProgress]) -> None:
            if time.monotonic() > deadline:  # links that work one at a time may still block each other
                is_within_node = len({device.node for device in pipeline.devices}) == 1
                raise LinkSetupError(
                    f"{describe_training(devices, precision)} did not end within {self._timeout:g} s.",
                    advise_on_link(devices.transport, "", is_within_node),
                    devices.transport,
                )
            for stage_progress in progress[: devices.stages]:  # each replica has the sums over all of them
                for report in stage_progress.reports:
                    summed_losses[report.step - 1] += report.loss

        pipeline.run_on_stages(partial(Stage.train, steps=range(1, _STEPS + 1)), add_losses)
        weights = {}
        for stage_weights in pipeline.run_on_stages(_copy_weights):
            weights.update(stage_weights)
        return _Outcome(summed_losses, weights)

    def _train_plainly(self, model: LlamaForCausalLM, rows: list[Tensor]) -> _Outcome:
        """Train one row at a time, with nothing of raypipe's."""
        optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE)
        summed_losses = []
        for step in range(_STEPS):
            batch = rows[step * self._batch : (step + 1) * self._batch]
            total = torch.stack([model(row[None], labels=row[None]).loss * (len(row) - 1) for row in batch]).sum()
            (total / sum(len(row) - 1 for row in batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            summed_losses.append(total.item())
        return _Outcome(summed_losses, {name: weight.detach() for name, weight in model.named_parameters()})


def describe_training(devices: Devices, precision: str) -> str:
    """Return the name of the check of one precision."""
    if devices.workers == 1:
        return f"Training in {precision}"
    return f"Training in {precision} over {devices.transport}"


def _build_model(layers: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=_LONGEST_ROW,
        initializer_range=0.05,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def _copy_weights(stage: Stage) -> dict[str, Tensor]:
    return {name: weight.detach().cpu() for name, weight in stage.weights.owned_parameters().items()}
