"""The public benchmarks load as they are distributed. RAYPIPE_TEST_DATA names the folder with their files."""

import os
from pathlib import Path

import pytest

import raypipe
from raypipe.config import load_config
from raypipe.data.files import find_files
from raypipe.data.reader import RowReader
from raypipe.data.sources import FileSource
from raypipe.data.text import file_text
from raypipe.tasks.registry import TASKS
from raypipe.trainer.validation import validate_config

DATA = Path(os.environ.get("RAYPIPE_TEST_DATA") or Path(__file__).parents[3] / "shared/data")
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"needs the public data sets in {DATA}")

GLUE = {
    "SST-2": (67349, 872),
    "MRPC": (3668, 408),
    "RTE": (2490, 277),
    "CoLA": (8551, 1043),
    "STS-B": (5749, 1500),
    "WNLI": (635, 71),
    "MNLI": (480,),
    "QNLI": (320, 5463),
    "QQP": (320, 1000),
}
SUPERGLUE = {
    "CB": (250, 56),
    "COPA": (400, 100),
    "WiC": (5428, 638),
    "MultiRC": (27243, 4848),
    "RTE": (2490, 277),
    "BoolQ": (64, 3270),
}
FILES = [
    *(
        (f"{suite}/{name}/{file}", f"{suite}/{name.lower().replace('-', '')}", count)
        for suite, table, files in (
            ("glue", GLUE, ("train.tsv", "dev.tsv")),
            ("superglue", SUPERGLUE, ("train.jsonl", "val.jsonl")),
        )
        for name, counts in table.items()
        for file, count in zip(files, counts, strict=False)
    ),
    ("squad/dev-v1.1.json", "squad", 10570),
    ("squad/train-v1.1.slice.json", "squad", 11877),
    ("squad/dev-v2.0.half.json", "squad_v2", 6078),
    ("squad/dev-v2.0.normans.json", "squad_v2", 208),
    ("xsum/pairs.jsonl", "xsum", 1000),
]


def rows(file, preset, task=None, key="data.train"):
    config = validate_config(load_config({"model": "-", "task": task, "data.preset": preset}, needs=None))
    source = FileSource(file, find_files(key, str(DATA / file)))
    return [values for _, values in RowReader(config, TASKS[config.task].row_formats).rows(source, [])]


@pytest.mark.parametrize(("file", "preset", "count"), FILES)
def test_each_file_has_its_published_count_of_labelled_rows(file, preset, count):
    found = rows(file, preset, "seq2seq")
    assert len(found) == len(rows(file, preset)) == count
    assert all(each["target"] for each in found)


@pytest.mark.parametrize("name", ["SST-2", "MRPC", "RTE", "STS-B", "WNLI", "MNLI", "QNLI"])
def test_glue_files_with_a_header_give_the_same_texts_with_no_preset(name):
    file, task = f"glue/{name}/train.tsv", "regression" if name == "STS-B" else "classification"
    plain, preset = rows(file, None, task), rows(file, f"glue/{name.lower().replace('-', '')}")
    assert [(each["text"], each.get("text_pair")) for each in plain] == [
        (each["text"], each.get("text_pair")) for each in preset
    ]


def test_the_other_files_have_their_published_counts():
    assert len(rows("superglue/ReCoRD/train.jsonl", "superglue/record", "seq2seq")) == 64
    assert len({each["group"] for each in rows("superglue/ReCoRD/train.jsonl", "superglue/record")}) == 64
    assert len({each["group"] for each in rows("superglue/MultiRC/val.jsonl", "superglue/multirc")}) == 953
    pictures = [rows("cifar10/cifar10-slice.tar.gz", "cifar10", key=key) for key in ("data.train", "data.eval")]
    assert list(map(len, pictures)) == [3000, 500]
    for name, count in (("valid", 3760), ("test", 4358), ("train.head", 2106)):
        assert "".join(file_text(DATA / f"wikitext-2/wiki.{name}.raw")).count("\n") == count


@pytest.mark.parametrize(
    ("answers", "questions", "scores"),
    [("v1.1-bert-ensemble", "dev-v1.1", (86.206, 92.196)), ("v2.0-bert-single", "dev-v2.0.normans", (74.519, 77.580))],
)
def test_published_answers_get_their_published_scores(answers, questions, scores):
    found = raypipe.score(DATA / f"squad/predictions/{answers}.json", DATA / f"squad/{questions}.json")
    assert (found["em"], found["f1"]) == pytest.approx(scores, abs=5e-4)
