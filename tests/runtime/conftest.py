from contextlib import ExitStack

import pytest

from raypipe.config import load_config
from raypipe.runtime.cluster import connect
from tests.harness import start_actors


@pytest.fixture(scope="package")
def cluster():
    """One Ray for all tests in this folder."""
    with connect() as found:
        yield found


@pytest.fixture(scope="module")
def actors(cluster):
    """From a number of stages to a pipeline of real actors. Starting one is slow, so it is kept while it serves."""
    with ExitStack() as stack:
        current = {}

        def pipeline(stages, device="cpu", gpus=0.0):
            if (stages, device, gpus) not in current:
                stack.close()
                current.clear()
                config = load_config({"model": "-", "task": "-", "data.train": "-", "stages": stages, "device": device})
                resources = {"CPU": 0.125} | ({"GPU": gpus} if gpus else {})
                current[stages, device, gpus] = stack.enter_context(start_actors(config, resources))
            return current[stages, device, gpus]

        yield pipeline
