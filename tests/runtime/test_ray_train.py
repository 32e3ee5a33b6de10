"""`raypipe.train_loop` in a `TorchTrainer`."""

from pathlib import Path

import pytest
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import raypipe
from tests import reference
from tests.harness import assert_same_weights


@pytest.mark.extended
def test_ray_trains_workers_are_stages_and_it_gets_their_metrics_and_checkpoints(cluster, settings_for, rows, tmp_path):
    settings = settings_for("gpt2", rows, rows, steps=4, eval_every=2, checkpoint={"every": 2}, out=None)
    result = TorchTrainer(
        raypipe.train_loop,
        train_loop_config=settings,
        scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.25}),
        run_config=RunConfig(name="train", storage_path=str(tmp_path)),
    ).fit()
    expected = reference.train(settings, rows).model
    assert list(result.metrics_dataframe["step"]) == [2, 4]
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected, rows), rel=1e-5)
    assert_same_weights(Path(result.checkpoint.path, "model"), expected.state_dict())
    first_checkpoint, _ = result.best_checkpoints[0]
    earlier = raypipe.export(first_checkpoint.path, tmp_path / "earlier", quiet=True)
    assert_same_weights(earlier, reference.train(settings | {"steps": 2}, rows).model.state_dict())
