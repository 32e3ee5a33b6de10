"""Each asynchronous algorithm gives what its definition gives. tests/runtime does the same on real actors."""

import copy

import pandas as pd
import peft
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from raypipe.engine import asynchronous
from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.optim import delay_compensation
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS
from tests import reference, zoo
from tests.async_cases import OPTIMIZERS, REPLAY_OPTIONS, assert_follows_replay, case
from tests.harness import assert_same_weights, observed, run, weights
from tests.replay import Replay


def assert_same_result(first, second, tolerance):
    assert_same_weights(first.path / "model", weights(second.path / "model"), tolerance)


def max_weight_difference(first, second):
    first_weights = weights(first.path / "model")
    second_weights = weights(second.path / "model")
    return max((first_weights[name] - second_weights[name]).abs().max() for name in first_weights)


def run_case(settings_for, *arguments, **changes):
    settings, _ = case(settings_for, *arguments, **changes)
    return run(settings)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("alg", ["msnag", "aggmsnag_ws_ga"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_follows_the_definition(settings_for, monkeypatch, optimizer, alg):
    monkeypatch.setattr(delay_compensation, "PREDICTION_CHUNK_BYTES", 5000)
    settings, rows = case(settings_for, alg, "llama", stages=4, agg=2, optimizer=optimizer)
    assert_follows_replay(run(settings), settings, rows)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("alg", ["stale", "stale_ws", "aggmsnag_ws_ga", "2bw"])
def test_replicas_follow_the_definition(settings_for, alg):
    settings, rows = case(settings_for, alg, agg=2, replicas=2)
    assert_follows_replay(run(settings), settings, rows)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("alg", ["stale", "aggmsnag_ws_ga"])
def test_adapters_follow_the_definition_and_frozen_ties_may_be_on_two_stages(settings_for, alg):
    cuts = {"cuts": ["transformer.h.0", "transformer.h.2"], "placement": [0, 1, 2]}
    settings, rows = case(settings_for, alg, stages=3, agg=1, lora={"r": 2}, **cuts)
    start = run(settings | {"steps": 0, "out": f"{settings['out']}-start"}).path / "adapter"

    def adapt(model):
        return peft.PeftModel.from_pretrained(model, start, is_trainable=True)

    expected = Replay(settings, rows, prepare=adapt, **REPLAY_OPTIONS[alg])
    assert_same_weights(run(settings).path / "model", expected.model.merge_and_unload().state_dict())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("alg", ["stale", "aggmsnag_ga"])
def test_frozen_layers_and_an_evaluation_between_stretches_follow_the_definition(settings_for, tmp_path, alg):
    frozen = ["transformer.h.0", "transformer.h.1"]
    settings, rows = case(settings_for, alg, stages=3, agg=2, freeze=frozen)
    settings["data"]["eval"] = zoo.write_rows(tmp_path / "eval.jsonl", rows[:3])

    def freeze(model):
        for name in frozen:
            model.get_submodule(name).requires_grad_(False)
        return model

    expected = Replay(settings, rows, prepare=freeze, **REPLAY_OPTIONS[alg]).model
    result = run(settings | {"checkpoint": {"every": 7}, "eval_every": 5})
    assert_same_weights(result.path / "model", expected.state_dict())
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected, rows[:3]), rel=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("alg", ["stale", "msnag_ws"])
def test_bf16_stays_nearer_to_its_own_algorithm_than_to_sync(settings_for, alg):
    bf16 = run_case(settings_for, alg, "llama", stages=4, agg=1, precision="bf16")
    fp32 = run_case(settings_for, alg, "llama", stages=4, agg=1, precision="fp32")
    sync = run_case(settings_for, "sync", "llama", stages=4, agg=1)
    assert 0 < max_weight_difference(bf16, fp32) < max_weight_difference(bf16, sync) / 3


def test_the_aliases_name_their_algorithms():
    aliases = {
        "pipedream": "stale_ws",
        "ws": "stale_ws",
        "wp": "msnag",
        "ga": "stale_ga",
        "pipedream_ga": "stale_ws_ga",
    }
    assert all(ASYNC_ALGORITHMS[alias] == ASYNC_ALGORITHMS[name] for alias, name in aliases.items())
    assert set(ASYNC_ALGORITHMS.values()) == {ASYNC_ALGORITHMS[name] for name in REPLAY_OPTIONS}
    assert len(set(ASYNC_ALGORITHMS.values())) == len(REPLAY_OPTIONS)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("alg", [name for name in REPLAY_OPTIONS if name != "2bw"])
def test_with_one_segment_or_drained_at_each_step_it_is_sync(settings_for, alg):
    rows = zoo.ragged_rows(31, shortest=8, longest=8)
    common = {"optimizer": OPTIMIZERS["momentum"] | {"clip": None}, "steps": 4}
    sync = run(settings_for("gpt2-dropout", rows, stages=1, **common))
    drained = {"cuts": ["transformer.h.1", "lm_head"], "checkpoint": {"every": 1}}
    for layout in ({"stages": 1}, drained):
        assert_same_result(run(settings_for("gpt2-dropout", rows, alg=alg, **layout, **common)), sync, 1e-6)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("alg", ["stale_ws", "aggmsnag_ws_ga", "2bw", "stale"])
def test_recomputation_changes_no_bit(settings_for, saved, alg):
    results = []
    for recompute in (False, True):
        settings, _ = case(settings_for, alg, agg=2, recompute=recompute)
        results.append(run(settings | {"model": saved("gpt2-dropout")}))
    assert_same_result(*results, tolerance=0)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("optimizer", ["momentum", "adamw", "nadamw", "adafactor"])
def test_prediction_leaves_the_weights_the_state_and_the_gradients_alone(settings_for, monkeypatch, optimizer):
    moved = []

    def predict_and_check(real, names, lrs, gradients, *rest):
        def get_everything():
            return real.parameters, {name: real.get_state(name) for name in real.parameters}, gradients

        before = copy.deepcopy(get_everything())
        predicted = delay_compensation.predict_weights(real, names, lrs, gradients, *rest)
        torch.testing.assert_close(get_everything(), before, rtol=0, atol=0)
        moved.append(any(not torch.equal(weight, real.parameters[name]) for name, weight in predicted.items()))
        return predicted

    monkeypatch.setattr(asynchronous, "predict_weights", predict_and_check)
    run_case(settings_for, "aggmsnag", optimizer=optimizer)
    assert any(moved)


def test_msnag_is_stale_under_sgd_with_no_momentum_and_no_decay(settings_for):
    results = []
    for alg in ("msnag", "stale"):
        settings, _ = case(settings_for, alg, agg=1)
        results.append(run(settings | {"optimizer": {"name": "sgd", "lr": 0.3}}))
    assert_same_result(*results, tolerance=0)


def test_a_stash_matters_under_prediction(settings_for):
    recomputed = run_case(settings_for, "msnag", agg=1)
    stashed = run_case(settings_for, "msnag_ws", agg=1)
    assert max_weight_difference(recomputed, stashed) > 1e-4


@pytest.mark.sampled(2)
@pytest.mark.parametrize("optimizer", ["adam", "adafactor"])
def test_a_prediction_is_never_further_off_than_a_few_steps(settings_for, optimizer):
    """Neither does a partial gradient blow Adam up, nor does Adafactor's learning rate compound."""
    settings, _ = case(settings_for, "aggmsnag_ws", "llama", optimizer=optimizer, steps=30, checkpoint={})
    settings["optimizer"] |= {"schedule": "constant", "weight_decay": 0}
    gaps = pd.read_parquet(run(settings).path / "stages.parquet").query("stage == 0")["gap"]
    one_step = settings["optimizer"]["lr"] * zoo.build("llama").num_parameters() ** 0.5
    assert 0 < gaps.max() < one_step


def test_the_loss_and_a_short_batch_are_weighted_as_in_sync(settings_for, rows):
    no_updates = {"optimizer": {"lr": 0, "clip": None}, "cuts": ["model.layers.2"], "checkpoint": {"every": 9}}
    stale = run(settings_for("llama", rows, alg="stale", **no_updates)).steps
    sync = run(settings_for("llama", rows, alg="sync", **no_updates)).steps
    for column in ("loss", "grad_norm"):
        assert list(stale[column]) == pytest.approx(list(sync[column]), rel=1e-5)


# The max number of versions on each of four stages, which follows from the algorithm's definition: the current one, and
# each distinct version that the micro-batches in flight keep. The test also checks it against the planner's formula.
@pytest.mark.parametrize(
    ("alg", "agg", "changes", "max_versions"),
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
    settings_for, tmp_path, alg, agg, changes, max_versions
):
    """A version counts until its memory is freed, whoever holds it."""
    settings, _ = case(settings_for, alg, "llama", 4, agg, **changes, steps=6, checkpoint={"every": 6})
    settings["data"]["train"] = zoo.write_rows(tmp_path / "long.jsonl", zoo.ragged_rows(42, longest=6))
    storages = [{} for _ in max_versions]
    peaks = [0 for _ in max_versions]

    def watch(pipeline):
        for stage in pipeline.stages:
            for op, handler in stage.executor._handlers.items():
                stage.executor._handlers[op] = count_versions_after(handler, stage)

    def count_versions_after(handler, stage):
        (group,) = stage.updater.param_groups
        name = f"model.layers.{stage.index}.mlp.up_proj.weight"

        def handle_and_count(*arguments):
            outputs = handler(*arguments)
            for version in (group.current_weights, *group.stashed_weights.values(), *group.upcoming_weights.values()):
                storage = StorageWeakRef(version[name].untyped_storage())
                storages[stage.index][storage.cdata] = storage
            alive = sum(not storage.expired() for storage in storages[stage.index].values())
            peaks[stage.index] = max(peaks[stage.index], alive)
            return outputs

        return handle_and_count

    run(settings, observed(watch))
    assert peaks == max_versions
    algorithm = ASYNC_ALGORITHMS[alg]
    is_kept = algorithm.keeps_forward_weights(changes.get("log_gap", False))
    assert max_versions == [1 + algorithm.max_weight_copies(depth, agg, is_kept) for depth in (3, 2, 1, 0)]


@pytest.mark.parametrize(("alg", "changes"), [("stale_ws", {}), ("msnag", {"log_gap": True}), ("stale", {})])
def test_each_stage_logs_its_staleness_and_gap(settings_for, alg, changes):
    settings, rows = case(settings_for, alg, "llama", stages=4, agg=1, **changes)
    result = run(settings)
    table = pd.read_parquet(result.path / "stages.parquet").pivot(index="step", columns="stage")
    # With agg=1, staleness is the number of later segments, or of steps since the pipeline was empty if that is less.
    assert list(table["staleness"][0]) == [0, 1, 2, 3, 3, 0, 1]
    assert list(table["staleness"].loc[5]) == [3, 2, 1, 0]
    assert table["idle"].stack().between(0, 1).all()
    if alg == "stale":
        assert table["gap"].isna().all(axis=None)
    else:
        expected = assert_follows_replay(result, settings, rows).gaps
        assert list((table["gap"] ** 2).sum(axis=1) ** 0.5) == pytest.approx(expected, rel=1e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("alg", "optimizer"), [("aggmsnag_ws_ga", "nadamw"), ("stale_ga", "sgd"), ("2bw", "adamw")])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(settings_for, alg, optimizer):
    def fail_after_the_checkpoint(pipeline):
        executor = pipeline.stages[0].executor
        stretches = iter([executor.run, lambda *_: 1 / 0])
        executor.run = lambda *arguments: next(stretches)(*arguments)

    settings, _ = case(settings_for, alg, agg=1, optimizer=optimizer)
    with pytest.raises(ZeroDivisionError):
        run(settings, observed(fail_after_the_checkpoint))
    assert_same_result(run(settings), run_case(settings_for, alg, agg=1, optimizer=optimizer), tolerance=0)


def test_nothing_is_left_over_once_the_pipeline_has_drained(settings_for):
    pipeline = LocalPipeline()
    settings, _ = case(settings_for, "aggmsnag_ws_ga", stages=3)
    run(settings, pipeline)
    for stage in pipeline.stages:
        for group in stage.updater.param_groups:
            assert not group.stashed_weights
            assert not group.upcoming_weights
            assert not group.step_grads
            assert not group.slot_grads
        assert not stage.updater._open_versions
        assert not stage.updater._step_totals
        assert not stage.executor.grad_queue._by_weight
