"""A private Ray for one run: it listens on loopback only, calls nothing outside, and leaves no process behind.

Ray is patched in six places, for none of which it has an option: its node's address, its dashboard's process, its
dashboard agent's servers, its autoscaler, the process group of what it starts, and its handler of SIGTERM.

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

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this is what binds Ray to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any other busy program takes nearly all of a stage's core
    "NCCL_SOCKET_IFNAME": "lo",
}
_SYSTEM_CONFIG = {
    # A run uses neither spare worker processes nor Ray's metrics.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
}
_EXIT_WAIT_SECONDS = 3


@contextmanager
def embedded_ray(**init_options: Any) -> Iterator[None]:
    """Start a private Ray on this machine, and end it afterwards. `init_options` go to `ray.init`."""
    import torch

    with _use_new_token(), _stay_on_loopback(), _separate_process_group():
        earlier_children = set(psutil.Process().children())
        try:
            with (
                _hold_signals(signal.SIGINT, signal.SIGTERM) as interrupts,  # Ray's retries would swallow an interrupt
                patch.object(utils, "set_sigterm_handler", lambda handler: None),
            ):
                ray.init(
                    address="local",
                    num_gpus=torch.cuda.device_count(),
                    include_dashboard=False,
                    _system_config=dict(_SYSTEM_CONFIG),  # a copy, because Ray adds to it
                    **init_options,
                )
            if interrupts:
                signal.raise_signal(interrupts[0])
            yield
        finally:
            with _hold_signals(signal.SIGINT):  # a second Ctrl-C must not cut the clean-up short
                _shut_down(earlier_children)


@contextmanager
def _use_new_token() -> Iterator[None]:
    """Give Ray a token for this run alone. It keeps the machine's other users out, and nothing goes to ~/.ray."""
    token_loader = AuthenticationTokenLoader.instance()  # it caches the first token that this process reads
    try:
        with patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex(32)):
            token_loader.reset_cache()
            yield
    finally:
        token_loader.reset_cache()


@contextmanager
def _stay_on_loopback() -> Iterator[None]:
    """Keep Ray, gloo and NCCL from listening on any other address, and from calling one."""
    with (
        patch.dict(os.environ, _ENVIRONMENT),
        # Ray read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER when it was imported. Passing `_node_ip_address` is no way out:
        # Ray replaces a loopback address there by the machine's own.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # The dashboard's process asks three cloud metadata addresses who hosts it, even with usage stats off and
        # include_dashboard=False. A run needs nothing from it.
        patch.object(Node, "start_api_server", lambda *args, **kwargs: None),
        # Unless it takes its dependencies for missing, the dashboard agent accepts jobs on a fixed port, which belongs
        # to any other Ray on this machine. It can also send events and metrics elsewhere.
        patch.object(utils, "get_dashboard_dependency_error", ImportError),
        # The autoscaler, which has no node to launch here, serves its metrics on another fixed port.
        patch.object(Node, "start_monitor", lambda *args, **kwargs: None),
    ):
        os.environ.pop("GLOO_SOCKET_IFNAME", None)  # gloo then takes the node's address, which is loopback
        yield


@contextmanager
def _separate_process_group() -> Iterator[None]:
    """Have Ray start its processes in a process group of their own, which ends when this process does.

    A SIGTERM to the driver's whole group, as from `timeout`, must leave the stages alive for long enough to save. The
    new group's leader is a shell that reads from a pipe. However this process ends, the pipe closes, and the shell
    kills the group.
    """
    with Popen(["/bin/sh", "-c", "read line; kill -9 0"], stdin=PIPE, process_group=0) as leader:
        popen_in_group = partial(services.ConsolePopen, process_group=leader.pid)
        with patch.object(services, "ConsolePopen", popen_in_group):
            yield


def _shut_down(earlier_children: set[psutil.Process]) -> None:
    """End Ray's processes, and wait for them.

    `ray.shutdown` alone misses what a half-finished `ray.init` started, and does not wait for the workers.
    """
    ray_processes = []
    for child in set(psutil.Process().children()) - earlier_children:
        with suppress(psutil.Error):
            if any(f"{os.sep}ray{os.sep}" in arg for arg in child.cmdline()[:3]):
                ray_processes += [child, *child.children(recursive=True)]
    try:
        ray.shutdown()
    finally:
        for process in ray_processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(ray_processes, timeout=_EXIT_WAIT_SECONDS)


@contextmanager
def _hold_signals(*numbers: int) -> Iterator[list[int]]:
    """Yield a list to which each of these signals is added, in the place of interrupting the block."""
    interrupts: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only the main thread gets signals
            for number in numbers:
                previous_handler = signal.signal(number, lambda caught, frame: interrupts.append(caught))
                stack.callback(signal.signal, number, previous_handler)
        yield interrupts
