"""SIGTERM gives status 143 even while the process is inside Ray, which has handlers and exceptions of its own."""

import sys

import psutil
import pytest

from tests.commands import finish, start
from tests.harness import wait_until

WAIT_IN_RAY = """
import ray
from raypipe.cli import as_command
from raypipe.runtime.cluster import connect

def wait():
    with connect():
        never_ready = ray.util.placement_group([{"CPU": 10_000}]).ready()
        print("waiting", flush=True)
        ray.wait([never_ready])

as_command(wait)
"""


@pytest.mark.parametrize(
    "moment", [pytest.param("waiting", marks=pytest.mark.extended), pytest.param("starting", marks=pytest.mark.slow)]
)
def test_sigterm_inside_ray_is_not_taken_for_ctrl_c(moment):
    process = start("-c", WAIT_IN_RAY, program=[sys.executable])
    driver = psutil.Process(process.pid)
    if moment == "waiting":
        assert process.stdout.readline() == "waiting\n"
        wait_until(lambda: driver.status() == psutil.STATUS_SLEEPING)
    else:
        wait_until(lambda: len(driver.children()) > 1)
    process.terminate()
    assert "Stopped." in finish(process, 143)
