"""What `raypipe.train` and `raypipe.evaluate` return."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raypipe.io.storage import Location

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Result:
    path: Location
    """The run folder: a `Path`, unless `out` is a URI. The trained model is in `path / "model"`."""
    metrics: dict[str, float]
    """The last evaluation's `eval_loss` and task metrics, the last finite training `loss`, and `total_time`.

    Of several evaluation sets, the first gives these names, and each also gives its own, such as `test_acc`.
    """
    steps: "pd.DataFrame" = field(repr=False)
    """steps.parquet: a row per optimizer step."""
    evals: "pd.DataFrame" = field(repr=False)
    """evals.parquet: a row per evaluation and set."""
