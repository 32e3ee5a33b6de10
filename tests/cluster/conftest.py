import pytest

from tests.cluster.nodes import WEED


@pytest.fixture(scope="session")
def _weed():
    if WEED is None:
        pytest.skip("needs SeaweedFS: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs")
