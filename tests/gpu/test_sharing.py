"""Trials that share GPUs give what they give alone."""

import pytest
import torch

from raypipe.runtime.launcher import start_actor_pipeline
from tests.gpu.settings import ADAMW, CUDA
from tests.sharing import SharedRun, assert_as_alone

pytestmark = pytest.mark.gpu


def make_trials(settings_for, rows, **changes):
    common = CUDA | {"steps": 8} | changes
    return [
        settings_for("llama-dropout", rows, rows[:5], lora={"r": 2, "dropout": 0.2}, optimizer=ADAMW, **common),
        settings_for("llama-dropout", rows, lora={"r": 4, "targets": ["q_proj"]}, **common | {"agg": 1, "seed": 1}),
    ]


def test_qlora_trials_share_a_model_whose_embedding_is_on_the_host(settings_for, rows):
    trials = make_trials(settings_for, rows, frozen_precision="nf4", precision="bf16", offload_embedding=True)
    assert all(ending["finished"] for ending in SharedRun(trials).run().values())
    for settings in trials:
        assert_as_alone(settings)


def test_trials_share_the_nccl_links_between_cards(cluster, settings_for, rows):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL between cards needs two GPUs")
    trials = make_trials(settings_for, rows, transport="nccl")

    def start_workers(config, devices, say):
        return start_actor_pipeline(config, devices, {"CPU": 0.25, "GPU": 1}, say)

    assert all(ending["finished"] for ending in SharedRun(trials, start_workers).run().values())
    for settings in trials:
        assert_as_alone(settings | {"transport": "gloo"})
