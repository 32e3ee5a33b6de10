"""Wherever the rows come from, and however many workers prepare them, they are the same."""

import gzip
import shutil

import datasets
import pandas as pd
import pytest

from raypipe import ConfigError
from raypipe.console.display import Display
from raypipe.data.records import ReadOptions
from raypipe.data.sources import FileSource
from tests import samples, zoo
from tests.harness import job_of, prepared_of

TASK = "classification"


@pytest.fixture
def settings(tiny, tmp_path):
    return samples.settings(tmp_path, tiny(TASK), TASK)


def prepare_tables(settings):
    job = job_of(settings)
    return job.train.table, job.evals["eval"].table.drop_columns("#note")


def read_rows(path):
    return [record.columns for record in FileSource(str(path), [path]).read_records(ReadOptions())]


def test_parquet_gives_the_rows_that_were_saved(tmp_path):
    rows = [{"text": "null"}, {"text": "007"}, {"text": "two\nlines \u2028 é"}]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    assert read_rows(tmp_path / "a.parquet") == rows
    assert read_rows(tmp_path / "a.parquet.gz") == rows


def test_a_broken_parquet_file_is_refused(tmp_path):
    (tmp_path / "a.parquet").write_text("PAR1 and no more")
    with pytest.raises(ConfigError, match="is not a whole Parquet file"):
        read_rows(tmp_path / "a.parquet")


def test_objects_and_saved_data_sets_give_the_rows_of_the_files(settings, tmp_path):
    train = samples.records(TASK, 31)
    dev = samples.records(TASK, 13, 1)
    both = datasets.DatasetDict(train=datasets.Dataset.from_list(train), validation=datasets.Dataset.from_list(dev))
    both.save_to_disk(tmp_path / "saved")
    (tmp_path / "splits").mkdir()
    for source, name in (("a", "my_train"), ("b", "my_dev"), ("a", "test"), ("a", "README")):
        shutil.copy(tmp_path / f"{source}.csv", tmp_path / f"splits/{name}.csv")
    sources = [
        (train, pd.DataFrame(dev)),
        (both["train"].with_format("numpy"), both),
        (tmp_path / "saved", tmp_path / "saved"),
        (tmp_path / "splits", tmp_path / "splits"),
    ]
    for first, second in sources:
        assert prepare_tables(settings | {"data.train": first, "data.eval": second}) == prepare_tables(settings)


def test_a_hub_id_is_read_from_the_cache_of_datasets(settings, tmp_path, monkeypatch):
    """No hub is in reach, so the cache is filled from a folder, and given the name of a data set there."""
    (tmp_path / "reviews").mkdir()
    for source, name in (("a", "train"), ("b", "validation")):
        shutil.copy(tmp_path / f"{source}.csv", tmp_path / f"reviews/{name}.csv")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    datasets.load_dataset(str(tmp_path / "reviews"))
    (tmp_path / "cache/reviews").rename(tmp_path / "cache/someone___reviews")
    assert prepare_tables(
        settings | {"data.train": "someone/reviews", "data.eval": "someone/reviews"}
    ) == prepare_tables(settings)
    assert len(job_of(settings | {"data.train": "someone/reviews:train[:7]"}).train) == 7
    with pytest.raises(ConfigError, match="no file at someone/else, and it does not load from the Hugging Face hub"):
        job_of(settings | {"data.train": "someone/else"})


def test_rows_that_are_dropped_or_truncated_are_reported_from_the_cache_too(settings, tmp_path):
    (tmp_path / "a.csv").write_text("Export\nSentence,Class\nshort,good\n,bad\nfar too long a text,bad\nunsure,\n")

    class RecordingDisplay(list, Display):
        info = warn = start_phase = list.append

    for is_cached in (False, True):
        display = RecordingDisplay()
        prepared_of(settings | {"data.eval": None, "data.max_length": 8}, display)
        text = "\n".join(display)
        assert ("Preparing" not in text) == is_cached
        assert "2 rows" in text and "1 truncated" in text and "'Export' above it is skipped" in text
        assert "Dropped 2 rows with no input or no label, first" in text and "a.csv, line 4" in text


def test_joined_rows_give_the_blocks_of_the_text_file(tiny, tmp_path):
    lines = zoo.TEXT[:9000].splitlines()
    (tmp_path / "a.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    settings = {"model": tiny("causal_lm"), "data.max_length": 50, "data.preset": "wikitext2"}
    rows = [{"text": line and f"{line}\n"} for line in lines]  # as the hub has WikiText
    assert (
        job_of(settings | {"data.train": rows}).train.table
        == job_of(settings | {"data.train": tmp_path / "a.txt"}).train.table
    )
