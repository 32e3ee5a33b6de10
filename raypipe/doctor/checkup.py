"""The order of the checks, and the stages on which they run."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from raypipe.config import Config, Devices
from raypipe.doctor.bug_report import list_variables
from raypipe.doctor.devices import advise_on_device_error, check_devices, explain_missing_gpus, list_libraries
from raypipe.doctor.findings import Findings, Verdict
from raypipe.doctor.training import TOLERANCES, TinyRun, describe_training
from raypipe.doctor.transfers import check_links
from raypipe.engine.pipeline import Pipeline
from raypipe.errors import ConfigError, LinkSetupError, RaypipeError
from raypipe.io.storage import locate
from raypipe.messages import first_line, plural
from raypipe.runtime.cluster import Cluster, connect
from raypipe.runtime.launcher import start_actors_in_group
from raypipe.runtime.remote_pipeline import RemotePipeline
from raypipe.runtime.reservation import count_stages_on_nodes, describe_wait, reserve_group
from raypipe.runtime.resources import DEFAULT_CPU_STAGES, Resources, choose_devices, choose_stage_resources

_MIN_RESERVATION_SECONDS = 5
_WITHOUT_P2P = {"NCCL_P2P_DISABLE": "1"}


def run_checkup(config: Config, findings: Findings) -> None:
    """Run every check on the devices that `config` chooses. Nothing that goes wrong with them is raised."""
    libraries = ", ".join(f"{name} {version}" for name, version in list_libraries().items())
    findings.add(Verdict.OK, f"{libraries}.")
    findings.details.append(f"This command: environment {list_variables()}")
    try:
        with connect() as cluster:
            _Checkup(config, cluster, findings).run()
    except RaypipeError as error:
        if isinstance(error, ConfigError):  # it names its fix
            advice = explain_missing_gpus() if "no GPU was found" in str(error) else ""
        else:
            advice = advise_on_device_error(str(error))
        findings.add(Verdict.FAILED, first_line(error) + ".", advice)
        findings.add(Verdict.NOT_CHECKED, "The remaining devices, links and training.")


class _Checkup:
    """The checks on one cluster."""

    def __init__(self, config: Config, cluster: Cluster, findings: Findings) -> None:
        self._config = config
        self._cluster = cluster
        self._findings = findings
        self._has_checked_devices = False

    def run(self) -> None:
        cluster = self._cluster
        nodes = plural(len(cluster.cpus_by_node), "node") if cluster.may_grow else "this machine"
        gpus = plural(int(sum(cluster.gpus_by_node)), "GPU")
        self._findings.add(Verdict.OK, f"Ray on {nodes}: {sum(cluster.cpus_by_node):g} cores and {gpus}.")

        devices = self._choose_devices()
        resources = choose_stage_resources(devices, cluster)
        self._findings.subject = "GPUs" if devices.device == "cuda" else "CPUs"
        strategy = "SPREAD" if self._config.stages is None else "PACK"
        with reserve_group(resources, devices.workers, strategy) as group:
            self._wait_for(group, resources, devices.workers)
            self._check_with_remedies(group, devices)
        self._list_what_was_left_out(devices)

    def _wait_for(self, group: Any, resources: Resources, workers: int) -> None:
        """Wait up to `node_timeout` for a placement group. Raise `ConfigError` if it does not come."""
        if group.wait(_MIN_RESERVATION_SECONDS):
            return
        timeout = self._config.node_timeout
        self._findings.note(f"{describe_wait(resources, workers)} This waits up to node_timeout={timeout:g} s.")
        if group.wait(max(timeout - _MIN_RESERVATION_SECONDS, 1)):
            return
        room = count_stages_on_nodes(resources)
        if room >= workers:
            raise ConfigError("Other work holds the devices. Try again when it has ended, or raise node_timeout.")
        raise ConfigError(
            f"Even when idle, the nodes that are up have room for {room} of the {plural(workers, 'stage')}. Lower "
            "stages or cpus_per_stage, or raise node_timeout if more nodes are being launched."
        )

    def _choose_devices(self) -> Devices:
        """Return the devices of a run, except that by default every node gets a stage, and a lone GPU gets two."""
        config = self._config
        devices = choose_devices(config, self._cluster)
        if config.stages is not None:
            return devices
        if devices.device == "cpu":
            nodes = sum(cpus > 0 for cpus in self._cluster.cpus_by_node)
            return replace(devices, stages=max(DEFAULT_CPU_STAGES, nodes), cpus_per_stage=self._choose_cores(nodes))
        if devices.workers == 1 and config.transport != "nccl":
            return choose_devices(config.with_changes(stages=2, gpus_per_stage=0.5), self._cluster)
        return devices

    def _choose_cores(self, nodes: int) -> float | None:
        """Return a share of cores that even the smallest node has."""
        if self._config.cpus_per_stage is not None or nodes < DEFAULT_CPU_STAGES:
            return self._config.cpus_per_stage
        return min(cpus for cpus in self._cluster.cpus_by_node if cpus > 0) / self._config.replicas

    def _check_with_remedies(self, group: Any, devices: Devices) -> None:
        """Check the links and training. If a link fails, try what may work instead, each on new stages."""
        if self._try_transport(group, devices):
            return
        if devices.transport == "nccl" and _WITHOUT_P2P.keys().isdisjoint(os.environ):
            with patch.dict(os.environ, _WITHOUT_P2P):
                if self._try_transport(group, devices, " with NCCL_P2P_DISABLE=1"):
                    return
        other_transport = "ray" if devices.transport == "gloo" else "gloo"
        if not self._try_transport(group, replace(devices, transport=other_transport)):
            self._findings.add(Verdict.NOT_CHECKED, "Training: no transport works.")

    def _try_transport(self, group: Any, devices: Devices, condition: str = "") -> bool:
        """Start stages and run the checks on them. Return False if their links don't open."""
        try:
            with self._start_stages(group, devices) as pipeline:
                check_links(pipeline, devices.transport, self._findings, condition)
                self._check_training(pipeline, devices)
        except LinkSetupError as error:
            if condition:
                self._findings.add(Verdict.FAILED, f"Also{condition}: {error.problem}")
            else:
                self._findings.add(Verdict.FAILED, error.problem, error.advice)
            return False
        return True

    @contextmanager
    def _start_stages(self, group: Any, devices: Devices) -> Iterator[RemotePipeline]:
        with start_actors_in_group(group, range(devices.workers), self._config, devices, print) as pipeline:
            if not self._has_checked_devices:
                self._has_checked_devices = True
                check_devices(pipeline, devices.device, self._config.device is None, self._findings)
                self._check_out(pipeline)
            yield pipeline

    def _check_training(self, pipeline: Pipeline, devices: Devices) -> None:
        lacks_bf16 = devices.device == "cuda" and not all(device.has_bf16 for device in pipeline.devices)
        precisions = list(TOLERANCES) if self._config.precision is None else [self._config.precision]
        with TemporaryDirectory() as folder:
            tiny_run = TinyRun(Path(folder), self._config, devices)
            for precision in precisions:
                subject = describe_training(devices, precision)
                if precision != "bf16" or not lacks_bf16:
                    tiny_run.check(pipeline, devices, precision, self._findings)
                elif self._config.precision is None:
                    self._findings.add(Verdict.NOT_CHECKED, f"{subject}: a GPU lacks bf16, so runs default to fp32.")
                else:
                    self._findings.add(Verdict.FAILED, f"{subject}: a GPU lacks bf16.", "Set precision=fp16 or fp32.")

    def _check_out(self, pipeline: Pipeline) -> None:
        """Check that every stage can see a file under `out`, and leave no trace of it."""
        if self._config.out is None:
            if self._cluster.may_grow:
                self._findings.add(Verdict.NOT_CHECKED, "Whether all nodes can see a run's folder: set out.")
            return
        try:
            folder = locate(self._config.out)
            while isinstance(folder, Path) and not folder.exists():
                folder = folder.parent
            file = folder / f".doctor-{uuid.uuid4().hex}"
            file.write_bytes(file.name.encode())
            try:
                pipeline.check_visible(file)
            finally:
                file.unlink()
        except ConfigError as error:
            self._findings.add(Verdict.FAILED, str(error))
        except OSError as error:
            problem = f"out={self._config.out} can't be written: {error.strerror or first_line(error)}."
            self._findings.add(Verdict.FAILED, problem, "Name a folder or a bucket to which you may write.")
        else:
            self._findings.add(Verdict.OK, f"Every stage can see out={self._config.out}.")

    def _list_what_was_left_out(self, devices: Devices) -> None:
        gpus = sum(self._cluster.gpus_by_node)
        left_out = []
        if devices.device == "cpu" and self._config.device:
            left_out.append("GPUs and NCCL: device=cpu is set.")
        elif devices.device == "cpu":
            left_out.append(f"GPUs and NCCL: Ray has no GPU. {explain_missing_gpus()}")
        elif devices.workers * devices.gpus_per_stage <= gpus - 1:
            left_out.append("The GPUs that got no stage. Leave stages out to check them all.")
        if devices.device == "cuda" and devices.transport != "nccl":
            left_out.append(f"NCCL: {'another transport is set' if self._config.transport else 'stages share a GPU'}.")
        if self._config.precision is not None:
            left_out.append(f"Other precisions than {self._config.precision}.")
        if self._cluster.limits is not None:
            left_out.append("Nodes that the autoscaler has not launched. Set stages to have it launch some.")
        left_out.append("Whether your model fits: `raypipe plan` predicts that.")
        for text in left_out:
            self._findings.add(Verdict.NOT_CHECKED, text)
