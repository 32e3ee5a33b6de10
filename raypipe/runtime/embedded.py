"""A private Ray for one run: it listens on loopback only, calls nothing outside, and leaves no process behind.

This file relies on private names of Ray. pyproject.toml bounds the version for it.
"""

import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from subprocess import PIPE, Popen
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, services, utils
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this is what binds Ray to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program takes nearly all of a stage's core
    "NCCL_SOCKET_IFNAME": "lo",
}
_UNUSED = ("enable_worker_prestart", "prestart_worker_first_driver", "enable_metrics_collection")


@contextmanager
def embedded_ray(**options: Any) -> Iterator[None]:
    import torch

    with ExitStack() as stack:
        # A token for this run alone keeps the machine's other users out, and nothing is written to ~/.ray.
        tokens = AuthenticationTokenLoader.instance()
        stack.callback(tokens.reset_cache)
        stack.enter_context(patch.dict(os.environ, ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32)))
        tokens.reset_cache()
        os.environ.pop("GLOO_SOCKET_IFNAME", None)  # gloo then takes the node's address, which is loopback
        # Ray read the variable when it was imported.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # The dashboard's process asks three cloud metadata addresses who hosts it, even with usage stats off and
        # include_dashboard=False. A run needs nothing from it.
        stack.enter_context(patch.object(Node, "start_api_server", lambda *_, **__: None))
        # Nor does it need an autoscaler, Ray's copying of logs, or the modules of the dashboard's agent. Together they
        # take four seconds of a core to start.
        for name in ("start_monitor", "start_log_monitor"):
            stack.enter_context(patch.object(Node, name, lambda *_, **__: None))
        stack.enter_context(patch.object(utils, "get_dashboard_dependency_error", ImportError))
        # A SIGTERM to the whole process group, as from `timeout`, must leave the stages alive for long enough to save.
        # So Ray gets a group of its own, whose leader kills it when this process ends and the pipe closes.
        leader = stack.enter_context(Popen(["/bin/sh", "-c", "read line; kill -9 0"], stdin=PIPE, process_group=0))
        in_that_group = partial(services.ConsolePopen, process_group=leader.pid)
        stack.enter_context(patch.object(services, "ConsolePopen", in_that_group))
        stack.callback(_shut_down, set(psutil.Process().children()))
        with _holding_ctrl_c() as pressed:  # Ray's retries swallow a KeyboardInterrupt
            ray.init(
                address="local",
                num_gpus=torch.cuda.device_count(),
                include_dashboard=False,
                _system_config=dict.fromkeys(_UNUSED, False),
                **options,
            )
        if pressed:
            signal.raise_signal(signal.SIGINT)
        yield


def _shut_down(not_ours: set[psutil.Process]) -> None:
    """`ray.shutdown` misses what a half-finished `ray.init` started, and does not wait for the workers."""
    with _holding_ctrl_c():  # a second one must not cut the clean-up short
        ours = []
        for child in set(psutil.Process().children()) - not_ours:
            with suppress(psutil.Error):
                if any(f"{os.sep}ray{os.sep}" in part for part in child.cmdline()[:3]):
                    ours += [child, *child.children(recursive=True)]
        try:
            ray.shutdown()
        finally:
            for process in ours:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(ours, timeout=3)


@contextmanager
def _holding_ctrl_c() -> Iterator[list[int]]:
    """Note each Ctrl-C in a list, and carry on."""
    pressed: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
            stack.callback(signal.signal, signal.SIGINT, before)
        yield pressed
