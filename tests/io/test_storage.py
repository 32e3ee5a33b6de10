"""Paths in an object store, here on pyarrow file systems that need no server."""

import pickle
import socket

import fsspec
import pyarrow.fs
import pytest
import upath.registry

from raypipe.io.atomic import atomic_write
from raypipe.io.object_store import ObjectPath
from raypipe.io.storage import copy_tree, is_local, list_files, locate, locate_on_filesystem, remove_tree


@pytest.fixture
def filesystem(tmp_path):
    """A pyarrow file system with one bucket, `runs`, which is a folder of `tmp_path`."""
    (tmp_path / "runs/one/logs").mkdir(parents=True)
    (tmp_path / "runs/one/logs/driver.log").write_text("started")
    return pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())


@pytest.mark.parametrize("scheme", ["s3", "gs", "gcs", "py::fsspec+abfs"])
@pytest.mark.parametrize("name", ["model", "lr=0.1,alg=1f1b", "a b%20#1?[x]", "12:30", "ab::c", "data:a,b"])
def test_a_derived_path_keeps_its_scheme_and_its_query(filesystem, scheme, name):
    folder = ObjectPath.from_filesystem(filesystem, "runs/one/", scheme, "region=eu-west-1")
    child = folder / name
    assert str(child) == f"{scheme}://runs/one/{name}?region=eu-west-1"
    assert child.name == name
    assert child.parent == folder
    assert [parent.name for parent in child.parents] == ["one", "runs"]
    assert pickle.loads(pickle.dumps(child)) == child
    assert locate(child) is child
    child.write_bytes(b"abc")
    assert child in list(folder.iterdir())


def test_a_remote_path_reads_and_lists_what_is_there_now(filesystem, tmp_path):
    folder = locate_on_filesystem(filesystem, "runs/one")
    assert not is_local(folder)
    assert list_files(folder) == ["logs/driver.log"]
    (tmp_path / "runs/one/run.json").write_text("{}")
    assert sorted(child.name for child in folder.iterdir()) == ["logs", "run.json"]
    assert (folder / "logs/driver.log").stat().st_size == len("started")
    copy_tree(folder, tmp_path / "copy")
    assert (tmp_path / "copy/logs/driver.log").read_text() == "started"
    remove_tree(folder / "logs")
    assert list_files(folder) == ["run.json"]
    with pytest.raises(FileNotFoundError):
        (folder / "logs/driver.log").read_bytes()


def test_an_interrupted_write_leaves_no_object(filesystem):
    path = locate_on_filesystem(filesystem, "runs/one/run.json")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as scratch:
        scratch.write_text("{")
        raise KeyboardInterrupt
    assert not path.exists()


@pytest.mark.parametrize("method", ["exists", "is_file", "is_dir", "read_bytes", "stat", "list_files"])
def test_a_store_that_does_not_answer_is_not_a_missing_file(method):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))  # It never listens, so every connection is refused.
        filesystem = pyarrow.fs.S3FileSystem(
            access_key="key",
            secret_key="secret",
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{closed_port.getsockname()[1]}",
            retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        with pytest.raises(OSError) as caught:
            getattr(locate_on_filesystem(filesystem, "runs/one"), method)()
    assert not isinstance(caught.value, FileNotFoundError)


def test_other_code_in_the_process_keeps_its_own_meaning_of_s3(filesystem):
    assert ObjectPath.from_filesystem(filesystem, "runs/one", "s3").is_dir()
    assert upath.registry.get_upath_class("s3").__name__ == "S3Path"
    assert not [name for name, registered in fsspec.registry.items() if registered.__module__.startswith("raypipe")]
