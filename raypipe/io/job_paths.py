"""Paths under `ray job submit --working-dir`. Such a job runs in a temporary copy of that folder, new each time."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from raypipe.errors import ConfigError
from raypipe.io.storage import Location, Remote, locate

_COPY = re.compile(r'[^"]*/runtime_resources/working_dir_files/[^/"]+')


def output_location(name: "str | os.PathLike[str] | Remote") -> Location:
    """Where results of that name are kept: never in the temporary copy, which Ray deletes."""
    place, job = locate(name), _COPY.match(os.getcwd())
    if not isinstance(place, Path) or job is None or not place.is_relative_to(Path(job[0]).parents[2]):
        return place
    if not place.is_relative_to(job[0]):
        raise ConfigError(f"{name} is in Ray's temporary folder, which is deleted. Name an absolute folder or a URI.")
    kept = Path.home() / "raypipe-results" / place.relative_to(job[0])
    print(
        f"Warning: {name} is in the job's temporary folder, which Ray deletes, so {kept} on this node takes its place. "
        "To choose for yourself, name an absolute folder or a URI.",
        file=sys.stderr,
        flush=True,
    )
    return kept


def without_job_folder(setting: Any) -> Any:
    """The value of a setting in a form that is the same for each submission of a job."""
    return json.loads(_COPY.sub(".", json.dumps(setting))) if "working_dir_files" in str(setting) else setting
