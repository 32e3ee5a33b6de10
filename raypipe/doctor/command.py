"""The command itself: reading its settings, which needs no torch, and then running the checks."""

import logging
from collections.abc import Iterable
from pathlib import Path

from raypipe.config import Config, Devices, load_config
from raypipe.config.keys import check_key
from raypipe.config.loading import ConfigSource, read_overrides, read_settings
from raypipe.console.display import print_result
from raypipe.console.log_capture import LogCapture
from raypipe.doctor.bug_report import REPORT_TITLE, write_bug_report
from raypipe.doctor.findings import Findings
from raypipe.errors import ConfigError, unknown_name_error
from raypipe.imports import gc_disabled

DOCTOR_KEYS = {
    "device": "cpu or cuda. Default: cuda if the cluster has or can launch a GPU.",
    "stages": "Default: one for each GPU, or without GPUs one for each node, and at least two.",
    "replicas": "Copies of the pipeline. Default: 1.",
    "gpus_per_stage": "Below 1, stages share a GPU. Default: 1, or 0.5 on a lone GPU.",
    "cpus_per_stage": "Default: an equal share of the cores, and at most one beside a GPU.",
    "transport": "nccl, gloo or ray. Default: nccl if each stage has a GPU to itself, else gloo.",
    "precision": "Train in this one alone: fp32, bf16 or fp16. Default: all three.",
    "deterministic": "On GPUs, train with the kernels that repeat bit for bit.",
    "connect_timeout": "Seconds after which a transfer counts as hung. Default: 60.",
    "freeze_timeout": "Seconds after which a silent stage counts as frozen. Default: 20.",
    "node_timeout": "Seconds to wait for devices that are busy or being launched. Default: 60.",
    "out": "A folder or a URI that every stage should be able to see. Default: none is checked.",
}
"""The settings that the checks follow, each with its meaning here."""


def run_doctor(source: ConfigSource, overrides: Iterable[str], report: str | None) -> bool:
    """Print the result of each check, write them to the file `report`, and return whether the devices are sound."""
    config = _load_device_settings(source, overrides)
    report_path = None if report is None else _locate_report(report)
    with gc_disabled():
        from raypipe.doctor.checkup import run_checkup
        from raypipe.transports import TRANSPORTS
    if config.transport is not None and config.transport not in TRANSPORTS:
        raise unknown_name_error("transport", config.transport, TRANSPORTS)

    findings = Findings(print_result)
    findings.details.append(f"Settings: { {key: config.get(key) for key in DOCTOR_KEYS} }")
    with LogCapture() as log_capture:
        log_capture.capture(logging.WARNING)
        try:
            run_checkup(config, findings)
            findings.conclude()
        finally:  # what was found before a Ctrl-C is worth reporting too
            if report_path is not None:
                write_bug_report(report_path, findings, log_capture.unwritten_text)
                print_result(f"The report is in {report_path}.")
    return findings.is_sound


def _load_device_settings(source: ConfigSource, overrides: Iterable[str]) -> Config:
    """Return the settings of a run's config that concern its devices. An override of any other is refused."""
    changes = read_overrides(overrides)
    for key in changes:
        check_key(key)
        if key not in DOCTOR_KEYS:
            raise ConfigError(f"{key} has no effect on `raypipe doctor`, which takes: {', '.join(DOCTOR_KEYS)}.")
    settings = {}
    for key, value in read_settings(source).items():
        if key.partition(".")[0] not in ("sweep", "search"):
            check_key(key)
        if key in DOCTOR_KEYS:
            settings[key] = value
    config = load_config(settings | changes | {"model": "-", "task": "-"}, required_data=None)
    Devices.of(config, config.device or "cuda", stages=1)  # refuses a transport that can't suit the devices
    return config


def _locate_report(report: str) -> Path:
    path = Path(report).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"--report {report} can't be written. Name a file in a folder that exists.")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(len(REPORT_TITLE))
        if start not in (b"", REPORT_TITLE.encode()):
            raise ConfigError(f"--report {report} would overwrite a file that is not a report. Name a new file.")
    return path
