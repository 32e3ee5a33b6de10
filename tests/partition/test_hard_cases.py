"""Models that drop layers, collect router losses, or hide state from the dry run."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import raypipe
from raypipe.errors import SplitError
from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, observed, run, run_module, weights
from tests.splitting import Case


def is_layer(name):
    return name.rpartition(".")[0].endswith("layers")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("recompute", [False, True])
def test_layerdrop_drops_the_same_layers_on_every_stage(settings_for, tmp_path, recompute):
    Case.build(
        "seq2seq", "bart", tmp_path, encoder_layers=3, decoder_layers=3, encoder_layerdrop=0.5, decoder_layerdrop=0.5
    )
    rows = zoo.task_rows("seq2seq", 40)
    layers_by_step = []

    def record_layers(pipeline):
        model = pipeline.stages[0].model
        model.register_forward_pre_hook(lambda *_: layers_by_step.append(set()))
        for name, module in model.named_modules():
            if name.endswith("model.shared") or is_layer(name):
                module.register_forward_pre_hook(lambda *_, name=name: layers_by_step[-1].add(name))

    settings = settings_for(tmp_path / "model", rows, task="seq2seq", batch=5, agg=1, steps=8, stages=1)
    unsplit = run(settings, observed(record_layers))
    assert len({frozenset(layers) for layers in layers_by_step}) > 4

    def drop_the_same_layers(model):
        """Make the reference run every layer, and discard the outputs of those that raypipe dropped."""
        remaining_steps = iter(layers_by_step)
        kept_layers = set()

        def start_step(*_):
            kept_layers.clear()
            kept_layers.update(next(remaining_steps))

        def keep_or_discard(name, module, args, output):
            return output if name in kept_layers else args[0]

        model.register_forward_pre_hook(start_step)
        for name, module in model.named_modules():
            if hasattr(module, "layerdrop"):
                module.layerdrop = 0.0
            if is_layer(name):
                module.register_forward_hook(partial(keep_or_discard, name))

    assert_matches(unsplit, reference.train(settings, rows, prepare=drop_the_same_layers))

    all_cuts = [f"model.encoder.layers.{index}" for index in range(3)]
    all_cuts += [f"model.decoder.layers.{index}" for index in range(3)]
    all_cuts.append("lm_head")
    for cuts in (all_cuts, all_cuts[1::3]):
        out = str(tmp_path / f"{len(cuts)}-cuts")
        split = run(settings | {"stages": 3, "cuts": cuts, "recompute": recompute, "out": out})
        assert_same_weights(split.path / "model", weights(unsplit.path / "model"), tolerance=1e-6)


def test_a_router_loss_crosses_the_cuts(settings_for, rows, tmp_path):
    zoo.build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5).save_pretrained(tmp_path / "model")
    settings = settings_for(tmp_path / "model", rows, agg=1, stages=3, cuts=["model.layers.1", "model.norm"])
    expected = reference.train(settings, rows, router_loss=0.5).model.state_dict()
    trained = run(settings).path / "model"
    assert_same_weights(trained, expected)
    with pytest.raises(AssertionError):
        assert_same_weights(trained, reference.train(settings, rows).model.state_dict())


class TrickyModel(nn.Module):
    """A model of two layers that is hard to split, in a way that `mode` chooses."""

    def __init__(self, mode):
        super().__init__()
        self.mode = mode
        self.layers = nn.ModuleList([TrickyLayer(), TrickyLayer()])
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


class TrickyLayer(nn.Linear):
    """A layer that reads and writes the `notes` which its model passes to every layer."""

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
        run_module({"out": tmp_path / "run"}, TrickyModel(mode), nn.MSELoss(), rows)
    assert not (tmp_path / "run").exists()


def test_draws_from_pythons_generator_do_not_depend_on_the_cuts(tmp_path):
    rows = [(torch.randn(4), torch.randn(4)) for _ in range(16)]
    losses = []
    for stages in (1, 2):
        torch.manual_seed(0)
        result = run_module(
            {"out": tmp_path / str(stages), "stages": stages}, TrickyModel("python"), nn.MSELoss(), rows
        )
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
        run_module({"out": tmp_path / "run", "batch": 1}, TrickyModel("data"), nn.MSELoss(), rows)
