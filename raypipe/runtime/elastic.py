"""Reserving fewer stages than a run asks for while nodes are missing, and noticing when they return."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from raypipe.config import Config, Devices
from raypipe.engine.pipeline import Notify, Pipeline
from raypipe.messages import plural
from raypipe.runtime.launcher import start_actors_in_group
from raypipe.runtime.reservation import (
    MAX_REMINDER_SECONDS,
    count_free_stages,
    describe_wait,
    is_placed,
    reserve_group,
)
from raypipe.runtime.resources import Resources

_POLL_SECONDS = 1.0
_PLACEMENT_SECONDS = 5.0  # Ray places a group for which there is room well within this
_FIRST_REMINDER_SECONDS = 3.0


@dataclass(frozen=True)
class Reservation:
    """A `Launcher` for devices that are reserved already, and that may be fewer than the run asked for.

    Each missing stage has a request of its own. That keeps the autoscaler trying, and holds a node once it returns.
    """

    devices: Devices
    group: Any
    missing_stages: list[Any]
    """A placement group for each stage that is missing, with a bundle for each replica."""

    def choose_devices(self, config: Config) -> Devices:
        return self.devices

    def start(self, config: Config, devices: Devices, notify: Notify) -> AbstractContextManager[Pipeline]:
        return start_actors_in_group(self.group, range(devices.workers), config, devices, notify)

    def count_returned_stages(self) -> int:
        """Return how many of the missing stages the cluster could hold by now."""
        return sum(is_placed(group) for group in self.missing_stages)


@contextmanager
def reserve_what_is_there(
    devices: Devices, resources: Resources, min_stages: int, patience: float, notify: Notify
) -> Iterator[Reservation]:
    """Reserve all of `devices`, or after `patience` seconds as many stages as fit, down to `min_stages`."""
    with ExitStack() as stack:
        start = time.monotonic()
        next_reminder = start + _FIRST_REMINDER_SECONDS
        stages = devices.stages
        request = stack.enter_context(ExitStack())
        group = request.enter_context(reserve_group(resources, devices.workers))
        while not group.wait(_POLL_SECONDS if stages == devices.stages else _PLACEMENT_SECONDS):
            now = time.monotonic()
            if now > next_reminder:
                notify(describe_wait(resources, devices.workers) + _describe_fallback(devices, min_stages, patience))
                next_reminder = now + MAX_REMINDER_SECONDS
            if now - start < max(patience, _PLACEMENT_SECONDS):  # the last stages' devices take a moment to come free
                continue

            # What is free may lie in pieces that are too small, so a request that failed is followed by a smaller one.
            fewer_stages = min(stages - 1, count_free_stages(resources) // devices.replicas)
            wanted = fewer_stages if fewer_stages >= min_stages else devices.stages
            if wanted != stages:
                stages = wanted
                request.close()
                group = request.enter_context(reserve_group(resources, stages * devices.replicas))

        missing_stages = []
        for _ in range(devices.stages - stages):
            missing_stages.append(stack.enter_context(reserve_group(resources, devices.replicas)))
        yield Reservation(replace(devices, stages=stages), group, missing_stages)


def _describe_fallback(devices: Devices, min_stages: int, patience: float) -> str:
    if min_stages >= devices.stages:
        return ""
    return f" After {patience:g} s, the run goes on as soon as there is room for {plural(min_stages, 'stage')}."
