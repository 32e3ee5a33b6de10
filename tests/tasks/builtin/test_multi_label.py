"""A multi-label model predicts what transformers does with it, and is scored by the usual formulas."""

import datasets
import numpy as np
import pytest
import transformers

import raypipe
from raypipe import ConfigError
from tests import reference, samples
from tests.harness import RecordingDisplay, assert_matches, evaluate_run, job_of, predictions, prepared_of, run
from tests.tasks.test_predict import answers, local_stages, predict  # noqa: F401

TASK = "multi_label"


def rows_with(*cells, column="labels"):
    return [{"text": "so", column: cell} for cell in cells]


def names_and_indices(settings):
    job = job_of(settings)
    indices = [labels.tolist() for labels in job.train.take("labels", range(len(job.train)))]
    return list(job.model.config.id2label.values()), indices


def f1(predicted, actual, axis=None):
    true_positives = (predicted & actual).sum(axis)
    return 100 * np.mean(2 * true_positives / np.maximum(predicted.sum(axis) + actual.sum(axis), 1))


@pytest.mark.extended
@pytest.mark.parametrize(("kind", "lora"), [("bert", False), ("llama", True)])
def test_the_export_gives_the_same_labels_in_the_pipeline_of_transformers(tiny, tmp_path, kind, lora):
    base = tiny("masked_lm" if kind == "bert" else "causal_lm", kind, initializer_range=0.5)
    result = run(samples.settings(tmp_path, base, TASK, lora=lora, best="f1_macro"))
    classifier = transformers.pipeline("text-classification", str(result.path / "model"), top_k=None)
    assert classifier.model.config.problem_type == "multi_label_classification"
    records = samples.records(TASK, 13, seed=1)
    scores = [{entry["label"]: entry["score"] for entry in row} for row in classifier([row["text"] for row in records])]
    probabilities = np.array([[row[name] for name in samples.CLASSES] for row in scores])
    actual = np.array([[name in row["labels"].split(",") for name in samples.CLASSES] for row in records])

    def assert_scores(metrics, threshold):
        predicted = probabilities > threshold
        assert 0 < predicted.mean() < 1
        assert metrics["f1"] == pytest.approx(f1(predicted, actual))
        assert metrics["f1_macro"] == pytest.approx(f1(predicted, actual, axis=0))
        assert metrics["acc"] == pytest.approx(100 * (predicted == actual).all(1).mean())

    assert_scores(result.metrics, 0.5)
    expected = [[name for name in samples.CLASSES if row[name] > 0.5] for row in scores]
    assert answers(predictions(result)) == expected
    lines = list(raypipe.predict(result.path, data=[{"text": row["text"]} for row in records], quiet=True))
    assert answers(lines) == expected
    assert [line["probabilities"] for line in lines] == [pytest.approx(row, abs=1e-5) for row in scores]
    assert_scores(evaluate_run(result.path, ["label_threshold=0.4"]).metrics, 0.4)


@pytest.mark.extended
def test_training_accuracy_is_the_share_of_rows_with_every_label_right(tiny, tmp_path):
    settings = samples.settings(tmp_path, tiny(TASK), TASK, batch=31, steps=1)
    settings["optimizer"]["lr"] = 0
    result = run(settings | {"data.eval": settings["data.train"]})
    is_right = [line["labels"] == line["prediction"] for line in predictions(result)]
    assert any(is_right) and result.steps["acc"][0] == pytest.approx(100 * np.mean(is_right))


@pytest.mark.extended
def test_every_layout_gives_the_same_examples(tiny, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(samples.CLASSES))
    labels = datasets.List(datasets.ClassLabel(names=samples.CLASSES))
    features = datasets.Features(text=datasets.Value("string"), labels=labels)
    flags = [{"text": "so", "bad": bad, "fine": fine, "good": bad} for bad, fine in [(1, 0), (0, 0), (0, 1)]]
    for changes in (
        {"data.train": rows_with(["good", "bad", "good"], [], ["fine"])},
        {"data.train": rows_with("2,0", None, 1), "data.labels": str(tmp_path / "labels.txt")},
        {"data.train": rows_with([1, 0, 1], [0, 0, 0], [0, 1, 0]), "model": tiny(TASK)},
        {"data.train": datasets.Dataset.from_list(rows_with([0, 2], [], [1]), features)},
        {"data.train": flags},
    ):
        settings = {"model": tiny("masked_lm"), "task": TASK} | changes
        assert names_and_indices(settings) == (samples.CLASSES, [[0, 2], [], [1]])


@pytest.mark.extended
def test_numbers_from_0_are_indices_even_if_one_never_occurs(tiny):
    settings = {"model": tiny("masked_lm"), "task": TASK}
    names, indices = names_and_indices(settings | {"data.train": rows_with("0,3", "1")})
    assert (len(names), indices) == (4, [[0, 3], [1]])
    assert names_and_indices(settings | {"data.train": rows_with("1,3", "1")}) == (["1", "3"], [[0, 1], [0]])


@pytest.mark.extended
def test_a_step_in_which_no_row_has_a_label_is_learnt_from(tiny, tmp_path):
    data = {"data.train": rows_with("", [], None, None, "bad"), "data.eval": rows_with("")}
    settings = samples.settings(tmp_path, tiny(TASK), TASK, batch=4, steps=1, **data)
    row = dict(samples.tokenizer("distilbert")("so")) | {"labels": [0, 0, 0]}
    assert_matches(run(settings), reference.train(settings, [row] * 4))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.eval": rows_with("bad", "bad,god")}, "row 2: the label 'god' is not one of .* Did you mean good"),
        ({"data.train": rows_with([0, 0, 1, 1])}, "row 1 has a 0 or 1 for each of 4 labels, but the model has 3"),
        ({"data.train": rows_with([-100, 2])}, "row 1: labels holds -100"),
        ({"data.train": rows_with("", None)}, "No row has a label"),
    ],
)
def test_a_mistake_is_refused(tiny, changes, message):
    with pytest.raises(ConfigError, match=message):
        job_of({"model": tiny(TASK), "task": TASK, "data.train": rows_with("bad")} | changes)


@pytest.mark.extended
def test_a_label_that_has_no_column_is_named(tiny):
    display = RecordingDisplay()
    prepared_of({"model": tiny(TASK), "task": TASK, "data.train": [{"text": "so", "bad": 1, "good": 0}]}, display)
    (warning,) = display.warnings
    assert "no column of 0 and 1 for fine" in warning


def test_classification_warns_of_labels_that_look_like_lists_and_still_trains(tiny):
    settings = {
        "model": tiny("masked_lm"),
        "task": "classification",
        "data.train": rows_with("x", "x,y", column="label"),
    }
    display = RecordingDisplay()
    assert prepared_of(settings, display).class_names == ["x", "x,y"]
    (warning,) = display.warnings
    assert "row 2" in warning and "task=multi_label" in warning

    display = RecordingDisplay()
    prepared_of(settings | {"data.labels": ["x", "x,y"]}, display)
    assert not display.warnings
    for changes in ({"data.train": rows_with(["x", "y"])}, {"data.eval": rows_with("y,x")}):
        with pytest.raises(ConfigError, match="task=multi_label"):
            job_of(settings | changes)
