"""The Ray that a run starts for itself is private."""

import os

import psutil
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray._private.ray_constants import DEFAULT_DASHBOARD_AGENT_LISTEN_PORT
from ray.autoscaler._private.constants import AUTOSCALER_METRIC_PORT

from tests.harness import start_actors
from tests.runtime.helpers import config_without_model

LOOPBACK_ADDRESSES = ("127.0.0.1", "::1", "::ffff:127.0.0.1")


def test_the_private_ray_listens_on_loopback_alone_and_has_no_dashboard(cluster):
    commands = []
    listeners = set()
    ports = set()
    with start_actors(config_without_model(stages=1, device="cpu")):
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            if process.status() == psutil.STATUS_ZOMBIE:
                continue
            commands.append(" ".join(process.cmdline()))
            for connection in process.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    listeners.add((process.name(), connection.laddr.ip))
                    ports.add(connection.laddr.port)

    assert any("gcs_server" in command for command in commands)
    assert not [command for command in commands if "dashboard/dashboard.py" in command]
    assert listeners
    assert not {(name, address) for name, address in listeners if address not in LOOPBACK_ADDRESSES}
    assert not ports & {DEFAULT_DASHBOARD_AGENT_LISTEN_PORT, AUTOSCALER_METRIC_PORT}
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


def test_the_private_ray_asks_for_a_token(cluster):
    assert is_token_auth_enabled()
    assert os.environ["RAY_AUTH_TOKEN"]
