"""Models that drop layers, collect router losses, or hide state from the dry run."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import raypipe
from raypipe.errors import SplitError
from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, observed, run, run_module, weights
from tests.splitting import Case


@pytest.mark.parametrize("recompute", [False, True])
def test_layerdrop_drops_the_same_layers_on_every_stage(settings_for, tmp_path, recompute):
    Case.build(
        "seq2seq", "bart", tmp_path, encoder_layers=3, decoder_layers=3, encoder_layerdrop=0.5, decoder_layerdrop=0.5
    )
    rows, ran = zoo.task_rows("seq2seq", 40), []

    def watch(pipeline):
        for name, module in pipeline.stages[0].model.named_modules():
            if name.endswith("model.shared") or name.rpartition(".")[0].endswith("layers") or not name:
                module.register_forward_pre_hook(lambda *_, name=name: ran[-1].add(name) if name else ran.append(set()))

    settings = settings_for(tmp_path / "model", rows, task="seq2seq", batch=5, agg=1, steps=8, stages=1)
    whole = run(settings, observed(watch))
    assert len({frozenset(step) for step in ran}) > 4

    def replay(model):
        steps, kept = iter(ran), set()
        model.register_forward_pre_hook(lambda *_: kept.clear() or kept.update(next(steps)))
        for name, module in model.named_modules():
            if hasattr(module, "layerdrop"):
                module.layerdrop = 0.0
            if name.rpartition(".")[0].endswith("layers"):
                module.register_forward_hook(lambda _, args, output, name=name: output if name in kept else args[0])

    assert_matches(whole, reference.train(settings, rows, prepare=replay))
    cuts = [f"model.{side}.layers.{index}" for side in ("encoder", "decoder") for index in range(3)] + ["lm_head"]
    for some in (cuts, cuts[1::3]):
        split = run(
            settings | {"stages": 3, "cuts": some, "recompute": recompute, "out": str(tmp_path / str(len(some)))}
        )
        assert_same_weights(split.path / "model", weights(whole.path / "model"), tolerance=1e-6)


def test_a_router_loss_crosses_the_cuts(settings_for, rows, tmp_path):
    zoo.build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5).save_pretrained(tmp_path / "model")
    settings = settings_for(tmp_path / "model", rows, agg=1, stages=3, cuts=["model.layers.1", "model.norm"])
    expected = reference.train(settings, rows, router_loss=0.5).model.state_dict()
    trained = run(settings).path / "model"
    assert_same_weights(trained, expected)
    with pytest.raises(AssertionError):
        assert_same_weights(trained, reference.train(settings, rows).model.state_dict())


class Tricky(nn.Module):
    """Its first layer may leave a note for the second, by a way that `mode` chooses."""

    def __init__(self, mode):
        super().__init__()
        self.mode, self.layers = mode, nn.ModuleList(Layer() for _ in range(2))
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        if self.mode == "data" and x[0, 0] > 100:
            x = self.layers[1](x, {})
        notes = {"mode": self.mode}
        for layer in self.layers:
            x = checkpoint(layer, x, notes, use_reentrant=False) if self.mode == "checkpoint" else layer(x, notes)
            if self.mode == "buffer":
                self.mean.lerp_(x.detach().mean(), 0.1)
        return x


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, notes):
        x = super().forward(x) * notes.get("note", 1)
        if notes.get("mode") == "broken":
            raise NotImplementedError("no such kernel")
        if notes.get("mode") == "python":
            x = x * random.random()
        notes["note"] = {"tensor": x.tanh(), "number": 3}.get(notes.get("mode"), 1)
        return x


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("tensor", "layers.1 shares hidden state with earlier layers"),
        ("number", "the output of layers.1 differs from that of the unsplit model"),
        ("buffer", "layers.1 shares hidden state with earlier layers"),
        ("checkpoint", "runs layers.[01] under torch.utils.checkpoint"),
        ("broken", "its dry run failed in layers.0: NotImplementedError: no such kernel"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_before_training_with_the_module_named(tmp_path, mode, message):
    rows = [(torch.randn(4), torch.randn(4)) for _ in range(4)]
    with pytest.raises(raypipe.ConfigError, match=message):
        run_module({"out": tmp_path / "run"}, Tricky(mode), nn.MSELoss(), rows)
    assert not (tmp_path / "run").exists()


def test_draws_from_pythons_generator_do_not_depend_on_the_cuts(tmp_path):
    rows, losses = [(torch.randn(4), torch.randn(4)) for _ in range(16)], []
    for stages in (1, 2):
        torch.manual_seed(0)
        result = run_module({"out": tmp_path / str(stages), "stages": stages}, Tricky("python"), nn.MSELoss(), rows)
        losses.append(list(result.steps["loss"]))
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_a_model_that_sees_later_tokens_is_not_taught_to_predict_them(settings_for, rows, tmp_path):
    zoo.build("bert", is_decoder=False).save_pretrained(tmp_path / "model")
    with pytest.raises(raypipe.ConfigError, match=r"shown the answers. Use task=masked_lm"):
        run(settings_for(tmp_path / "model", rows))


def test_statistics_that_are_nan_are_never_saved(tmp_path):
    rows = [(torch.full((2,), value), torch.zeros(2)) for value in (1.0, 2.0, float("nan"), 3.0, 4.0, 5.0)]
    settings = {"out": tmp_path / "run", "batch": 2, "agg": 1, "data.shuffle": False, "checkpoint.every": 1}
    with pytest.raises(raypipe.RunError, match="were not saved"):
        run_module(settings, nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.MSELoss(), rows)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-1"]


def test_layers_that_depend_on_the_data_stop_the_run(tmp_path):
    rows = [(torch.full((4,), value), torch.zeros(4)) for value in (1.0, 200.0)]
    with pytest.raises(SplitError, match=r"it ran layers.1 where its dry run ran layers.0"):
        run_module({"out": tmp_path / "run", "batch": 1}, Tricky("data"), nn.MSELoss(), rows)
