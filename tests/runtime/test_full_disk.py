"""A run from Python on a small disk of its own, with real actors."""

import subprocess
import sys

import pytest

from tests.commands import finish, start, write_config

PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]
FILL_THE_DISK_AND_TRAIN = """
import contextlib, pathlib, subprocess, sys, threading, time
import raypipe

config, disk = sys.argv[1], pathlib.Path(sys.argv[2])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)

def fill():
    while not any(disk.glob(sys.argv[3])):
        time.sleep(0.01)
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(9 << 20))

threading.Thread(target=fill, daemon=True).start()
try:
    raypipe.train(config, quiet=True)
except raypipe.RunError as error:
    print(error)
"""


@pytest.mark.parametrize(
    "moment",
    [
        pytest.param("run/checkpoints/*/manifest.json", marks=pytest.mark.extended),
        pytest.param("run/plan.json", marks=pytest.mark.slow),
    ],
)
def test_a_full_disk_gives_the_message_alone(settings_for, rows, tmp_path, moment):
    if subprocess.run([*PRIVATE_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a disk of its own")
    disk = tmp_path / "disk"
    disk.mkdir()
    settings = settings_for("gpt2", rows, steps=10**6, stages=1, device="cpu", out=str(disk / "run"))
    config = write_config(tmp_path / "run.yaml", settings)
    output = finish(
        start("-c", FILL_THE_DISK_AND_TRAIN, config, disk, moment, program=[*PRIVATE_MOUNTS, sys.executable])
    )
    (message,) = output.splitlines()
    assert "No space left on device" in message and f"out={disk / 'run'}" in message
