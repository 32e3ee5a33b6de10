"""However the labels are written and ordered, there is one mapping to classes, and it is saved with the model."""

import datasets
import pytest
import transformers

from raypipe import ConfigError
from tests import samples
from tests.harness import evaluate, job_of, predictions, run


@pytest.fixture
def settings(tiny):
    """Make settings for rows with the given labels. `head` names the model's classes, if it is to have a head."""

    def rows_with(labels):
        return labels and [{"text": "so", "label": label} for label in labels]

    def make(labels, eval_labels=None, head=None, **changes):
        model = tiny("classification", id2label=head) if head else tiny("masked_lm")
        data = {"data.train": rows_with(labels), "data.eval": rows_with(eval_labels)}
        return {"model": model, "task": "classification", "batch": 4, "steps": 1} | data | changes

    return make


def classes_and_indices(settings):
    """Return the model's class names, followed by each split's labels as indices."""
    job = job_of(settings)
    indices = []
    for examples in (job.train, *job.evals.values()):
        indices.append([int(label[0]) for label in examples.take("labels", range(len(examples)))])
    return list(job.model.config.id2label.values()), *indices


def data_set_with_classes(*names):
    """Return a `datasets.Dataset` that lists these classes, and has one row of each."""
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=list(names)))
    columns = {"text": list("abc")[: len(names)], "label": list(range(len(names)))}
    return datasets.Dataset.from_dict(columns, features)


@pytest.mark.parametrize(
    ("labels", "head", "changes", "names", "indices"),
    [
        (["pos", " neg ", "pos"], None, {}, ["neg", "pos"], [1, 0, 1]),
        (["neg", "pos"], ("POS", "MIXED", "NEG"), {}, ["POS", "MIXED", "NEG"], [2, 0]),
        (["spam", "ham"], ("POS", "NEG"), {}, ["ham", "spam"], [1, 0]),
        ([1, "0", 1.0, "1.0", True], ("POS", "NEG"), {}, ["POS", "NEG"], [1, 0, 1, 1, 1]),
        ([2, 0, 1], None, {}, ["LABEL_0", "LABEL_1", "LABEL_2"], [2, 0, 1]),
        ([2, 0], None, {"num_labels": 3}, ["LABEL_0", "LABEL_1", "LABEL_2"], [2, 0]),
        ([2, 1], None, {}, ["1", "2"], [1, 0]),
        ([1, -1], None, {}, ["-1", "1"], [1, 0]),
        ([5, 1], ("1", "5"), {}, ["1", "5"], [1, 0]),
        (["007", "NA", "null"], None, {}, ["007", "NA", "null"], [0, 1, 2]),
        (["b", "a"], None, {"data.labels": ["c", "b", "a"]}, ["c", "b", "a"], [1, 2]),
        (["a", "", None, "b"], None, {}, ["a", "b"], [0, 1]),
    ],
)
def test_the_classes_are_the_models_if_they_fit_and_else_the_datas(settings, labels, head, changes, names, indices):
    assert classes_and_indices(settings(labels, head=head, **changes)) == (names, indices)


def test_another_order_in_the_evaluation_file_changes_nothing_and_the_names_are_exported(settings, tmp_path):
    config = settings(["spam", "ham", "eggs"], ["eggs", "spam"], out=tmp_path / "run")
    assert classes_and_indices(config) == (["eggs", "ham", "spam"], [2, 1, 0], [0, 2])
    result = run(config)
    exported = transformers.AutoConfig.from_pretrained(result.path / "model")
    assert exported.id2label == {0: "eggs", 1: "ham", 2: "spam"}
    assert exported.label2id["spam"] == 2
    assert [line["label"] for line in predictions(result)] == ["eggs", "spam"]


@pytest.mark.parametrize("as_file", [False, True])
def test_a_data_sets_own_class_names_are_matched_by_name(settings, tmp_path, as_file):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["pos", "neg"]))
    rows = datasets.Dataset.from_dict({"text": list("abc"), "label": [0, 1, -1]}, features)
    rows.to_parquet(tmp_path / "rows.parquet")
    data = {"data.train": tmp_path / "rows.parquet" if as_file else rows}
    assert classes_and_indices(settings(None) | data) == (["pos", "neg"], [0, 1])
    assert classes_and_indices(settings(None, head=("NEG", "POS")) | data) == (["NEG", "POS"], [1, 0])


def test_classes_are_never_matched_by_position_against_their_names(settings, tmp_path):
    train_set = data_set_with_classes("bird", "cat", "dog")
    eval_set = data_set_with_classes("cat", "dog", "fish")
    with pytest.raises(ConfigError, match="row 3: the label 'fish' is not one of the classes"):
        job_of(settings(None) | {"data.train": train_set, "data.eval": eval_set})
    config = settings(None, head=("non-entailment", "entailment"), out=tmp_path / "run", **{"data.preset": "glue/rte"})
    with pytest.raises(ConfigError, match="'not_entailment' is not one of the model's classes"):
        evaluate(config | {"data.eval": [{"sentence1": "a", "sentence2": "b", "label": 0}]})


def test_a_presets_numbers_follow_the_models_own_order(settings):
    rows = [{"premise": "a", "hypothesis": "b", "label": label} for label in (0, "neutral", 2, "-")]
    config = settings(None, head=("contradiction", "neutral", "entailment"), **{"data.preset": "glue/mnli"})
    assert classes_and_indices(config | {"data.train": rows})[1] == [2, 1, 0]


@pytest.mark.parametrize(
    ("labels", "eval_labels", "message"),
    [
        (["good", "bad"], ["bad", "goood"], r"row 2: the label 'goood' is not one of the classes \(bad, good\)\. Did"),
        (["good", "bad", "Good"], None, r"row 3 has the label 'Good', and .*row 1 has 'good'"),
        ([0.5, 3.8], None, "Use task=regression"),
        ([["a", "b"]], None, "should be one name or number"),
    ],
)
def test_a_doubtful_label_is_named(settings, labels, eval_labels, message):
    with pytest.raises(ConfigError, match=message):
        job_of(settings(labels, eval_labels))


def test_evaluation_does_not_guess_which_output_a_name_stands_for(settings, tmp_path):
    config = settings(None, samples.CLASSES, head=("x", "y", "z"), out=tmp_path / "run")
    with pytest.raises(ConfigError, match=r"the label 'bad' is not one of the model's classes \(x, y, z\)\. Set data"):
        evaluate(config)
    assert not (tmp_path / "run").exists()
    assert len(predictions(evaluate(config | {"data.labels": samples.CLASSES}))) == 3


def test_listed_classes_stand_for_a_data_sets_own_only_while_they_are_listed(settings):
    data = {"data.train": data_set_with_classes("no", "yes"), "data.eval": data_set_with_classes("cat", "dog")}
    config = settings(None) | data
    assert classes_and_indices(config | {"data.labels": ["no", "yes"]})[2] == [0, 1]
    with pytest.raises(ConfigError, match="the label 'cat' is not one of the classes"):
        job_of(config)
