"""The environment variables of a stage's process."""

import os

from raypipe.config import Config, Devices
from raypipe.engine.cpu_heap import choose_heap
from raypipe.engine.memory import GPU_ALLOCATOR_VARIABLES

_NODE_VARIABLES = ("NCCL_HOSTID",)  # these describe the node on which they are set


def make_actor_environment(config: Config, devices: Devices, threads: int) -> dict[str, str]:
    """Return the variables that must be set before a stage's process starts."""
    environment = {"OMP_NUM_THREADS": str(threads)}
    if devices.device == "cpu":
        environment.update(choose_heap(config).environment)
    if config.deterministic:
        environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return environment


def make_default_environment(device_type: str) -> dict[str, str]:
    """Return the variables that a stage sets before it imports torch, unless its node has set them.

    Ray does not pass the driver's environment on to a cluster. NCCL's variables are passed here, so that setting one
    in front of the command works on a cluster as it does on one machine.
    """
    if device_type != "cuda":
        return {}
    environment = {}
    for name, value in os.environ.items():
        is_for_nccl = name.startswith(("NCCL_", "TORCH_NCCL_")) and name not in _NODE_VARIABLES
        if is_for_nccl or name in GPU_ALLOCATOR_VARIABLES:
            environment[name] = value
    return environment
