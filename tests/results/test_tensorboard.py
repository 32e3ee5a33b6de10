"""What TensorBoard reads from a run folder."""

import shutil
import threading

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raypipe.io.log_files import LogFiles
from raypipe.results.tensorboard import TensorBoardLogger
from tests.harness import evaluate_run, run


def read_scalars(folder, tag):
    """Return the (step, value) pairs that TensorBoard itself reads for `tag`."""
    events = EventAccumulator(str(folder)).Reload().Scalars(tag)
    return [(event.step, pytest.approx(event.value)) for event in events]


def test_tensorboard_has_each_step_once_after_a_resume_and_the_scores_of_checkpoints_apart(settings_for, rows):
    settings = settings_for("gpt2", rows, rows, checkpoint={"every": 2, "keep": "all"}, eval_every=2)
    out = run(settings).path
    for step in (4, 5):
        shutil.rmtree(out / f"checkpoints/step-{step}")
    shutil.rmtree(out / "model")  # With its model, the run would count as finished.
    result = run(settings)
    board = out / "tensorboard"
    assert len(list(board.iterdir())) == 2
    assert list(enumerate(result.steps["loss"], start=1)) == read_scalars(board, "train/loss")
    assert len(read_scalars(board, "grad_norm/stage_1")) == 5
    evaluate_run(out, every=True)
    for folder in (board, *board.glob("checkpoints-*/")):
        assert list(zip(result.evals["step"], result.evals["ppl"], strict=True)) == read_scalars(folder, "eval/ppl")
    assert folder != board


def test_events_are_readable_at_once_and_closing_leaves_no_thread_or_open_file(tmp_path):
    threads_before = set(threading.enumerate())
    logger = TensorBoardLogger(LogFiles(tmp_path), "tensorboard", first_step=0)
    logger.add_step({"step": 1, "loss": 2.5}, [])
    assert read_scalars(tmp_path / "tensorboard", "train/loss") == [(1, 2.5)]
    assert set(threading.enumerate()) <= threads_before

    def count_open_event_files():
        return sum(file.path.startswith(str(tmp_path)) and file.mode != "r" for file in psutil.Process().open_files())

    assert count_open_event_files() == 1
    logger.close()
    assert count_open_event_files() == 0
