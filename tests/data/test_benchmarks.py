"""The public benchmarks load as they are distributed. RAYPIPE_TEST_DATA names the folder with their files."""

import os
from pathlib import Path

import pytest

import raypipe
from raypipe.config import load_config
from raypipe.data.files import find_files
from raypipe.data.reader import RowReader
from raypipe.data.sources import FileSource
from raypipe.data.text import read_text_chunks
from raypipe.tasks.registry import TASKS
from raypipe.trainer.validation import validate_config

DATA = Path(os.environ.get("RAYPIPE_TEST_DATA") or Path(__file__).parents[3] / "shared/data")
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"needs the public data sets in {DATA}")

# The rows of the training and validation files. Whole files have the split sizes that GLUE and SuperGLUE publish.
# MNLI's, QNLI's and BoolQ's training files and both of QQP's are excerpts, with the sizes to which they were cut.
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


def list_suite_files(suite, counts_by_name, file_names):
    files = []
    for name, counts in counts_by_name.items():
        preset = f"{suite}/{name.lower().replace('-', '')}"
        for file_name, count in zip(file_names, counts, strict=False):
            files.append((f"{suite}/{name}/{file_name}", preset, count))
    return files


FILES = [
    *list_suite_files("glue", GLUE, ("train.tsv", "dev.tsv")),
    *list_suite_files("superglue", SUPERGLUE, ("train.jsonl", "val.jsonl")),
    # 10,570 is the published size of SQuAD's development set. The other files are excerpts.
    ("squad/dev-v1.1.json", "squad", 10570),
    ("squad/train-v1.1.slice.json", "squad", 11877),
    ("squad/dev-v2.0.half.json", "squad_v2", 6078),
    ("squad/dev-v2.0.normans.json", "squad_v2", 208),
    ("xsum/pairs.jsonl", "xsum", 1000),
]


def read_rows(file, preset, task=None, key="data.train"):
    config = validate_config(load_config({"model": "-", "task": task, "data.preset": preset}, required_data=None))
    source = FileSource(file, find_files(key, str(DATA / file)))
    return [values for _, values in RowReader(config, TASKS[config.task].row_formats).read_rows(source, [])]


@pytest.mark.extended
@pytest.mark.parametrize(("file", "preset", "count"), FILES)
def test_each_file_has_its_published_count_of_labelled_rows(file, preset, count):
    rows = read_rows(file, preset, "seq2seq")
    assert len(rows) == len(read_rows(file, preset)) == count
    assert all(row["target"] for row in rows)


@pytest.mark.parametrize("name", ["SST-2", "MRPC", "RTE", "STS-B", "WNLI", "MNLI", "QNLI"])
def test_glue_files_with_a_header_give_the_same_texts_with_no_preset(name):
    file = f"glue/{name}/train.tsv"
    task = "regression" if name == "STS-B" else "classification"
    plain = read_rows(file, None, task)
    preset = read_rows(file, f"glue/{name.lower().replace('-', '')}")
    assert [(row["text"], row.get("text_pair")) for row in plain] == [
        (row["text"], row.get("text_pair")) for row in preset
    ]


def test_the_other_files_have_their_published_counts():
    """MultiRC's 953 questions are in Wang et al. 2019 (SuperGLUE), Table 1. WikiText-2's lines are the rows of the
    Hub's `wikitext-2-raw-v1`. The rest are excerpts, whose sizes are in the data's README."""
    assert len(read_rows("superglue/ReCoRD/train.jsonl", "superglue/record", "seq2seq")) == 64
    assert len({row["group"] for row in read_rows("superglue/ReCoRD/train.jsonl", "superglue/record")}) == 64
    assert len({row["group"] for row in read_rows("superglue/MultiRC/val.jsonl", "superglue/multirc")}) == 953
    images = [read_rows("cifar10/cifar10-slice.tar.gz", "cifar10", key=key) for key in ("data.train", "data.eval")]
    assert list(map(len, images)) == [3000, 500]
    for name, count in (("valid", 3760), ("test", 4358), ("train.head", 2106)):
        assert "".join(read_text_chunks(DATA / f"wikitext-2/wiki.{name}.raw")).count("\n") == count


# The BERT paper (Devlin et al. 2019, Table 2) gives 86.2 and 92.2 for the first. The further digits, and the second
# pair, which is for an excerpt and so has no published score, come from an implementation of SQuAD's metric other than
# raypipe's. They are given with the data, in its README.
@pytest.mark.parametrize(
    ("answers", "questions", "scores"),
    [("v1.1-bert-ensemble", "dev-v1.1", (86.206, 92.196)), ("v2.0-bert-single", "dev-v2.0.normans", (74.519, 77.580))],
)
def test_published_answers_get_their_published_scores(answers, questions, scores):
    result = raypipe.score(DATA / f"squad/predictions/{answers}.json", DATA / f"squad/{questions}.json")
    assert (result["em"], result["f1"]) == pytest.approx(scores, abs=5e-4)
