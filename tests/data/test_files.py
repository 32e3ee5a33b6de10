"""A path, a glob or a folder gives the right files, in the right order."""

import pytest

from raypipe import ConfigError
from raypipe.data.files import find_files


def test_a_folder_and_a_glob_give_their_files_in_name_order(tmp_path):
    folder = tmp_path / "data [v2]"
    (folder / "inner").mkdir(parents=True)
    for name in ("b.txt", "a.txt", "inner/c.txt", ".DS_Store"):
        (folder / name).write_text("x")
    assert [path.name for path in find_files("data.train", str(folder))] == ["a.txt", "b.txt", "c.txt"]
    assert [path.name for path in find_files("data.train", f"{tmp_path}/*/*.txt")] == ["a.txt", "b.txt"]
    with pytest.raises(ConfigError, match=r"Did you mean a\.txt"):
        find_files("data.train", str(folder / "a.text"))


@pytest.mark.parametrize(
    ("names", "train", "evaluation"),
    [
        ("dev.tsv notes.tsv test.tsv train.tsv", "train.tsv", "dev.tsv"),
        ("wiki.test.raw wiki.train.head.raw", "wiki.train.head.raw", "wiki.test.raw"),
        ("emma.txt on-the-train.txt turing-test.txt", "all", "all"),
        ("LICENSE.txt train.tsv", "train.tsv", None),
        ("dev.csv test.csv", None, "dev.csv"),
        ("test/1.png train/cat/1.png train/license/1.png", "train/cat/1.png train/license/1.png", "test/1.png"),
        ("test/train.png train/test.png", "all", "all"),
    ],
)
def test_of_a_folder_of_splits_each_setting_takes_its_own(tmp_path, names, train, evaluation):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    for key, expected in (("data.train", train), ("data.eval", evaluation)):
        if expected is None:
            with pytest.raises(ConfigError, match=r"has no \w+ split"):
                find_files(key, str(tmp_path))
        else:
            chosen = " ".join(str(path.relative_to(tmp_path)) for path in find_files(key, str(tmp_path)))
            assert chosen == (names if expected == "all" else expected)
