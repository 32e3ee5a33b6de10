"""`raypipe data --show` prints examples with what is learnt marked, and a run logs one."""

import os
import re

import pytest

from raypipe.api import describe_data
from raypipe.console.log_capture import LogCapture
from tests import samples, zoo
from tests.commands import finish, start, write_config
from tests.harness import prepared_of

CHAT = {"messages": [{"role": "user", "content": "Sky?\x1b[2J"}, {"role": "assistant", "content": "Blue."}]}
SHOWN = "<s>user\n  Sky?\\x1b[2J</s><s>assistant\n  {}⟦Blue.</s>⟧{}"


@pytest.fixture
def settings(tiny, tmp_path):
    data = {"train": zoo.write_rows(tmp_path / "rows.jsonl", [CHAT] * 3)}
    return {"model": tiny("causal_lm", "llama"), "task": "causal_lm", "data": data}


def test_the_marks_are_in_plain_text_and_colour_and_the_users_text_stays_text(settings):
    assert describe_data(settings, show=2).count(SHOWN.format("", "")) == 2
    assert describe_data(settings, show=9, colour=True).count(SHOWN.format("\x1b[32m", "\x1b[0m")) == 3
    assert "⟦" not in describe_data(settings)


@pytest.mark.extended
def test_the_command_uses_no_colour_in_a_pipe_and_prints_in_any_encoding(settings, tmp_path):
    output = finish(start("data", write_config(tmp_path / "run.yaml", settings), "--show", 1))
    assert SHOWN.format("", "") in output
    assert "\x1b" not in output
    in_ascii = start("data", tmp_path / "run.yaml", "--show", 1, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "\\u27e6Blue.</s>\\u27e7" in finish(in_ascii)


def test_a_run_logs_one_example(settings, tmp_path):
    with LogCapture() as log_capture:
        log_capture.capture()
        prepared_of(settings)
        log_capture.write_to(tmp_path / "log")
    assert (tmp_path / "log").read_text(encoding="utf-8").count(SHOWN.format("", "")) == 1


@pytest.mark.sampled(3)
@pytest.mark.parametrize("task", [task for task in samples.KINDS if task != "image_classification"])
def test_every_task_marks_its_labels(tiny, tmp_path, task):
    (record,) = samples.records(task, 1)
    settings = {"model": tiny(task), "task": task, "data": {"train": zoo.write_rows(tmp_path / "a.jsonl", [record])}}
    shown = describe_data(settings, show=1).partition("⟧:\n")[2]
    learnt = [re.sub(r"<.*?>", "", text).strip() for text in re.findall("⟦(.*?)⟧", shown, re.DOTALL)]
    assert any(learnt)
    if task == "regression":
        assert float(learnt[0]) == pytest.approx(record["label"], rel=1e-5)
    elif task == "span_corruption":
        assert set("".join(learnt)) <= set(record["text"])
    else:
        assert all(text in str(record) for text in learnt)
