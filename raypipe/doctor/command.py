"""The command itself: reading its settings, which needs no torch, and then running the checks."""

from collections.abc import Iterable
from pathlib import Path

from raypipe.config import Config, Trait, keys_with, load_config
from raypipe.config.keys import check_key
from raypipe.config.loading import ConfigSource, read_overrides, read_settings
from raypipe.console.display import print_result
from raypipe.console.log_capture import LogCapture
from raypipe.doctor.bug_report import write_bug_report
from raypipe.doctor.findings import Findings
from raypipe.errors import ConfigError, unknown_name_error
from raypipe.imports import gc_disabled

DOCTOR_KEYS = (
    *keys_with(Trait.DEVICES),
    "transport",
    "precision",
    "deterministic",
    "connect_timeout",
    "freeze_timeout",
    "node_timeout",
    "out",
)
"""The settings that the checks follow."""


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
        log_capture.capture()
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
    settings = {key: value for key, value in read_settings(source).items() if key in DOCTOR_KEYS}
    return load_config(settings | changes | {"model": "-", "task": "-"}, required_data=None)


def _locate_report(report: str) -> Path:
    path = Path(report).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"--report {report} can't be written. Name a file in a folder that exists.")
    return path
