"""Models that drop layers, collect router losses, or hide state from the dry run."""

import pytest
import torch
from torch import nn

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

    def forward(self, x):
        if self.mode == "data" and x[0, 0] > 100:
            x = self.layers[1](x, {})
        notes = {"mode": self.mode}
        for layer in self.layers:
            x = layer(x, notes)
        return x


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, notes):
        x = super().forward(x) * notes.get("note", 1)
        if notes.get("mode") == "broken":
            raise NotImplementedError("no such kernel")
        notes["note"] = {"tensor": x.tanh(), "number": 3}.get(notes.get("mode"), 1)
        return x


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("tensor", "layers.1 shares hidden state with earlier layers"),
        ("number", "the output of layers.1 differs from that of the unsplit model"),
        ("broken", "its dry run failed in layers.0: NotImplementedError: no such kernel"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_before_training_with_the_module_named(tmp_path, mode, message):
    rows = [(torch.randn(4), torch.randn(4)) for _ in range(4)]
    with pytest.raises(raypipe.ConfigError, match=message):
        run_module({"out": tmp_path / "run"}, Tricky(mode), nn.MSELoss(), rows)
    assert not (tmp_path / "run").exists()


def test_layers_that_depend_on_the_data_stop_the_run(tmp_path):
    rows = [(torch.full((4,), value), torch.zeros(4)) for value in (1.0, 200.0)]
    with pytest.raises(SplitError, match=r"it ran layers.1 where its dry run ran layers.0"):
        run_module({"out": tmp_path / "run", "batch": 1}, Tricky("data"), nn.MSELoss(), rows)
