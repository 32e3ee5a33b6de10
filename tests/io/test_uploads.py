"""Large files on their way to an object store."""

import io
import os
import signal
import threading
import time

import pyarrow.fs
import pytest

from raypipe.io import object_store, storage
from raypipe.io.storage import copy_file, locate_on_filesystem
from raypipe.io.tensor_files import write_chunks
from tests.io.fake_stores import serve

MIB = 1 << 20
PART_BYTES = 10 * MIB  # kPartUploadSize in Arrow's s3fs.cc


@pytest.fixture
def slow_s3(monkeypatch):
    """A server that takes its time over each part, and a path on it. An upload may queue one part."""
    monkeypatch.setattr(object_store, "MAX_QUEUED_BYTES", PART_BYTES)
    monkeypatch.setattr(storage, "MAX_QUEUED_BYTES", PART_BYTES)
    with serve("s3", seconds_per_part=0.15) as server:
        filesystem = pyarrow.fs.S3FileSystem(
            anonymous=True, region="us-east-1", scheme="http", endpoint_override=server.address
        )
        yield server, locate_on_filesystem(filesystem, "runs/team/file")


@pytest.fixture
def gcs(monkeypatch):
    """A server, and a path on it. Every file counts as large, and is flushed at places that GCS would not accept."""
    monkeypatch.setattr(object_store, "MAX_QUEUED_BYTES", 300_001)
    monkeypatch.setattr(storage, "MAX_QUEUED_BYTES", 0)
    with serve("gs") as server:
        filesystem = pyarrow.fs.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=server.address)
        yield server, locate_on_filesystem(filesystem, "runs/file")


@pytest.mark.parametrize("writer", ["write_chunks", "copy_file"])
def test_an_upload_to_s3_waits_for_the_server_instead_of_queueing(slow_s3, writer, tmp_path):
    server, target = slow_s3
    content = bytes(3 * PART_BYTES)
    if writer == "write_chunks":
        write_chunks([content], target)
    else:
        (tmp_path / "file").write_bytes(content)
        copy_file(tmp_path / "file", target)
    assert server["part_sizes"] == [PART_BYTES] * 3
    assert server["most_parts_at_once"] == 1


def test_a_large_file_reaches_gcs_unchanged(gcs, tmp_path):
    server, target = gcs
    content = os.urandom(MIB + 1)
    (tmp_path / "file").write_bytes(content)
    copy_file(tmp_path / "file", target)
    assert server["objects"] == {"file": content}


@pytest.mark.extended
def test_a_file_too_large_for_the_store_to_copy_goes_through_this_node(gcs, monkeypatch):
    server, target = gcs
    monkeypatch.setattr(storage, "_MAX_SERVER_COPY_BYTES", 2)
    (target.parent / "source").write_bytes(b"abc")
    copy_file(target.parent / "source", target)
    assert server["objects"]["file"] == b"abc"
    assert [name for name, _ in server["uploads"]] == ["source", "file"]


def source_that_calls(midway, tmp_path):
    """Return a file of six bytes that calls `midway` once three of them are read."""

    class Reader(io.BytesIO):
        def read(self, size):
            if self.tell() == 3:
                midway()
            return super().read(3)

    class Source(type(tmp_path)):
        def open(self, mode):
            return Reader(b"abcdef")

    (tmp_path / "file").write_bytes(b"abcdef")
    return Source(tmp_path / "file")


@pytest.mark.extended
def test_a_large_file_that_fails_to_be_read_leaves_no_object(gcs, tmp_path):
    server, target = gcs

    def fail():
        raise OSError("The disk has failed")

    with pytest.raises(OSError, match="The disk has failed"):
        copy_file(source_that_calls(fail, tmp_path), target)
    assert not server["objects"]


@pytest.mark.extended
def test_ctrl_c_does_not_cut_an_upload_short(gcs, tmp_path):
    server, target = gcs

    def press_ctrl_c():
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            copy_file(source_that_calls(press_ctrl_c, tmp_path), target)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert server["objects"] == {"file": b"abcdef"}
