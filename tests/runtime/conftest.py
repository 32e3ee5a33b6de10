from contextlib import ExitStack

import pytest

from raypipe.runtime.cluster import connect
from tests.harness import start_actors
from tests.runtime.helpers import config_without_model


@pytest.fixture(scope="package")
def cluster():
    """One Ray for all tests in a folder. tests/gpu imports these fixtures too."""
    with connect() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def actors(cluster):
    """A function that returns a pipeline of real actors. Starting one is slow, so the latest is kept for reuse."""
    with ExitStack() as stack:
        latest = {}

        def get_pipeline(stages, device="cpu", gpus=0.0):
            key = (stages, device, gpus)
            if key not in latest:
                stack.close()
                latest.clear()
                resources = {"CPU": 0.125}
                if gpus:
                    resources["GPU"] = gpus
                config = config_without_model(stages=stages, device=device)
                latest[key] = stack.enter_context(start_actors(config, resources))
            return latest[key]

        yield get_pipeline
