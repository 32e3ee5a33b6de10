"""What a step may not do on a GPU: wait for the device, or compute with a tensor that is on the host."""

import warnings

import pytest
import torch
from torch import nn

import raypipe
from raypipe.engine.local_pipeline import LocalPipeline
from tests.gpu.settings import ADAMW, CUDA, LOOPED_CUTS, TWO_SEGMENT_CUTS
from tests.harness import run, run_module

pytestmark = pytest.mark.gpu


MIXED_DEVICES = "Expected all tensors to be on the same device"


class Shifted(nn.Linear):
    """Adds a constant that it makes without naming a device, which is a mistake that a CPU never shows."""

    def forward(self, inputs):
        return super().forward(inputs) + torch.ones(self.out_features)


def test_a_model_that_makes_a_tensor_on_the_host_trains_on_a_cpu_and_fails_on_a_gpu(tmp_path):
    pairs = [(torch.ones(4), torch.zeros(4))] * 4

    def train(device):
        model = nn.Sequential(Shifted(4, 4), nn.Linear(4, 4))
        settings = {"device": device, "precision": "fp32", "batch": 2, "steps": 2, "out": tmp_path / device}
        return run_module(settings, model, nn.functional.mse_loss, pairs)

    assert len(train("cpu").steps) == 2
    with pytest.raises((RuntimeError, raypipe.RaypipeError), match=MIXED_DEVICES):
        train("cuda")


def test_a_stage_that_leaves_a_weight_on_the_host_fails(settings_for, rows):
    class Forgetful(LocalPipeline):
        def load(self, *arguments):
            super().load(*arguments)
            weight = self.stages[-1].weights.parameters["model.norm.weight"]
            weight.data = weight.data.cpu()

    settings = settings_for("llama", rows, cuts=["model.layers.2"], **CUDA)
    with pytest.raises((RuntimeError, raypipe.RaypipeError), match=MIXED_DEVICES):
        run(settings, Forgetful("cuda"))


@pytest.mark.parametrize(
    "changes",
    [
        {"alg": "1f1b"},
        {"alg": "zero_bubble", "precision": "fp16", "optimizer": {"name": "adafactor"}, "replicas": 2},
        {"alg": "aggmsnag_ws_ga", "cuts": LOOPED_CUTS, "placement": [0, 1, 1, 0], "optimizer": {"name": "nadamw"}},
    ],
    ids=["plain", "fp16", "asynchronous"],
)
def test_no_schedule_or_optimizer_waits_for_the_device_during_steps(settings_for, rows, changes):
    pipeline = LocalPipeline("cuda")
    run(settings_for("gpt2", rows, **CUDA | {"optimizer": ADAMW, "cuts": TWO_SEGMENT_CUTS} | changes), pipeline)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            pipeline.run_on_stages(lambda stage: stage.train(range(1, 4)))
            torch.ones(1, device="cuda").item()  # shows that a sync would be noticed
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncing_files = {warning.filename for warning in caught if "called a synchronizing" in str(warning.message)}
    assert syncing_files == {__file__}
