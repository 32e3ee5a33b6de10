"""What the driver writes to a tracker's process, as JSON lines: a `TrackedRun`, then `Entry`s, then an `Ending`."""

from typing import Any, Literal, NamedTuple

Ending = Literal["finished", "stopped", "failed"]
PACKAGES = ("wandb", "mlflow")
"""The values of `report_to` that have a process. Each is also the name of its package, and of raypipe's extra."""
WITHHELD_URI_VARIABLE = "RAYPIPE_MLFLOW_URI_WITHHELD"
"""Set for a trial whose sweep has an `MLFLOW_TRACKING_URI` that it does not pass on."""


class TrackedRun(NamedTuple):
    """A run as a tracker is to know it."""

    id: str
    """It is the same whenever the run is resumed."""
    name: str
    settings: dict[str, Any]
    group: str | None
    """The folder of the sweep that it is a trial of."""
    scratch_folder: str
    """Where a client may keep its files."""


class Entry(NamedTuple):
    """Some numbers of one step."""

    step: int
    scalars: dict[str, float]
    is_history: bool
    """Whether it is from before a resume, and so may have been sent already."""
