"""Paths under `ray job submit --working-dir`. Such a job runs in a temporary copy of that folder, new each time."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from raypipe.errors import ConfigError
from raypipe.io.storage import Location, LocationName, locate

_JOB_FOLDER = re.compile(r'[^"]*/runtime_resources/working_dir_files/[^/"]+')


def locate_output(name: LocationName) -> Location:
    """Return the location for results of that name. It is never in a job's temporary folder, which Ray deletes."""
    location = locate(name)
    match = _JOB_FOLDER.match(os.getcwd())
    if match is None or not isinstance(location, Path):
        return location

    job_folder = Path(match[0])
    ray_session_folder = job_folder.parents[2]
    if not location.is_relative_to(ray_session_folder):
        return location
    if not location.is_relative_to(job_folder):
        raise ConfigError(f"{name} is in Ray's temporary folder, which is deleted. Name an absolute folder or a URI.")

    substitute = Path.home() / "raypipe-results" / location.relative_to(job_folder)
    print(
        f"Warning: {name} is in the job's temporary folder, which Ray deletes, so {substitute} on this node takes its "
        "place. To choose for yourself, name an absolute folder or a URI.",
        file=sys.stderr,
        flush=True,
    )
    return substitute


def strip_ray_job_folder(value: Any) -> Any:
    """Return a setting's value with "." for the job's temporary folder, so that it is the same at each submission."""
    if "working_dir_files" not in str(value):
        return value
    return json.loads(_JOB_FOLDER.sub(".", json.dumps(value)))
