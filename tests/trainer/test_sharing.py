"""Trials on shared stages give what they give alone, whatever runs beside them."""

import itertools
import json
import weakref
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

from raypipe import RunError
from raypipe.checkpoint import export
from raypipe.checkpoint.exported_tensors import ExportedStage
from raypipe.engine.passes import SegmentRunner
from raypipe.engine.shared_stage import SharedStage
from raypipe.errors import StageDiedError, StageMemoryError
from raypipe.models.hub import HubSource
from raypipe.sweep.shared_trainable import UNSHARED_KEY
from raypipe.trainer import shared_pipeline
from raypipe.transports.local import LocalTransport
from tests import quantized, reference, samples, zoo
from tests.harness import predictions, run
from tests.sharing import SharedRun, assert_as_alone, assert_same_run
from tests.tasks.images.cases import case as image_case
from tests.tasks.preference.cases import case

ADAMW = {"name": "adamw", "lr": 0.01, "eps": 1e-4, "schedule": "linear"}
LORA = {"r": 2, "dropout": 0.2, "merge": False}


@pytest.fixture
def step_order(monkeypatch):
    """The trial of each step that begins on stage 0."""
    order = []
    begin_step = SharedStage.begin_step

    def record(stage, trial, index):
        if stage.trials[trial].worker == 0:
            order.append(Path(stage.trials[trial].job.config.out).name)
        begin_step(stage, trial, index)

    monkeypatch.setattr(SharedStage, "begin_step", record)
    return order


@pytest.mark.slow
def test_trials_on_chats_with_images_give_what_they_give_alone(settings_for, image_model):
    all_settings = []
    for changes in ({}, {"train_towers": True}):
        settings, _, _ = image_case(settings_for, image_model("idefics3"), lora=LORA, optimizer=ADAMW, **changes)
        all_settings.append(settings)
    SharedRun(all_settings).run()
    for settings in all_settings:
        assert_as_alone(settings)


def count_turns(order):
    return len(list(itertools.groupby(order)))


def assert_all_done(endings):
    assert all(isinstance(ending, dict) and ending.get("finished") for ending in endings.values()), endings


@pytest.mark.extended
def test_unlike_trials_join_and_leave_on_one_copy_of_the_model(settings_for, rows, tmp_path, step_order, monkeypatch):
    other_rows = zoo.write_rows(tmp_path / "other.jsonl", zoo.ragged_rows(17, seed=3))
    trials = [
        settings_for("llama-dropout", rows, rows[:7], lora=LORA, optimizer=ADAMW, steps=16, eval_every=6),
        settings_for("llama-dropout", rows, lora={"r": 4, "alpha": 3, "targets": ["v_proj"]}, batch=3, agg=1, seed=1),
        settings_for("llama-dropout", rows, lora=LORA | {"dora": True}, agg=None, alg="gpipe", steps=9),
        settings_for("llama-dropout", rows, lora=LORA, data={"train": other_rows}, checkpoint={"every": 2}, steps=7),
    ]
    shared = SharedRun(trials)
    wanted_names, storages, counts = [], set(), []
    optimizers = weakref.WeakSet()
    load = HubSource.load
    monkeypatch.setattr(
        HubSource, "load", lambda source, wanted, seed: wanted_names.extend(wanted or ()) or load(source, wanted, seed)
    )

    def look_at_stages(pipeline):
        optimizers.update(stage.optimizer for stage in pipeline.shared_stages[1].trials.values())
        counts.append(len(optimizers))
        storages.update(stage.model.lm_head.weight.data_ptr() for stage in pipeline.shared_stages[1].trials.values())

    shared.on_exchange = look_at_stages
    assert_all_done(shared.run(parallel=3))
    assert max(counts) == 3 and len(storages) == 1 and count_turns(step_order) > 12
    assert "lm_head.weight" in wanted_names and len(wanted_names) == len(set(wanted_names))
    for settings in trials:
        assert_as_alone(settings)
        assert json.loads(Path(settings["out"], "run.json").read_text())["shared"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "changes"),
    [
        pytest.param("llama", {"frozen_precision": "nf4"}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"frozen_precision": "int8", "lora": {"r": 2}}, marks=pytest.mark.slow),
        pytest.param("gpt2-dropout", {"stages": 3, "recompute": True}, marks=pytest.mark.slow),
        ("gpt2-dropout", {"cuts": ["transformer.h.0", "transformer.h.2", "lm_head"], "recompute": "nested"}),
        ("qwen3", {"stages": 3, "lora": LORA | {"train": ["lm_head"]}}),
        ("llama-dropout", {"replicas": 2}),
        pytest.param("llama", {"alg": "ddp"}, marks=pytest.mark.slow),
        pytest.param("llama", {"stages": 1}, marks=pytest.mark.slow),
        pytest.param("llama", {"precision": "fp16", "frozen_precision": "fp16"}, marks=pytest.mark.slow),
    ],
)
def test_sharing_works_on_any_layout_and_with_any_weights(settings_for, rows, step_order, model, changes):
    changes = {"lora": LORA, "steps": 8} | changes
    trials = [
        settings_for(model, rows, rows[:5], optimizer=ADAMW, **changes),
        settings_for(model, rows, **changes | {"lora": {"r": 3, "merge": False}, "agg": 2, "seed": 2}),
    ]
    assert_all_done(SharedRun(trials).run())
    assert count_turns(step_order) > 4
    for settings in trials:
        assert_as_alone(settings)


@pytest.mark.extended
@pytest.mark.parametrize(
    "task", ["dpo", *(pytest.param(task, marks=pytest.mark.slow) for task in ("orpo", "kto")), "reward"]
)
def test_the_preference_tasks_share_a_quantized_model(settings_for, task):
    first, _ = case(settings_for, task, lora={"r": 2, "merge": False}, frozen_precision="nf4")
    second = first | {"out": f"{first['out']}-b", "lora": LORA, "seed": 1, "agg": 2, "preference.beta": 0.5}
    assert_all_done(SharedRun([first, second]).run())
    assert_as_alone(first)
    assert_as_alone(second)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("seq2seq", {"generate": {"max_new_tokens": 4}}),
        pytest.param("classification", {"best": "eval_loss"}, marks=pytest.mark.slow),
        ("causal_lm", {"data.add_tokens": ["<|note|>"]}),
    ],
)
def test_generating_new_heads_and_new_tokens_stay_apart(tiny, tmp_path, task, changes):
    common = samples.settings(tmp_path, tiny(task), task, lora={"r": 2}, eval_every=2, steps=6, **changes)
    trials = [common | {"seed": seed, "out": str(tmp_path / f"seed{seed}")} for seed in (0, 1)]
    assert_all_done(SharedRun(trials).run())
    for settings in trials:
        alone = assert_as_alone(settings)
        if task == "seq2seq":
            assert predictions(run(settings)) == predictions(alone)


@pytest.mark.extended
@pytest.mark.parametrize("failing_segment", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_trials_that_diverge_or_raise_leave_the_others_untouched(settings_for, rows, monkeypatch, failing_segment):
    common = {"lora": LORA, "steps": 12}
    sound = settings_for("llama", rows, **common)
    diverging = settings_for("llama", rows, optimizer={"lr": 1e38, "clip": None}, **common)
    raising = settings_for("llama", rows, label_smoothing=0.25, **common)
    backward = SegmentRunner.backward
    passes = []

    def fail_in_the_third_step(runner, state, gradients):
        if runner.task.label_smoothing == 0.25 and runner.index == failing_segment:
            passes.append(state)
            if len(passes) == 10:
                raise ValueError("a fault of this trial")
        return backward(runner, state, gradients)

    monkeypatch.setattr(SegmentRunner, "backward", fail_in_the_third_step)
    shared = SharedRun([raising, diverging, sound])
    raised, diverged, done = shared.run().values()
    assert str(raised) == "a fault of this trial" and len(passes) == 10
    assert list(pd.read_parquet(Path(raising["out"], "steps.parquet"))["step"]) == [1, 2]
    assert isinstance(diverged, RunError) and "NaN or infinite" in str(diverged)
    assert done["finished"] and not done["warnings"] and len(shared.pipelines) == 1
    assert_as_alone(sound)


def lose_stages_once(shared, error):
    """Have the first stages raise `error` once some trial has a checkpoint."""

    def raise_in_time(pipeline):
        if pipeline is shared.pipelines[0] and any(shared.folder.glob("*/checkpoints/*/manifest.json")):
            raise error

    shared.on_exchange = raise_in_time


@pytest.mark.slow
def test_all_trials_go_on_from_their_checkpoints_when_a_stage_is_lost(settings_for, rows):
    common = {"lora": LORA, "steps": 12, "optimizer": ADAMW}
    trials = [settings_for("gpt2-dropout", rows, checkpoint={"every": every}, **common) for every in (3, 5, 12)]
    shared = SharedRun(trials)
    lose_stages_once(shared, StageDiedError("The process of stage 1 died.", 1))
    endings = shared.run(parallel=2)
    assert_all_done(endings)
    restarts = [warning for ending in endings.values() for warning in ending["warnings"]]
    assert restarts == ["The process of stage 1 died. Restarting from the last checkpoint (1 of 3)."] * 2
    assert len(shared.pipelines) == 2
    for settings in trials:
        assert_as_alone(settings)


@pytest.mark.extended
def test_stages_that_keep_dying_send_their_trials_on_alone(settings_for, rows):
    shared = SharedRun([settings_for("llama", rows, lora=LORA, retries=1, seed=seed) for seed in range(2)])

    def die_with_both_trials(pipeline):
        if len(pipeline.shared_stages[0].trials) == 2:
            raise StageDiedError("The process of stage 0 died.")

    shared.on_exchange = die_with_both_trials
    assert all("have had their 1 retries" in ending[UNSHARED_KEY] for ending in shared.run().values())


@pytest.mark.extended
def test_a_failed_receive_ends_the_sharing_and_is_not_repeated(settings_for, rows, monkeypatch):
    shared = SharedRun([settings_for("llama", rows, lora=LORA, seed=seed) for seed in range(2)])
    receive, calls = LocalTransport.receive, itertools.count()

    def fail_once_after_posting(transport, peer):
        transfer = receive(transport, peer)
        if next(calls) == 5:
            raise MemoryError("no room for a message")
        return transfer

    monkeypatch.setattr(LocalTransport, "receive", fail_once_after_posting)
    assert [ending[UNSHARED_KEY] for ending in shared.run().values()] == ["no room for a message"] * 2


@pytest.mark.extended
def test_a_trial_that_leaves_during_its_evaluation_stays_on_the_stages_until_that_ends(settings_for, rows, monkeypatch):
    leaving = settings_for("llama", rows, rows, lora=LORA, steps=1)
    staying = settings_for("llama", rows, lora=LORA, steps=12, checkpoint={"every": 1})
    shared = SharedRun([leaving, staying])
    exchange = SharedStage.exchange
    held_back = {}

    def hold_back_from_the_evaluation_on(stage, program, calls):
        """The stages lag, as if busy with a long call, until the trial has ended."""
        if "Stage.evaluate" in repr(program) or stage in held_back:
            shared.runs.request_stop("run-0")
            program = held_back[stage] = held_back.get(stage, []) + program
            assert "remove_trial" not in repr(calls)
            program = held_back.pop(stage) if "remove_trial" in repr(program) else []
        return exchange(stage, program, calls)

    monkeypatch.setattr(SharedStage, "exchange", hold_back_from_the_evaluation_on)
    monkeypatch.setattr(shared_pipeline, "_PARTS_AHEAD", 10**6)
    left, stayed = shared.run().values()
    assert isinstance(left, KeyboardInterrupt) and stayed["finished"]
    assert_as_alone(staying)


@pytest.mark.extended
def test_a_trial_merges_its_adapter_while_no_other_holds_activations(settings_for, rows, monkeypatch):
    merging = settings_for("llama", rows, lora=LORA | {"merge": True}, steps=3)
    others = [settings_for("llama", rows, lora=LORA, steps=20, seed=seed) for seed in (1, 2)]
    shared = SharedRun([merging, *others])
    open_steps = []

    def note_open_steps(weights, *arguments):
        stretches = shared.pipelines[0].shared_stages[weights.stage]._stretches
        open_steps.append(sum(len(stretch.begun) for stretch in stretches.values()))
        return ExportedStage(weights, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(export, "ExportedStage", note_open_steps)
        assert_all_done(shared.run())
    assert open_steps == [0, 0]
    folders = Path(merging["out"]), assert_as_alone(merging).path
    weights, expected = (AutoModelForCausalLM.from_pretrained(path / "model").state_dict() for path in folders)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


@pytest.mark.extended
def test_trials_go_on_alone_when_the_shared_stages_run_out_of_memory(settings_for, rows):
    trials = [settings_for("llama", rows, lora=LORA, steps=12, checkpoint={"every": 3}, seed=seed) for seed in range(3)]
    shared = SharedRun(trials)
    assert len(shared.group.workloads) == 1
    lose_stages_once(shared, StageMemoryError("Stage 0 ran out of memory.", 0))
    endings = shared.run(parallel=2)
    assert [ending[UNSHARED_KEY] for ending in endings.values()] == ["Stage 0 ran out of memory."] * 3
    for settings in trials:
        assert_same_run(run(settings).path, run(settings | {"out": f"{settings['out']}-alone"}).path)


@pytest.mark.extended
def test_a_timed_checkpoint_ends_one_trials_stretch_and_changes_nothing(settings_for, rows):
    common = {"lora": LORA, "steps": 100, "batch": 2, "agg": 2}
    timed = settings_for("gpt2-dropout", rows, checkpoint={"minutes": 1e-6, "every": 1000, "keep": "all"}, **common)
    other = settings_for("gpt2-dropout", rows, checkpoint={"every": 1000, "keep": "all"}, **common)
    assert_all_done(SharedRun([timed, other]).run())
    counts = [len(list(Path(settings["out"]).glob("checkpoints/*/manifest.json"))) for settings in (timed, other)]
    assert counts[0] > counts[1] == 1
    assert_same_run(timed["out"], other["out"], tolerance=0)


@pytest.mark.extended
def test_shared_trials_give_the_adapters_of_a_plain_loop_with_peft(settings_for, rows):
    trials = [
        settings_for("llama", rows, lora={"r": 2}, optimizer=ADAMW),
        settings_for("llama", rows, lora={"r": 3, "targets": ["q_proj"]}, batch=7, agg=2, steps=6),
    ]
    assert_all_done(SharedRun(trials).run())
    for settings in trials:
        untrained = run(settings | {"steps": 0, "out": f"{settings['out']}-start"}).path / "adapter"
        expected = reference.train(settings, rows, prepare=partial(quantized.with_adapter, folder=untrained))
        result = run(settings)  # which only reads the finished run
        quantized.assert_same_adapter(result, expected.model)
        assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=1e-5)
