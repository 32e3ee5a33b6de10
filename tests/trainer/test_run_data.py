"""Several training sources with weights, and rows that are held out of them."""

import pickle
import re
from collections import Counter

import datasets
import pandas as pd
import pytest
import torch

import raypipe
from raypipe.config import load_config
from raypipe.errors import ConfigError
from raypipe.sweep.space import read_search_space
from raypipe.sweep.trials import list_trials
from tests import harness, reference, samples, zoo
from tests.harness import config_of, job_of, prepared_of

BASE = {"model": "gpt2", "task": "causal_lm"}


def texts_of(examples, kind="gpt2"):
    decode = samples.tokenizer(kind).decode
    return [decode(ids, skip_special_tokens=True) for ids in examples.take("input_ids", range(len(examples)))]


def numbered(name, count):
    return [{"text": f"{name} {number}"} for number in range(count)]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Two files of different layouts and types in the working directory, by their absolute paths."""
    monkeypatch.chdir(tmp_path)
    first = zoo.write_rows(tmp_path / "a.v1.jsonl", numbered("a", 20))
    pairs = [{"prompt": "b", "completion": f" {number}"} for number in range(10)]
    return first, samples.write_csv(tmp_path / "b.csv", pairs, delimiter=";")


def test_weighted_sources_train_as_a_plain_loop_over_the_repeated_rows_does(settings_for, tmp_path):
    first, second = zoo.ragged_rows(4), zoo.ragged_rows(9, seed=1)
    pd.DataFrame(second).to_parquet(tmp_path / "b.parquet")
    settings = settings_for("gpt2", first)
    settings["data"]["train"] = {settings["data"]["train"]: 3, tmp_path / "b.parquet": 1}
    harness.assert_matches(harness.run(settings), reference.train(settings, 3 * first + second))


def test_each_source_has_its_own_layout_and_a_stage_finds_them_all(tiny, files):
    job = job_of(BASE | {"model": tiny("causal_lm"), "data.train": {files[1]: 2, files[0]: 0.5}, "batch": 30})
    texts = texts_of(pickle.loads(pickle.dumps(job.train)))
    assert job.steps == 1
    seen = Counter(texts[index] for step in (1, 2) for index in job.order.get_step_indices(step))
    assert seen == {f"a {number}": 1 for number in range(20)} | {f"b {number}": 4 for number in range(10)}


def test_a_list_of_one_source_has_the_order_of_that_source(tiny, files):
    alone, listed = (
        job_of(BASE | {"model": tiny("causal_lm"), "data.train": train}) for train in (files[0], files[:1])
    )
    assert list(alone.order.get_step_indices(4)) == list(listed.order.get_step_indices(4))


def test_sources_are_written_alike_in_yaml_and_on_the_command_line(files, tmp_path):
    (tmp_path / "run.yaml").write_text(
        "model: gpt2\ntask: causal_lm\ndata:\n  train:\n    a.v1.jsonl: 2\n    b.csv: .5"
    )
    assert config_of(tmp_path / "run.yaml")[0].data.train == {files[0]: 2, files[1]: 0.5}
    for text, expected in [
        ("{a.v1.jsonl: 2, b.csv: 0.5}", {"a.v1.jsonl": 2, "b.csv": 0.5}),
        ("[a.v1.jsonl,b.csv]", ["a.v1.jsonl", "b.csv"]),
        ("[b.csv]", ["b.csv"]),
    ]:
        assert load_config(tmp_path / "run.yaml", [f"data.train={text}"]).data.train == expected


@pytest.mark.parametrize(("name", "text"), [("[a,b]", "[a,b]"), ("{x}", "{x}"), ("a1", "[ab][12]"), ("a.c", "[ab].c")])
def test_a_file_or_a_glob_with_brackets_is_no_list(name, text, files, tmp_path):
    (tmp_path / name).write_text("Some text.")
    assert load_config(BASE, [f"data.train={text}"]).data.train == text


def test_python_objects_may_be_among_the_sources(tiny, files):
    sources = [datasets.Dataset.from_list(numbered("c", 1)), pd.DataFrame(numbered("d", 1)), numbered("e", 1), files[1]]
    job = job_of(BASE | {"model": tiny("causal_lm"), "data.train": sources})
    assert texts_of(job.train)[:4] == ["c 0", "d 0", "e 0", "b 0"]
    with pytest.raises(ConfigError, match=r"data.train\[1\], row 1 has no"):
        job_of(BASE | {"model": tiny("causal_lm"), "data.train": [files[0], [{"x": 1, "y": 2}]]})


def test_a_sweep_may_vary_the_weights_and_stop_trials_by_held_out_rows(files):
    sweep = {"data.train": [{"a.v1.jsonl": 1, "b.csv": 1}, {"a.v1.jsonl": 1, "b.csv": 3}, ["b.csv"], "b.csv"]}
    space = read_search_space(BASE | {"sweep": sweep, "data.eval_split": 0.1, "search": {"scheduler": "asha"}}, [])
    trials = list_trials(space)
    assert [trial.skip_reason for trial in trials] == [None] * 4
    assert [trial.config.data.train_weights[files[1]] for trial in trials] == [1, 3, 1, 1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=[]"], "at least one source"),
        (["data.train=[b.csv,./b.csv]"], "twice. Name it once, with a weight"),
        (["data.train=[b.csv,c.csv]"], "c.csv"),
        (["data.train=[b.csv,"], "cut short"),
        (["data.train=[b.csv: 2]"], "is not the name of a source"),
        (["data.train={b.csv: 0}"], "weight of b.csv should be a number above 0"),
        (["data.train={b.csv: 1e9}"], "up to 10,000"),
        (["data.train={b.csv:2}"], "after a colon and a space"),
        (["data.train.b.csv=2"], "Give the sources and their weights together"),
        (["data.train=b.csv", "data.eval=b.csv", "data.eval_split=0.1"], "both set"),
        (["data.train=b.csv", "data.eval_split=5"], "less than 1"),
        (["data.eval_split=0.1"], "data.train, which is not set"),
    ],
)
def test_a_mistake_in_the_sources_is_named(overrides, message, files):
    with pytest.raises(ConfigError, match=message):
        raypipe.api.describe_data(BASE, overrides)


def test_the_classes_are_gathered_over_all_sources(tiny):
    def classes(*sources, **more):
        settings = {"model": tiny("classification"), "task": "classification", "data.train": list(sources)}
        prepared = prepared_of(settings | more)
        train = prepared.workload.train
        return prepared.class_names, [int(label[0]) for label in train.take("labels", range(len(train)))]

    def labelled(*labels):
        return [{"text": "Some text.", "label": label} for label in labels]

    assert classes(labelled("dog"), labelled("cat", "ant")) == (["ant", "cat", "dog"], [2, 1, 0])
    listed = datasets.Dataset.from_list(labelled(0, 1)).cast_column("label", datasets.ClassLabel(names=["dog", "cat"]))
    assert classes(labelled("Cat", "ant"), listed) == (["dog", "cat", "ant"], [1, 2, 0, 1])
    with pytest.raises(ConfigError, match="another source names its classes"):
        classes(labelled("dog", "cat"), labelled(0, 1))
    assert classes(labelled("cat"), labelled(0, 1), **{"data.labels": ["dog", "cat"]}) == (["dog", "cat"], [1, 0, 1])


def test_each_source_gives_its_share_of_held_out_rows_by_the_seed(tiny, files):
    settings = BASE | {"model": tiny("causal_lm"), "data.train": {files[0]: 1, files[1]: 3}, "data.eval_split": 0.2}
    everything = [f"a {number}" for number in range(20)] + [f"b {number}" for number in range(10)]
    choices = set()
    for seed in (0, 1):
        job = job_of(settings | {"seed": seed})
        held_out = texts_of(job.evals["eval"])
        assert Counter(text[0] for text in held_out) == {"a": 4, "b": 2}
        assert texts_of(job.train) == [text for text in everything if text not in held_out]
        assert job.order.epoch_size == 16 + 3 * 8
        choices.add(tuple(held_out))
    assert len(choices) == 2


@pytest.mark.parametrize("form", ["windows", "joined rows", "plain text"])
def test_no_row_has_windows_or_blocks_on_both_sides(form, tiny, tmp_path):
    lines = [f"({number}) " * 12 for number in range(40)]
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/1.txt").write_text("\n".join(lines[:25]))
    (tmp_path / "parts/2.txt").write_text("\n".join(lines[25:]))
    questions = [{"question": "Is it?", "context": line, "answer": line[:3]} for line in lines]
    task, data = {
        "windows": ("question_answering", {"train": questions}),
        "joined rows": ("causal_lm", {"train": [{"text": line} for line in lines], "join": True}),
        "plain text": ("causal_lm", {"train": tmp_path / "parts"}),
    }[form]
    job = job_of({"model": tiny(task), "task": task, "data": data | {"max_length": 24, "eval_split": 0.25}})
    assert len(job.evals["eval"]) > 20
    trained, held_out = (
        {int(number) for text in texts_of(examples, samples.KINDS[task]) for number in re.findall(r"\((\d+)\)", text)}
        for examples in (job.train, job.evals["eval"])
    )
    assert len(held_out) in (9, 10, 11)
    assert trained == set(range(40)) - held_out


def test_what_can_not_be_divided_is_refused(tiny, files, tmp_path):
    settings = BASE | {"model": tiny("causal_lm"), "data.eval_split": 0.2}
    with pytest.raises(ConfigError, match="fewer than two rows"):
        job_of(settings | {"data.train": numbered("a", 1)})
    with pytest.raises(ConfigError, match=r"b\.csv in both"):
        job_of(settings | {"data.train": ["b.csv", "*.csv"]})
    with pytest.raises(ConfigError, match="nothing to predict in the 1 of its 2"):
        job_of(settings | {"data.train": [{"text": "Some text."}, {"text": ""}]})
    with pytest.raises(ConfigError, match="pass eval_data"):
        raypipe.train({"data.eval_split": 0.2}, model=torch.nn.Linear(1, 1), loss=torch.dist, data=[])


def test_a_run_keeps_its_shares_and_held_out_rows_when_it_is_resumed_or_evaluated(tiny, tmp_path):
    settings = samples.settings(tmp_path, tiny("classification"), "classification", steps=6)
    sources = {settings["data.train"]: 0.4, settings["data.eval"]: 1.5}
    settings |= {"data.train": sources, "data.eval": None, "data.eval_split": 0.2, "data.shuffle": True, "seed": 3}
    whole = harness.run(settings | {"out": str(tmp_path / "whole")})
    harness.run(settings | {"steps": 2})
    resumed = harness.run(settings)
    assert list(resumed.steps["loss"]) == list(whole.steps["loss"])
    places = [line["where"] for line in harness.predictions(resumed)]
    assert places == [line["where"] for line in harness.predictions(whole)]
    assert Counter(place.partition(",")[0] for place in places) == {"data.train[0]": 6, "data.train[1]": 3}

    again = harness.evaluate_run(resumed.path)
    assert list(again.evals["set"]) == ["eval"]
    assert list(again.evals["eval_loss"]) == pytest.approx(list(whole.evals["eval_loss"])[-1:], rel=harness.TOLERANCE)
    other = samples.write_split(tmp_path, "classification", "c", 3)
    assert list(harness.evaluate_run(resumed.path, [f"data.eval={other}"]).evals["set"]) == ["c"]

    samples.write_split(tmp_path, "classification", "a", 30)
    with pytest.raises(ConfigError, match="rows that it held out can't be found"):
        harness.evaluate_run(resumed.path)
    assert (raypipe.export(resumed.path, tmp_path / "export", quiet=True) / "config.json").is_file()


def test_the_description_of_the_data_has_all_sources_and_the_held_out_rows(tiny, files):
    overrides = ["data.train=[a.v1.jsonl,b.csv]", "data.eval_split=0.1"]
    description = raypipe.api.describe_data(BASE | {"model": tiny("causal_lm")}, overrides)
    assert "data.train has 27 rows" in description
    assert "data.eval_split has 3 rows" in description
