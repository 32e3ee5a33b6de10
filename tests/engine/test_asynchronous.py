"""Each asynchronous algorithm gives what its definition gives. tests/runtime does the same on real actors."""

import copy

import pandas as pd
import peft
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from raypipe.engine import asynchronous
from raypipe.engine.pipeline import LocalPipeline
from raypipe.engine.weight_versions import ParamGroup
from raypipe.optim import prediction
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS
from tests import reference, zoo
from tests.harness import assert_same_weights, observed, run, weights
from tests.replay import Replay
from tests.unflushed import OPTIMIZERS, PARTS, assert_follows_replay, case


def same_result(first, second, tolerance):
    assert_same_weights(first.path / "model", weights(second.path / "model"), tolerance)


def distance(first, second):
    one, other = (weights(each.path / "model") for each in (first, second))
    return max((one[key] - other[key]).abs().max() for key in one)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("alg", ["msnag", "aggmsnag_ws_ga"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_follows_the_definition(settings_for, monkeypatch, optimizer, alg):
    monkeypatch.setattr(prediction, "GROUP_BYTES", 5000)
    settings, rows = case(settings_for, alg, "llama", stages=4, agg=2, optimizer=optimizer)
    assert_follows_replay(run(settings), settings, rows)


@pytest.mark.parametrize("alg", ["stale", "stale_ws", "aggmsnag_ws_ga", "2bw"])
def test_replicas_follow_the_definition(settings_for, alg):
    settings, rows = case(settings_for, alg, agg=2, replicas=2)
    assert_follows_replay(run(settings), settings, rows)


@pytest.mark.parametrize("alg", ["stale", "aggmsnag_ws_ga"])
def test_adapters_follow_the_definition_and_frozen_ties_may_be_parted(settings_for, alg):
    cuts = {"cuts": ["transformer.h.0", "transformer.h.2"], "placement": [0, 1, 2]}
    settings, rows = case(settings_for, alg, stages=3, agg=1, lora={"r": 2}, **cuts)
    start = run(settings | {"steps": 0, "out": f"{settings['out']}-start"}).path / "adapter"

    def adapt(model):
        return peft.PeftModel.from_pretrained(model, start, is_trainable=True)

    expected = Replay(settings, rows, prepare=adapt, **PARTS[alg])
    assert_same_weights(run(settings).path / "model", expected.model.merge_and_unload().state_dict())


@pytest.mark.parametrize("alg", ["stale", "aggmsnag_ga"])
def test_frozen_layers_and_an_evaluation_between_stretches_follow_the_definition(settings_for, tmp_path, alg):
    frozen = ["transformer.h.0", "transformer.h.1"]
    settings, rows = case(settings_for, alg, stages=3, agg=2, freeze=frozen)
    settings["data"]["eval"] = zoo.write_rows(tmp_path / "eval.jsonl", rows[:3])

    def freeze(model):
        for name in frozen:
            model.get_submodule(name).requires_grad_(False)
        return model

    expected = Replay(settings, rows, prepare=freeze, **PARTS[alg]).model
    result = run(settings | {"checkpoint": {"every": 7}, "eval_every": 5})
    assert_same_weights(result.path / "model", expected.state_dict())
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected, rows[:3]), rel=1e-5)


@pytest.mark.parametrize("alg", ["stale", "msnag_ws"])
def test_bf16_stays_nearer_to_its_own_algorithm_than_to_sync(settings_for, alg):
    half, full = (run(case(settings_for, alg, "llama", 4, 1, precision=each)[0]) for each in ("bf16", "fp32"))
    assert 0 < distance(half, full) < distance(half, run(case(settings_for, "sync", "llama", 4, 1)[0])) / 3


def test_the_aliases_name_their_algorithms():
    aliases = {
        "pipedream": "stale_ws",
        "ws": "stale_ws",
        "wp": "msnag",
        "ga": "stale_ga",
        "pipedream_ga": "stale_ws_ga",
    }
    assert all(ASYNC_ALGORITHMS[alias] == ASYNC_ALGORITHMS[name] for alias, name in aliases.items())
    assert set(ASYNC_ALGORITHMS.values()) == {ASYNC_ALGORITHMS[name] for name in PARTS}
    assert len(set(ASYNC_ALGORITHMS.values())) == len(PARTS)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("alg", [name for name in PARTS if name != "2bw"])
def test_with_one_segment_or_drained_at_each_step_it_is_sync(settings_for, alg):
    rows, optimizer = zoo.ragged_rows(31, shortest=8, longest=8), OPTIMIZERS["momentum"] | {"clip": None}
    common = {"optimizer": optimizer, "steps": 4}
    plain = run(settings_for("gpt2-dropout", rows, stages=1, **common))
    drained = {"cuts": ["transformer.h.1", "lm_head"], "checkpoint": {"every": 1}}
    for layout in ({"stages": 1}, drained):
        same_result(run(settings_for("gpt2-dropout", rows, alg=alg, **layout, **common)), plain, 1e-6)


@pytest.mark.parametrize("alg", ["stale_ws", "aggmsnag_ws_ga", "2bw", "stale"])
def test_recomputation_changes_no_bit(settings_for, saved, alg):
    runs = (
        case(settings_for, alg, agg=2, recompute=each)[0] | {"model": saved("gpt2-dropout")} for each in (False, True)
    )
    same_result(*map(run, runs), tolerance=0)


@pytest.mark.parametrize("optimizer", ["momentum", "adamw", "nadamw", "adafactor"])
def test_prediction_leaves_the_weights_the_state_and_the_gradients_alone(settings_for, monkeypatch, optimizer):
    moved = []

    def watched(real, names, rates, gradients, *rest):
        def everything():
            return real.parameters, {name: real.state_of(name) for name in real.parameters}, gradients

        before, predicted = (
            copy.deepcopy(everything()),
            prediction.predict_weights(real, names, rates, gradients, *rest),
        )
        torch.testing.assert_close(everything(), before, rtol=0, atol=0)
        moved.append(any(not torch.equal(each, real.parameters[name]) for name, each in predicted.items()))
        return predicted

    monkeypatch.setattr(asynchronous, "predict", watched)
    run(case(settings_for, "aggmsnag", optimizer=optimizer)[0])
    assert any(moved)


def test_msnag_is_stale_under_sgd_with_no_momentum_and_no_decay(settings_for):
    plain = {"optimizer": {"name": "sgd", "lr": 0.3}}
    same_result(*(run(case(settings_for, alg, agg=1)[0] | plain) for alg in ("msnag", "stale")), tolerance=0)


def test_a_stash_matters_under_prediction(settings_for):
    assert distance(*(run(case(settings_for, alg, agg=1)[0]) for alg in ("msnag", "msnag_ws"))) > 1e-4


@pytest.mark.parametrize("optimizer", ["adam", "adafactor"])
def test_a_prediction_is_never_further_off_than_a_few_steps(settings_for, optimizer):
    """Neither does a partial gradient blow Adam up, nor does Adafactor's rate compound."""
    settings, _ = case(settings_for, "aggmsnag_ws", "llama", optimizer=optimizer, steps=30, checkpoint={})
    settings["optimizer"] |= {"schedule": "constant", "weight_decay": 0}
    gaps = pd.read_parquet(run(settings).path / "stages.parquet").query("stage == 0")["gap"]
    one_step = settings["optimizer"]["lr"] * zoo.build("llama").num_parameters() ** 0.5
    assert 0 < gaps.max() < one_step


def test_the_loss_and_a_short_batch_are_weighted_as_in_sync(settings_for, rows):
    still = {"optimizer": {"lr": 0, "clip": None}, "cuts": ["model.layers.2"], "checkpoint": {"every": 9}}
    ours, plain = (run(settings_for("llama", rows, alg=alg, **still)).steps for alg in ("stale", "sync"))
    for column in ("loss", "grad_norm"):
        assert list(ours[column]) == pytest.approx(list(plain[column]), rel=1e-5)


@pytest.mark.parametrize(
    ("alg", "agg", "changes", "most"),
    [
        ("stale", 1, {}, [1, 1, 1, 1]),
        ("stale", 1, {"log_gap": True}, [4, 3, 2, 1]),
        ("stale_ws", 1, {}, [4, 3, 2, 1]),
        ("stale_ws", 2, {}, [3, 2, 2, 1]),
        ("msnag", 2, {}, [2, 2, 2, 1]),
        ("msnag_ws", 1, {}, [5, 4, 3, 1]),
        ("aggmsnag_ws", 3, {}, [5, 3, 2, 1]),
        ("stale_ga", 3, {}, [2, 2, 2, 1]),
        ("2bw", 3, {}, [2, 2, 2, 2]),
    ],
)
def test_a_stage_holds_the_versions_that_its_algorithm_needs_and_no_more(
    settings_for, tmp_path, alg, agg, changes, most
):
    """A version counts until its memory is freed, whoever holds it."""
    settings, _ = case(settings_for, alg, "llama", 4, agg, **changes, steps=6, checkpoint={"every": 6})
    settings["data"]["train"] = zoo.write_rows(tmp_path / "long.jsonl", zoo.ragged_rows(42, longest=6))
    seen, held = [{} for _ in most], [0 for _ in most]

    def watch(pipeline):
        for index, stage in enumerate(pipeline.stages):
            (bundle,), name = stage.updater.bundles, f"model.layers.{index}.mlp.up_proj.weight"
            for op, action in stage.executor._actions.items():
                stage.executor._actions[op] = counting(action, index, bundle, name)

    def counting(action, index, bundle: ParamGroup, name):
        def counted(*arguments):
            result = action(*arguments)
            for version in (bundle.current, *bundle.used.values(), *bundle.spare.values()):
                reference = StorageWeakRef(version[name].untyped_storage())
                seen[index][reference.cdata] = reference
            held[index] = max(held[index], sum(not each.expired() for each in seen[index].values()))
            return result

        return counted

    run(settings, observed(watch))
    assert held == most
    algorithm = ASYNC_ALGORITHMS[alg]
    assert most == [
        1 + algorithm.max_weight_copies(depth, agg, algorithm.keeps_forward_weights(bool(changes)))
        for depth in (3, 2, 1, 0)
    ]


@pytest.mark.parametrize(("alg", "changes"), [("stale_ws", {}), ("msnag", {"log_gap": True}), ("stale", {})])
def test_each_stage_logs_its_staleness_and_gap(settings_for, alg, changes):
    settings, rows = case(settings_for, alg, "llama", stages=4, agg=1, **changes)
    result = run(settings)
    table = pd.read_parquet(result.path / "stages.parquet").pivot(index="step", columns="stage")
    assert list(table["staleness"][0]) == [0, 1, 2, 3, 3, 0, 1]
    assert list(table["staleness"].loc[5]) == [3, 2, 1, 0]
    assert table["idle"].stack().between(0, 1).all()
    if alg == "stale":
        assert table["gap"].isna().all(axis=None)
    else:
        expected = assert_follows_replay(result, settings, rows).gaps
        assert list((table["gap"] ** 2).sum(axis=1) ** 0.5) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("alg", "optimizer"), [("aggmsnag_ws_ga", "nadamw"), ("stale_ga", "sgd"), ("2bw", "adamw")])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(settings_for, alg, optimizer):
    def fail_after_the_checkpoint(pipeline):
        worker = pipeline.stages[0].executor
        stretches = iter([worker.run, lambda *_: 1 / 0])
        worker.run = lambda *arguments: next(stretches)(*arguments)

    whole, settings = (case(settings_for, alg, agg=1, optimizer=optimizer)[0] for _ in range(2))
    with pytest.raises(ZeroDivisionError):
        run(settings, observed(fail_after_the_checkpoint))
    same_result(run(settings), run(whole), tolerance=0)


def test_nothing_is_left_over_once_the_pipeline_has_drained(settings_for):
    pipeline = LocalPipeline()
    run(case(settings_for, "aggmsnag_ws_ga", stages=3)[0], pipeline)
    for stage in pipeline.stages:
        assert not any(bundle.used or bundle.spare or bundle.sums or bundle.apart for bundle in stage.updater.bundles)
        assert not (stage.updater._loans or stage.updater._tallies or stage.executor.backlog._by_weight)
