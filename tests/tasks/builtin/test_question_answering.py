"""Question answering: the windows of a long context, the choice of an answer, and the prediction files."""

import itertools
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


def write_squad(path, answers):
    """Write a SQuAD 2.0 file with one question on `CONTEXT` for each answer. An empty answer means there is none."""
    questions = []
    for number, text in enumerate(answers):
        spans = [{"text": text, "answer_start": CONTEXT.index(text)}] if text else []
        questions.append({"id": f"q{number}", "question": "which?", "answers": spans, "is_impossible": not text})
    paragraph = {"context": CONTEXT, "qas": questions}
    path.write_text(json.dumps({"version": "v2.0", "data": [{"title": "Words", "paragraphs": [paragraph]}]}))
    return str(path)


def tokenize_into_windows():
    """Let the tokenizer itself cut the context, with the length and the overlap that `settings` has."""
    options = {"truncation": "only_second", "max_length": 60, "stride": 16, "return_overflowing_tokens": True}
    return samples.tokenizer("bert")("which?", CONTEXT, **options)


@pytest.fixture
def settings(tiny, tmp_path):
    path = write_squad(tmp_path / "dev.json", ["word0", "word14 word15", "word29", ""])
    data = {"train": path, "eval": path, "max_length": 60}
    return {"model": tiny(TASK), "task": TASK, "data": data, "doc_stride": 16, "out": tmp_path / "run"}


def test_windows_are_the_tokenizers_own_and_their_labels_mark_the_answer(settings):
    table = job_of(settings).train
    examples = [table.read_example(index, ["input_ids", "labels"]) for index in range(len(table))]
    windows = tokenize_into_windows().input_ids
    assert len(windows) > 3
    assert [example["input_ids"].tolist() for example in examples] == windows * 4
    for number, answer in enumerate(["word0", "word14 word15", "word29", "<s>"]):
        marked_texts = set()
        for example in examples[number * len(windows) : (number + 1) * len(windows)]:
            start, end = example["labels"]
            marked_texts.add(samples.tokenizer("bert").decode(example["input_ids"][start : end + 1]).strip())
        assert marked_texts == {answer, "<s>"}


def test_logits_that_point_at_the_labels_score_100(settings):
    job = job_of(settings)
    examples = job.evals["eval"]
    logits = {}
    for index, start_and_end in enumerate(examples.take("labels", range(len(examples)))):
        logits[index] = 9 * np.eye(examples.lengths[index])[start_and_end]
    metrics, files = job.task.compute_scores(examples, EvalOutput(outputs=logits), None)
    assert files[".json"] == {"q0": "word0", "q1": "word14 word15", "q2": "word29", "q3": ""}
    assert {metrics[name] for name in ("em", "f1", "has_answer_em", "no_answer_f1", "best_f1")} == {100}


def test_the_answer_is_the_best_span_of_any_window_and_the_files_agree(settings):
    result = evaluate(settings | {"n_best": 60, "max_answer_length": 4, "null_threshold": 1e6})
    model = reference.AUTO[TASK].from_pretrained(settings["model"])
    scored_spans = []
    null_scores = []
    for window in tokenize_into_windows().encodings:
        output = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        start_logits = output.start_logits[0].tolist()
        end_logits = output.end_logits[0].tolist()
        context_positions = [position for position, side in enumerate(window.sequence_ids) if side == 1]
        for start, end in itertools.product(context_positions, repeat=2):
            text = CONTEXT[window.offsets[start][0] : window.offsets[end][1]].strip()
            if 0 <= end - start < 4 and text:
                scored_spans.append((start_logits[start] + end_logits[end], text))
        null_scores.append(start_logits[0] + end_logits[0])
    best_score, best_text = max(scored_spans)

    assert predictions(result, ".json")["q0"] == best_text
    assert predictions(result, ".null_odds.json")["q0"] == pytest.approx(min(null_scores) - best_score, abs=1e-5)
    assert sum(span["probability"] for span in predictions(result, ".nbest.json")["q0"]) == pytest.approx(1)
    rescored = raypipe.score(result.path / "predictions/step-0/eval.json", settings["data"]["eval"])
    assert rescored == {name: result.metrics[name] for name in rescored}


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
        examples = job_of(settings | {"data": settings["data"] | {"train": data, "eval": None}}).train
        return [label.tolist() for label in examples.take("labels", range(len(examples)))]

    flat = [{"question": "which?", "context": CONTEXT} | answer]
    assert labels(flat) == labels(write_squad(tmp_path / "one.json", ["word14"]))


def test_an_answer_that_is_not_in_its_context_is_refused(settings):
    rows = [{"question": "which?", "context": CONTEXT, "answer": "Paris"}]
    with pytest.raises(ConfigError, match="row 1: the answer 'Paris' is not in the context"):
        job_of(settings | {"data": {"train": rows}})
