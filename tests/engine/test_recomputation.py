"""Recomputing by block: it saves memory, and changes no bit."""

import gc
import json

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

import raypipe
from raypipe.engine import passes
from raypipe.partition import units
from raypipe.planner.recomputation import count_recomputed_work
from raypipe.planner.search import PlanSearch
from tests import zoo
from tests.harness import assert_same_weights, observed, run, run_module, weights

LOOP = {"cuts": ["transformer.h.1", "transformer.h.3"], "placement": [0, 1, 0]}
CHOICES = [True, "nested", ["transformer.h.0", "transformer.h.3"], [1, "transformer.h.0"]]


@pytest.mark.sampled(8)
@pytest.mark.parametrize("alg", ["gpipe", "1f1b", "interleaved", "zero_bubble"])
@pytest.mark.parametrize("recompute", CHOICES, ids=str)
def test_no_bit_changes_with_dropout_and_tied_weights(settings_for, rows, alg, recompute):
    kept = run(settings_for("gpt2-dropout", rows, alg=alg, recompute=False, **LOOP))
    recomputed = run(settings_for("gpt2-dropout", rows, alg=alg, recompute=recompute, **LOOP))
    assert_same_weights(recomputed.path / "model", weights(kept.path / "model"), tolerance=0)
    assert list(recomputed.steps["grad_norm"]) == list(kept.steps["grad_norm"])


@pytest.mark.extended
def test_no_bit_changes_when_recomputing_reorders_the_passes(settings_for, rows, monkeypatch):
    monkeypatch.setattr(PlanSearch, "reorder", lambda search, plan: count_recomputed_work(plan, search.costs))
    cuts = [f"model.layers.{block}" for block in (1, 2, 3)]
    layout = {"alg": "zero_bubble", "agg": 10, "cuts": cuts, "placement": [0, 1, 1, 0]}
    kept, recomputed = (run(settings_for("llama", rows, recompute=choice, **layout)) for choice in (False, [0, 1]))
    assert_same_weights(recomputed.path / "model", weights(kept.path / "model"), tolerance=0)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("llama-dropout", {"lora": {"dropout": 0.1}, "frozen_precision": "nf4", "precision": "bf16"}),
        ("llama", {"weight_precision": "bf16", "precision": "bf16"}),
        ("mixtral", {"precision": "bf16"}),
        ("t5", {"task": "seq2seq", "precision": "fp16"}),
        ("mamba", {}),
    ],
    ids=str,
)
def test_no_bit_changes_in_any_precision(settings_for, model, changes):
    rows = zoo.task_rows(changes.get("task", "causal_lm"), 30)
    kept = run(settings_for(model, rows, recompute=False, export_precision="fp32", **changes))
    layout = {key: value for key, value in json.loads((kept.path / "plan.json").read_text()).items() if key in LOOP}
    layout["schedule"] = yaml.safe_load((kept.path / "config.yaml").read_text())["schedule"]
    recomputed = run(settings_for(model, rows, recompute=True, export_precision="fp32", **changes, **layout))
    assert_same_weights(recomputed.path / "model", weights(kept.path / "model"), tolerance=0)


def test_only_the_named_blocks_run_twice_and_the_config_repeats_them(settings_for, rows):
    calls = dict.fromkeys(range(4), 0)

    def count_calls(pipeline):
        for stage in pipeline.stages:
            for index, block in enumerate(stage.model.model.layers):
                block.input_layernorm.register_forward_hook(lambda *_, i=index: calls.update({i: calls[i] + 1}))

    settings = settings_for("llama", rows, steps=1, cuts=["model.layers.2"], recompute=["model.layers.2", 0])
    result = run(settings, observed(count_calls))
    assert calls == {0: 8, 1: 8, 2: 8, 3: 4}
    assert yaml.safe_load((result.path / "config.yaml").read_text())["recompute"] == [0, "model.layers.2"]


def test_an_unknown_block_is_refused_with_the_known_ones(settings_for, rows):
    with pytest.raises(raypipe.ConfigError, match=r"no block layers.2.*model.layers.0 to model.layers.3"):
        run(settings_for("llama", rows, recompute=["layers.2"]))


def list_live_tensors():
    return [item for item in gc.get_objects() if type(item) is torch.Tensor]


@pytest.mark.parametrize("halved", [False, True])
def test_between_the_passes_a_block_keeps_its_input_alone_in_16_bits(settings_for, monkeypatch, halved):
    monkeypatch.setattr(units, "MIN_PARAMETERS_TO_HALVE", 0 if halved else 1 << 20)
    rows = [{"input_ids": list(range(1, 38))}] * 2
    changes = {"lora": True, "frozen_precision": "bf16", "precision": "bf16", "batch": 2, "agg": 1, "steps": 1}
    settings = settings_for("llama", rows, alg="1f1b", cuts=["model.layers.3"], recompute=True, **changes)
    seen = []
    backward = passes.SegmentRunner.backward

    def watch(runner, state, gradients):
        if runner.graph.weights["lm_head.weight"].dtype is runner.dtype and runner.index == 0:
            tensors = [tensor for tensor in list_live_tensors() if tensor.shape[:2] == (2, 37) and tensor.ndim == 3]
            seen.append({tensor.data_ptr(): (tensor.shape[2], tensor.dtype) for tensor in tensors})
            assert not [tensor for tensor in list_live_tensors() if tensor.shape[:1] == (2 * 37,)]
        return backward(runner, state, gradients)

    monkeypatch.setattr(passes.SegmentRunner, "backward", watch)
    run(settings)
    # The inputs of three blocks, the output that was sent, and its gradient.
    assert list(seen[-1].values()) == [(16, torch.bfloat16)] * 5


class InPlaceBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, input):
        return self.linear(input.mul_(0.5)).tanh() + 1


class InPlaceResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Tanh(), nn.Linear(6, 6)) for _ in range(3))
        self.last = nn.Linear(6, 3)

    def forward(self, input):
        hidden = self.first(input) * 2
        for block in self.blocks:
            hidden += block(hidden)
        return self.last(hidden)


@pytest.mark.parametrize(
    ("build", "cut"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 6), InPlaceBlock(), InPlaceBlock(), nn.Linear(6, 3)), "2"),
        (InPlaceResidual, "blocks.2"),
    ],
    ids=["in the block", "after it"],
)
def test_an_input_may_be_changed_in_place(tmp_path, build, cut):
    def train(recompute):
        torch.manual_seed(0)
        model = build()
        rows = [(torch.randn(6), index % 3) for index in range(16)]
        settings = {"steps": 3, "cuts": [cut], "recompute": recompute, "out": tmp_path / str(recompute)}
        run_module(settings | {"optimizer": {"lr": 0.1}}, model, F.cross_entropy, rows)
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
