"""Telling a sweep whose trials run alone what `search.share` would gain."""

import logging
from collections import Counter
from collections.abc import Sequence

from raypipe.config import Devices
from raypipe.config.resolved import resolve
from raypipe.console.display import Display
from raypipe.engine.devices import DeviceInfo
from raypipe.planner.choose import choose_plan
from raypipe.planner.hardware import DescribedHardware
from raypipe.planner.sharing import SharingPlanner
from raypipe.runtime.cluster import Cluster
from raypipe.runtime.reservation import count_stages_on_nodes
from raypipe.runtime.resources import choose_trial_resources
from raypipe.sweep.sharing import SharingGroup

_log = logging.getLogger(__name__)
_MIN_GAIN_TO_MENTION = 1.05


def suggest_sharing(
    group: SharingGroup, parallel: int | None, measured: Sequence[DeviceInfo], cluster: Cluster, display: Display
) -> None:
    """Say what a group would gain, unless its trials run side by side on more devices than it would use."""
    devices, resources = choose_trial_resources(group.workloads[0].config, cluster)
    runs_side_by_side = parallel != 1 and count_stages_on_nodes(resources) >= 2 * devices.workers
    if devices.stages == 1 or runs_side_by_side:
        return
    display.start_phase("Simulating the trials")
    try:
        hint = _describe_gain(group, devices, measured)
    except Exception:  # the trials don't depend on it
        _log.exception("Sharing could not be simulated")
        return
    if hint is not None:
        is_limited = parallel is not None and parallel < group.limit_trials_at_once(devices.stages, None)
        display.info(f"{hint} For that, also leave search.parallel out." if is_limited else hint)


def _describe_gain(group: SharingGroup, devices: Devices, measured: Sequence[DeviceInfo]) -> str | None:
    """Return a hint of what `search.share` would gain for a group, if that is worth saying.

    It is simulated for the commonest kind of trial, from counted arithmetic. `measured` has the devices, if known.
    """
    ((kind, _),) = Counter(group.kinds.values()).most_common(1)
    workload = group.workloads[kind]
    job = workload.to_job(resolve(workload.config, devices, all(device.has_bf16 for device in measured)))
    hardware = DescribedHardware(job)
    if measured and job.config.memory is None:
        hardware.memory = [device.memory for device in measured[: len(hardware.memory)]]
    shared = SharingPlanner([job], lambda _: hardware).plan(
        group.limit_trials_at_once(devices.stages, None), min_trials=2
    )
    if shared is None:
        return None
    gain = choose_plan(job, hardware).step_seconds / shared.step_seconds
    if gain < _MIN_GAIN_TO_MENTION:
        return None
    return (
        f"With search.share=true, {len(group.trials)} of these trials would load their model once and run "
        f"{shared.trials_at_once} at a time on one pipeline. By simulation they would train {gain:.2f} times as fast, "
        "to the same results."
    )
