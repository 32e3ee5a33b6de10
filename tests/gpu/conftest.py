from tests.runtime.conftest import actors, cluster

__all__ = ["actors", "cluster"]
