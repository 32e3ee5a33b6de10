"""Holding the link between the processes of one machine to the speed of a network."""

import argparse
import os
import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

# GPUs then talk through sockets, as they do between machines.
_SOCKETS_ONLY = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}
_NAMESPACE_COMMAND = "unshare --net --map-root-user sh -c 'ip link set lo up && make bench ARGS=...'"


def parse_rate(text: str) -> str:
    """Return a rate from the command line as it is. `tc` would take a bare number for bytes a second."""
    if not re.fullmatch(r"[1-9]\d*[mg]bit", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate. Give one such as 100mbit or 1gbit.")
    return text


@contextmanager
def limited_link(rate: str | None) -> Iterator[None]:
    """Limit the loopback interface to a rate as `tc` writes it, such as "1gbit". Both directions share that rate."""
    if rate is None:
        yield
        return
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit(
            f"--link would slow down other programs. Run it in a network namespace of its own: {_NAMESPACE_COMMAND}"
        )
    _run_tc("add", "tbf", "rate", rate, "burst", "256kb", "latency", "200ms")
    try:
        with patch.dict(os.environ, _SOCKETS_ONLY):
            yield
    finally:
        _run_tc("del")


def _run_tc(action: str, *arguments: str) -> None:
    command = ["tc", "qdisc", action, "dev", "lo", "root", *arguments]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise SystemExit("--link needs the program tc. Install iproute2.") from None
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"{' '.join(command)} failed: {error.stderr.strip()}") from None
