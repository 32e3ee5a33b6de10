"""What TensorBoard reads from a run folder."""

import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.harness import evaluate_run, run


def scalars(folder, tag):
    return [(each.step, pytest.approx(each.value)) for each in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def test_tensorboard_has_each_step_once_after_a_resume_and_the_scores_of_checkpoints_apart(settings_for, rows):
    settings = settings_for("gpt2", rows, rows, checkpoint={"every": 2, "keep": "all"}, eval_every=2)
    out = run(settings).path
    for step in (4, 5):
        shutil.rmtree(out / f"checkpoints/step-{step}")
    result, board = run(settings), out / "tensorboard"
    assert len(list(board.iterdir())) == 2
    assert list(enumerate(result.steps["loss"], start=1)) == scalars(board, "train/loss")
    assert len(scalars(board, "grad_norm/stage_1")) == 5
    evaluate_run(out, every=True)
    for folder in (board, *board.glob("checkpoints-*/")):
        assert list(zip(result.evals["step"], result.evals["ppl"], strict=True)) == scalars(folder, "eval/ppl")
    assert folder != board
