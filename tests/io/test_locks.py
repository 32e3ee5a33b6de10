"""Locks on local folders and on entries of the cache, against other processes."""

import subprocess
import sys
from contextlib import contextmanager

from filelock import lock_descriptor

from raypipe.io.digests import fingerprint
from raypipe.io.locks import DirectoryLock, cache_lock

# It locks with flock itself, as release ba2e14d does, so the two versions also keep each other out.
HOLD_THE_LOCK = """
import fcntl, os, sys
fcntl.flock(os.open(sys.argv[1], os.O_RDONLY), fcntl.LOCK_EX)
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def locked_by_another_process(path):
    command = [sys.executable, "-c", HOLD_THE_LOCK, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield holder


def test_a_folder_is_locked_until_its_holder_is_killed_and_nothing_is_written_in_it(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir(mode=0o555)
    lock = DirectoryLock(folder)
    with locked_by_another_process(folder) as holder:
        assert not lock.acquire()
        holder.kill()
        holder.wait()
        assert lock.acquire()
    assert not DirectoryLock(folder).acquire()
    assert not list(folder.iterdir())
    lock.release()


def test_a_cache_entry_is_locked_for_the_length_of_the_block(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYPIPE_CACHE", str(tmp_path))

    def is_free():
        with (tmp_path / "locks" / fingerprint(["costs"])).open("rb") as file:
            return lock_descriptor(file.fileno(), blocking=False)

    with cache_lock("costs"):
        assert not is_free()
    assert is_free()
