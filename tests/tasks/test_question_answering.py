"""Windows, answers and their files."""

import json

import numpy as np
import pytest
import torch

import raypipe
from raypipe import ConfigError
from raypipe.tasks.base import EvalOutput
from tests import reference, samples
from tests.harness import evaluate, job_of, predictions

TASK = "question_answering"
CONTEXT = " ".join(f"word{number}" for number in range(30))


def squad(path, answers):
    def question(number, text):
        found = [{"text": text, "answer_start": CONTEXT.index(text)}] if text else []
        return {"id": f"q{number}", "question": "which?", "answers": found, "is_impossible": not text}

    paragraph = {"context": CONTEXT, "qas": [question(*each) for each in enumerate(answers)]}
    path.write_text(json.dumps({"version": "v2.0", "data": [{"title": "Words", "paragraphs": [paragraph]}]}))
    return str(path)


@pytest.fixture
def settings(tiny, tmp_path):
    path = squad(tmp_path / "dev.json", ["word0", "word14 word15", "word29", ""])
    data = {"train": path, "eval": path, "max_length": 60}
    return {"model": tiny(TASK), "task": TASK, "data": data, "doc_stride": 16, "out": tmp_path / "run"}


def test_windows_are_the_tokenizers_own_and_their_labels_mark_the_answer(settings):
    rows, tokenizer = job_of(settings).train, samples.tokenizer("bert")
    options = {"truncation": "only_second", "max_length": 60, "stride": 16, "return_overflowing_tokens": True}
    windows = tokenizer("which?", CONTEXT, **options).input_ids
    found = [rows.row(index, ["input_ids", "labels"]) for index in range(len(rows))]
    assert [each["input_ids"].tolist() for each in found] == windows * 4 and len(windows) > 3
    for number, answer in enumerate(["word0", "word14 word15", "word29", "<s>"]):
        own = found[number * len(windows) :][: len(windows)]
        marked = {
            tokenizer.decode(each["input_ids"][each["labels"][0] : each["labels"][1] + 1]).strip() for each in own
        }
        assert marked == {answer, "<s>"}


def test_logits_that_point_at_the_labels_score_full_marks(settings):
    job = job_of(settings)
    rows = job.evals["eval"]
    labels = rows.take("labels", range(len(rows)))
    outputs = {index: 9 * np.eye(rows.lengths[index])[each] for index, each in enumerate(labels)}
    metrics, files = job.task.score(rows, EvalOutput(outputs=outputs), None)
    assert files[".json"] == {"q0": "word0", "q1": "word14 word15", "q2": "word29", "q3": ""}
    assert {metrics[name] for name in ("em", "f1", "has_answer_em", "no_answer_f1", "best_f1")} == {100}


def test_each_answer_is_the_best_span_of_any_window_and_the_files_agree(settings):
    result = evaluate(settings | {"n_best": 60, "max_answer_length": 4, "null_threshold": 1e6})
    model, tokenizer = reference.AUTO[TASK].from_pretrained(settings["model"]), samples.tokenizer("bert")
    options = {"truncation": "only_second", "max_length": 60, "stride": 16, "return_overflowing_tokens": True}
    spans, nulls = [], []
    for window in tokenizer("which?", CONTEXT, **options).encodings:
        output = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        inside = [at for at, side in enumerate(window.sequence_ids) if side == 1]
        pairs = ((first, last) for first in inside for last in inside if 0 <= last - first < 4)
        spans += [(starts[a] + ends[b], CONTEXT[window.offsets[a][0] : window.offsets[b][1]].strip()) for a, b in pairs]
        nulls.append(starts[0] + ends[0])
    score, text = max(each for each in spans if each[1])
    assert predictions(result, ".json")["q0"] == text
    assert predictions(result, ".null_odds.json")["q0"] == pytest.approx(min(nulls) - score, abs=1e-5)
    assert sum(each["probability"] for each in predictions(result, ".nbest.json")["q0"]) == pytest.approx(1)
    marked = raypipe.score(result.path / "predictions/step-0/eval.json", settings["data"]["eval"])
    assert marked == {name: result.metrics[name] for name in marked}


@pytest.mark.parametrize(
    "answer",
    [
        {"answers": {"text": ["word14"], "answer_start": [CONTEXT.index("word14")]}},
        {"answers": "{'text': ['word14'], 'answer_start': [3]}"},
        {"answers": [{"text": "word14"}]},
        {"answers": ["word14", "word2"]},
        {"Answer": " Word14", "answer_start": "88"},
    ],
)
def test_flat_rows_give_the_examples_of_nested_ones(settings, tmp_path, answer):
    def labels(data):
        rows = job_of(settings | {"data": settings["data"] | {"train": data, "eval": None}}).train
        return [each.tolist() for each in rows.take("labels", range(len(rows)))]

    flat = [{"question": "which?", "context": CONTEXT} | answer]
    assert labels(flat) == labels(squad(tmp_path / "one.json", ["word14"]))


def test_an_answer_that_is_not_in_its_context_is_refused(settings):
    rows = [{"question": "which?", "context": CONTEXT, "answer": "Paris"}]
    with pytest.raises(ConfigError, match="row 1: the answer 'Paris' is not in the context"):
        job_of(settings | {"data": {"train": rows}})
