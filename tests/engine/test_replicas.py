"""Replicas give the result of one pipeline, and so of one process."""

import pandas as pd
import pytest
import torch

from raypipe.engine import replicas as replicas_module
from raypipe.engine.local_pipeline import LocalPipeline
from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, observed, run, weights

ALGS = ["sync", "seq", "gpipe", "1f1b", "interleaved", "zero_bubble", "ddp"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize("alg", ALGS)
def test_every_alg_with_replicas_gives_the_plain_loop(settings_for, rows, monkeypatch, alg, replicas):
    monkeypatch.setattr(replicas_module, "BUCKET_BYTES", 5000)
    eval_rows = zoo.ragged_rows(13, seed=1)
    pipeline = LocalPipeline()
    cuts = {"cuts": ["transformer.h.2"]} if replicas == 3 else {}  # these put the tied weights on two stages
    settings = settings_for("gpt2", rows, eval_rows, alg=alg, replicas=replicas, agg=3, **cuts)
    expected = reference.train(settings, rows)
    result = run(settings, pipeline)
    assert_matches(result, expected)
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected.model, eval_rows), rel=1e-6)
    for stage in pipeline.stages:
        torch.testing.assert_close(
            stage.weights.parameters, pipeline.stages[stage.index].weights.parameters, rtol=0, atol=0
        )
    assert len(pd.read_parquet(result.path / "stages.parquet").groupby(["stage", "replica"])) == 2 * replicas


def test_with_dropout_only_the_number_of_micro_batches_in_all_matters(settings_for, rows):
    one = run(settings_for("gpt2-dropout", rows, stages=1, agg=4))
    for layout in ({"replicas": 2, "agg": 2}, {"alg": "ddp", "stages": 4, "agg": 1}):
        other = run(settings_for("gpt2-dropout", rows, **layout))
        assert_same_weights(other.path / "model", weights(one.path / "model"), tolerance=1e-6)


def test_the_first_bucket_leaves_before_the_last_gradient_is_computed(settings_for, rows, monkeypatch):
    monkeypatch.setattr(replicas_module, "BUCKET_BYTES", 5000)
    missing_grads = []

    def watch(pipeline):
        stage = pipeline.stages[0]
        group = stage.reducer._group

        class CountingGroup:
            def all_reduce(self, tensor):
                missing_grads.append(sum(weight.grad is None for weight in stage.weights.trained.values()))
                return group.all_reduce(tensor)

        stage.reducer._group = CountingGroup()

    run(settings_for("llama", rows, alg="ddp", agg=1, steps=1), observed(watch))
    assert missing_grads[0] > 20
    assert missing_grads[-1] == 0


def test_a_run_resumes_with_another_number_of_replicas(settings_for, rows):
    settings = settings_for("gpt2", rows, optimizer={"name": "adamw", "lr": 0.01, "eps": 1e-4}, replicas=2)
    run(settings | {"steps": 2})
    assert_matches(run(settings | {"replicas": 3, "stages": 1}), reference.train(settings, rows))
