"""An archive is unpacked into the cache within a limit, and a refused one leaves nothing there."""

import io
import random
import tarfile
import zipfile

import pytest

from raypipe import ConfigError
from raypipe.data.files import find_files

pytestmark = pytest.mark.parametrize("suffix", [".zip", ".tar.gz"])


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    """The folder of a new cache into which archives go."""
    monkeypatch.setenv("RAYPIPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/archives"


def write_archive(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return str(path)


def test_each_setting_gets_its_split_of_an_archive(tmp_path, unpacked, suffix):
    archive = write_archive(tmp_path / f"data{suffix}", {"set/train.txt": b"a" * 10**6, "set/dev.txt": b"b"})
    assert [path.read_bytes() for path in find_files("data.train", archive)] == [b"a" * 10**6]
    assert [path.read_bytes() for path in find_files("data.eval", archive)] == [b"b"]
    assert len(list(unpacked.iterdir())) == 1


def test_an_archive_that_expands_past_the_limit_is_refused(tmp_path, unpacked, suffix):
    archive = write_archive(tmp_path / f"data{suffix}", {"a.txt": b"a" * 10**6, "b.txt": b"b" * 10**8})
    with pytest.raises(ConfigError, match=r"expands to 101\.0 MB or more\. The limit is 100 times .* or 100\.0 MB"):
        find_files("data.train", archive)
    assert list(unpacked.iterdir()) == []


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.npy", r"/a\.npy is a \.npy file"),
        ("a.txt b.csv", "mixes plain text"),
        ("dev.txt test.txt", "no train split"),
    ],
)
def test_an_archive_that_is_refused_for_its_files_leaves_none(tmp_path, unpacked, suffix, names, message):
    archive = write_archive(tmp_path / f"data{suffix}", dict.fromkeys(names.split(), b"x"))
    with pytest.raises(ConfigError, match=message) as refusal:
        find_files("data.train", archive)
    assert f"data.train: {archive}" in str(refusal.value)
    assert list(unpacked.iterdir()) == []


def test_an_archive_that_is_cut_short_leaves_nothing(tmp_path, unpacked, suffix):
    path = tmp_path / f"data{suffix}"
    write_archive(path, {"a.txt": b"a", "b.txt": random.Random(0).randbytes(100_000)})
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(ConfigError, match="can't be unpacked"):
        find_files("data.train", str(path))
    assert list(unpacked.iterdir()) == []
