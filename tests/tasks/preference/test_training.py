"""`dpo`, `orpo`, `kto` and `reward` give the weights, the losses and the metrics of a plain loop."""

import math

import numpy as np
import peft
import pytest
import torch

from raypipe import ConfigError
from raypipe.engine.stage import Stage
from raypipe.models import long_attention
from raypipe.ops import cross_entropy
from raypipe.ops.lazy_logits import LazyLogits
from tests import preference_losses, quantized, reference, zoo
from tests.async_cases import LAYOUTS, REPLAY_OPTIONS
from tests.harness import assert_matches, assert_same_weights, job_of, predictions, run, weights
from tests.preference_losses import TASKS
from tests.replay import Replay
from tests.tasks.preference.cases import annotated, case, follow

POLICY_TASKS = ("dpo", "orpo", "kto")


@pytest.fixture(autouse=True)
def _no_whole_logits(monkeypatch):
    """The logits come in chunks of a few tokens, and a stage that asks for all of them fails."""
    monkeypatch.setitem(cross_entropy.CHUNK_ELEMENTS, "cpu", 7 * zoo.VOCABULARY)
    train = Stage.train

    def train_without_whole_logits(stage, steps):
        monkeypatch.setattr(LazyLogits, "materialize", None)
        return train(stage, steps)

    original = LazyLogits.materialize
    monkeypatch.setattr(Stage, "train", train_without_whole_logits)
    load = Stage.__init__

    def allow_again(stage, *arguments):
        load(stage, *arguments)
        monkeypatch.setattr(LazyLogits, "materialize", original)

    monkeypatch.setattr(Stage, "__init__", allow_again)


@pytest.mark.parametrize("task", TASKS)
def test_a_resumed_run_with_tied_weights_gives_the_plain_loop(settings_for, task):
    settings, rows = case(settings_for, task, cuts=["model.layers.1"], eval_at_start=True)
    run(settings | {"steps": 2})
    result = run(settings)
    expected = follow(settings, rows)
    assert_matches(result, expected)
    assert bool(job_of(settings).auto_packed_width) == (task != "reward")
    if task in ("dpo", "kto"):
        first_losses = [result.steps["loss"][0], result.evals["eval_loss"][0]]
        assert first_losses == pytest.approx([preference_losses.first_loss(task)] * 2, abs=1e-6)
    if task == "kto":
        assert result.steps["kl"].max() > 0.1

    eval_rows = annotated(settings, preference_losses.make_rows(task, 9, seed=1))
    with torch.no_grad():
        total, count = preference_losses.summed_loss(expected.model, eval_rows, task)
        rewards = np.array([preference_losses.rewards(expected.model, row, task).tolist() for row in eval_rows])
    chosen, rejected = rewards.T
    correct = chosen > rejected
    if task == "kto":
        labels = np.array([row["label"] for row in eval_rows])
        correct = (chosen > max(0, rejected.mean())) == labels
        assert [line["reward"] for line in predictions(result)] == pytest.approx(list(chosen), abs=1e-5)
        chosen, rejected = chosen[labels], chosen[~labels]
    else:
        assert [line["rejected_reward"] for line in predictions(result)] == pytest.approx(list(rejected), abs=1e-5)
    metrics = {
        "eval_loss": float(total) / count,
        "acc": 100 * correct.mean(),
        "margin": chosen.mean() - rejected.mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
    }
    assert {name: result.metrics[name] for name in metrics} == pytest.approx(metrics, abs=1e-5)


@pytest.mark.parametrize("task", ["orpo", "reward"])
@pytest.mark.extended
def test_a_step_logs_the_rewards_of_its_own_pairs(settings_for, task):
    settings, rows = case(settings_for, task, optimizer={"lr": 0}, replicas=2, agg=2, steps=4)
    model = reference.load(settings["model"], task)
    with torch.no_grad():
        rewards = np.array([preference_losses.rewards(model, row, task).tolist() for row in annotated(settings, rows)])
    expected = []
    for chosen, rejected in (part.T for part in np.split(rewards, [10, 20, 30])):
        expected.append([100 * (chosen > rejected).mean(), (chosen - rejected).mean(), chosen.mean(), rejected.mean()])
    logged = run(settings).steps[["acc", "margin", "chosen_reward", "rejected_reward"]]
    np.testing.assert_allclose(logged, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("dpo", {"label_smoothing": 0.2, "preference": {"beta": 0.5}}),
        ("dpo", {"preference": {"loss": "ipo", "beta": 0.5}}),
        ("kto", {"preference": {"desirable_weight": 0.5, "undesirable_weight": 3}, "replicas": 2, "agg": 2}),
    ],
)
def test_each_setting_of_the_losses(settings_for, task, changes):
    settings, rows = case(settings_for, task, **changes)
    assert_matches(run(settings), follow(settings, rows))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("task", POLICY_TASKS)
@pytest.mark.parametrize(
    ("model", "shares"),
    [
        ("gpt2-dropout", False),
        ("llama-dropout", True),
        ("gemma2", True),
        ("granite", True),
        ("phi", True),
        ("mixtral", True),
        ("mamba", False),
        ("bloom", False),
    ],
)
def test_models_share_prompts_if_they_can_and_train_without_dropout(settings_for, task, model, shares):
    settings, rows = case(settings_for, task, model, steps=3)
    assert job_of(settings).task.shares_prompts == shares
    assert_matches(run(settings), follow(settings, rows))


@pytest.mark.parametrize("model", ["llama", "gemma2"])
def test_long_and_short_pairs_in_one_row(settings_for, monkeypatch, model):
    monkeypatch.setattr(long_attention, "MAX_WHOLE_LENGTH", 140)
    monkeypatch.setattr(long_attention, "FUSED_CHUNK_LENGTH", 64)
    rows = preference_losses.make_rows("dpo", 10, longest=130)
    lengths = [len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"])) for row in rows]
    assert min(lengths) < 128 < 140 < max(lengths)
    settings = settings_for(model, rows, task="dpo", steps=2, agg=2)
    assert_matches(run(settings), follow(settings, rows))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("alg", ["seq", "gpipe", "1f1b", "interleaved", "zero_bubble", "ddp"])
def test_every_synchronous_alg(settings_for, task, alg):
    settings, rows = case(settings_for, task, "llama", alg=alg, steps=3, recompute=alg == "1f1b")
    if alg == "ddp":
        settings |= {"agg": 2}
    parts = {"replicas": 2} if alg == "ddp" else {}
    assert_matches(run(settings), follow(settings | parts, rows))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("alg", ["stale", "stale_ws", "aggmsnag_ws_ga", "2bw"])
def test_asynchronous_algs_follow_their_definitions(settings_for, task, alg):
    cuts, placement = LAYOUTS["llama"][2]
    layout = {"cuts": cuts, "placement": placement, "checkpoint": {"every": 5}, "eval_every": 5}
    settings, rows = case(settings_for, task, "llama", alg=alg, agg=3, optimizer={"momentum": 0.9, "lr": 0.3}, **layout)
    expected = Replay(settings, annotated(settings, rows), **REPLAY_OPTIONS[alg])
    result = run(settings)
    assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=1e-5)
    assert_same_weights(result.path / "model", expected.model.state_dict())


@pytest.mark.sampled(3)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("precision", ["fp32", "nf4"])
def test_lora_and_qlora_give_the_loop_of_peft(settings_for, tmp_path, task, precision):
    model = quantized.save_model(tmp_path / "wide", **quantized.WIDE)
    if task == "reward":
        reference.AUTO[task].from_pretrained(model, num_labels=1).save_pretrained(model)
    settings, rows = case(settings_for, task, model, lora=quantized.LORA, frozen_precision=precision)
    start = run(settings | {"steps": 0, "out": tmp_path / "start"}).path / "adapter"

    def adapt(base):
        if precision == "nf4":
            base = quantized.load_quantized(model, precision, task)
        return quantized.with_adapter(base, start)

    expected = follow(settings, rows, adapt)
    result = run(settings)
    assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=1e-5)
    quantized.assert_same_adapter(result, expected.model)


@pytest.mark.extended
def test_the_reference_of_an_adapter_that_is_trained_on_is_that_adapter(settings_for, rows):
    tuned = run(settings_for("llama", rows, lora={"r": 2})).path / "adapter"
    settings, pairs = case(settings_for, "dpo", tuned)
    result = run(settings)
    base = peft.PeftConfig.from_pretrained(tuned).base_model_name_or_path
    expected = follow(settings | {"model": base}, pairs, lambda model: quantized.with_adapter(model, tuned))
    assert result.steps["loss"][0] == pytest.approx(math.log(2), abs=1e-6)
    quantized.assert_same_adapter(result, expected.model)


@pytest.mark.parametrize("changes", [{"precision": "bf16"}, {"precision": "fp16", "loss_scale": 64}])
@pytest.mark.extended
def test_half_precision_starts_at_ln_2_and_follows_full_precision(settings_for, changes):
    settings, _ = case(settings_for, "dpo", lora={"r": 2}, steps=3)
    exact = run(settings | {"out": f"{settings['out']}-exact"})
    result = run(settings | changes)
    assert result.steps["loss"][0] == pytest.approx(math.log(2), abs=1e-6)
    assert list(result.steps["grad_norm"]) == pytest.approx(list(exact.steps["grad_norm"]), rel=0.03)


@pytest.mark.extended
def test_sharing_prompts_can_be_turned_off_and_changes_nothing(settings_for):
    settings, _ = case(settings_for, "kto")
    padded = settings | {"data.auto_pack": False, "out": f"{settings['out']}-padded"}
    assert not job_of(padded).task.shares_prompts
    assert_same_weights(run(padded).path / "model", weights(run(settings).path / "model"))


@pytest.mark.extended
def test_the_adapters_keep_their_dropout(settings_for):
    losses = [run(case(settings_for, "dpo", lora={"dropout": rate}, steps=2)[0]).steps["loss"] for rate in (0, 0.5)]
    assert losses[0][0] == pytest.approx(losses[1][0]) and abs(losses[0][1] - losses[1][1]) > 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label_smoothing": 0.5}, "below 0.5"),
        ({"label_smoothing": 0.1, "preference.loss": "ipo"}, "IPO has none"),
        ({"preference.beta": 0}, "preference.beta"),
        ({"data.pack": True}, "Leave data.pack out"),
        ({"task": "ipo"}, "preference.loss=ipo"),
    ],
)
def test_bad_settings_are_refused(settings_for, changes, message):
    with pytest.raises(ConfigError, match=message):
        job_of(case(settings_for, "dpo")[0] | changes)


@pytest.mark.extended
@pytest.mark.parametrize(("agg", "is_warned"), [(2, False), (3, True)])
def test_kto_warns_of_micro_batches_of_fewer_than_four_rows(settings_for, capsys, agg, is_warned):
    settings, _ = case(settings_for, "kto")
    run(settings | {"steps": 1, "batch": 8, "agg": agg})
    assert ("set batch=12 or a lower agg" in capsys.readouterr().err) == is_warned
