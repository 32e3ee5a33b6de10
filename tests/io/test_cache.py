"""`raypipe cache` lists raypipe's own entries, and clears those that no running process needs."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import raypipe
from raypipe.commands.cache import clear_and_describe, describe_cache
from raypipe.io.cache_contents import CONTENTS_BY_FOLDER, list_cache
from tests.commands import finish, start
from tests.harness import assert_same_weights, observed, run, weights

UNPACK_AND_WAIT = """
import sys
from raypipe.data.files import find_files
(path,) = find_files("data.train", sys.argv[1])
print(path, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYPIPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start_user(archive):
    """Start a process that uses an archive until its input ends. Return it, and the unpacked file."""
    process = start("-c", UNPACK_AND_WAIT, archive, program=[sys.executable], stdin=subprocess.PIPE)
    return process, Path(process.stdout.readline().strip())


def write_zip(path, size):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.txt", "a" * size)
    return path


def test_the_cache_is_listed_and_cleared_around_a_running_process_and_the_users_own_files(cache, tmp_path):
    assert describe_cache() == f"The cache in {cache} is empty."
    archives = [write_zip(tmp_path / f"{size}.zip", size) for size in (3000, 40_000)]
    files = []
    for process, file in map(start_user, archives):
        files.append(file)
        finish(process)
    foreign = [
        cache / "notes.txt",
        cache / "downloads/film.mp4",
        cache / "rows/mine.arrow",
        cache / "other" / ("0" * 24),
    ]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("not raypipe's")
    assert re.search(r"^archives +2 +43\.0 kB  unpacked archives\nThe cache .* holds 43\.0 kB", describe_cache(), re.M)

    running, _ = start_user(archives[0])  # it finds the entry that is already there
    assert re.match(r"Removed 40\.0 kB from .* Kept 3\.0 kB that a running process may need", clear_and_describe())
    assert [file.exists() for file in files] == [True, False]
    running.kill()
    running.communicate()
    assert finish(start("cache", "--clear")) == f"Removed 3.0 kB from {cache}.\n"
    assert list((cache / "archives").iterdir()) == []
    assert all(path.exists() for path in foreign)


def test_what_the_release_downloaded_is_cleared_too(cache):
    download = cache / "fetched" / ("a" * 24) / "rows.txt"
    download.parent.mkdir(parents=True)
    download.write_text("a" * 2000)
    assert re.search(r"^fetched +1 +2\.0 kB", describe_cache(), re.M)
    assert clear_and_describe() == f"Removed 2.0 kB from {cache}."
    assert list((cache / "fetched").iterdir()) == []


def test_a_run_is_not_disturbed_by_clearing_and_all_that_it_cached_is_listed(cache, settings_for, rows):
    def clear(pipeline):
        assert "Kept" in clear_and_describe()
        assert list(cache.glob("rows/*.arrow"))

    disturbed = run(settings_for("gpt2", rows, steps=1), observed(clear))
    assert_same_weights(disturbed.path / "model", weights(run(settings_for("gpt2", rows, steps=1)).path / "model"), 0)
    present = {path for path in cache.glob("*/*") if path.parent.name != "users"}
    assert {entry.path for entry in list_cache()} == present


def test_every_folder_that_the_code_uses_is_listed():
    names = set()
    for path in Path(raypipe.__file__).parent.rglob("*.py"):
        names.update(re.findall(r'cache_folder\("(.+?)"\)', path.read_text()))
    assert names == CONTENTS_BY_FOLDER.keys()
