"""The file that `raypipe doctor --report` writes, with no token or secret in it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from raypipe.doctor.findings import Findings
from raypipe.io.atomic import write_text

REPORT_TITLE = "raypipe doctor, report format"
REPORT_FORMAT = 1
_REMOVED = "[removed]"

# Only these variables are listed. They choose devices and transports.
_LISTED_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_", "CUBLAS_", "PYTORCH_", "RAYPIPE_", "OMP_")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH|COOKIE", re.IGNORECASE)
_MIN_SECRET_LENGTH = 6  # a shorter value is a switch, such as RAY_AUTH_MODE=token
_SECRET_PATTERNS = (
    re.compile(r"(?<=://)[^\s/]*(?=@)"),  # the user and password of a URI
    re.compile(r"(?<=://)(?P<keep>[^\s?]*\?)[^\s']+"),  # the query of a URI
    re.compile(r"\bhf_[A-Za-z0-9]{16,}"),
    re.compile(r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"),
    re.compile(r"(?<=Bearer )\S+"),
)


def list_variables() -> dict[str, str]:
    """Return this process's environment variables that bear on its devices and links."""
    variables = {}
    for name, value in sorted(os.environ.items()):
        if name.startswith(_LISTED_PREFIXES) and not _SECRET_NAME.search(name):
            variables[name] = value
    return variables


def write_bug_report(path: Path, findings: Findings, log: str) -> None:
    """Write the findings, their details and the libraries' log to `path`."""
    sections = [f"{REPORT_TITLE} {REPORT_FORMAT}", "\n".join(findings.lines)]
    sections.append("\n".join(["Details:", *findings.details]))
    if log:
        sections.append(f"Log:\n{log}")
    write_text(path, remove_secrets("\n\n".join(sections), os.environ) + "\n")


def remove_secrets(text: str, environment: Mapping[str, str]) -> str:
    """Return `text` without what looks like a credential, and without the value of any variable that may hold one."""
    secrets = []
    for name, value in environment.items():
        if _SECRET_NAME.search(name) and len(value) >= _MIN_SECRET_LENGTH:
            secrets.append(value)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _REMOVED)
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(lambda match: match.groupdict().get("keep", "") + _REMOVED, text)
    return text
