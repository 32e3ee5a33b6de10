"""`raypipe.write_report`, which is also the `raypipe report` command.

The other modules of this package need pandas and matplotlib. They are imported on first use, to keep `import raypipe`
quick.
"""

import sys
from collections.abc import Collection, Iterable, Sequence

from raypipe.errors import ConfigError
from raypipe.io.ray_job_paths import locate_output
from raypipe.io.storage import Location, LocationName
from raypipe.messages import did_you_mean
from raypipe.results.loading import locate_folders

Names = str | Sequence[str]
"""A list of names, or one string with commas between them."""


def write_report(
    folders: LocationName | Iterable[LocationName],
    *,
    by: Names = ("alg", "batch", "agg"),
    metrics: Names = (),
    stats: Names = ("count", "mean", "std", "min", "max"),
    score: str | None = None,
    target: float | None = None,
    baseline: str | None = None,
    form: str = "text",
    plots: Names = ("png",),
    out: LocationName | None = None,
    quiet: bool = False,
) -> Location:
    """Write the tables and plots of runs or sweeps, print the summary, and return the path of index.html.

    The arguments are the options of `raypipe report`, with `form` for `--format`.
    """
    from raypipe.report.formats import TABLE_FORMATS, escape_unprintable
    from raypipe.report.summary import STATISTICS
    from raypipe.report.time_to_target import TimeToTarget
    from raypipe.report.trials import TrialSet
    from raypipe.report.writing import Report

    input_folders = locate_folders([folders])
    statistics = _parse_choices("--stats", stats, STATISTICS)
    table_format = _parse_choices("--format", [form], TABLE_FORMATS)[0]
    plot_formats = _parse_choices("--plots", plots, ("png", "pdf", "none"))
    group_keys = _split_names(by)
    if not group_keys:
        raise ConfigError("--by names nothing. Name a setting, as in --by alg,batch.")

    trial_set = TrialSet.load(input_folders, group_keys, _split_names(metrics), score)
    time_to_target = TimeToTarget.compute(trial_set, target, baseline)
    out_folder = input_folders[0] / "report" if out is None else locate_output(out)
    if out_folder.is_file():
        raise ConfigError(f"{out_folder} is a file. Name a folder with --out.")

    title = ", ".join(folder.name for folder in input_folders)
    report = Report(title, trial_set, time_to_target, statistics)
    page = report.write(out_folder, plot_formats=[name for name in plot_formats if name != "none"])
    if not quiet:
        print(report.format_for_terminal(table_format), end="", flush=True)
        for warning in report.warnings:
            print(f"Warning: {warning}", file=sys.stderr)
        print(f"Report: {escape_unprintable(str(page))}", file=sys.stderr)
    return page


def _split_names(names: Names) -> list[str]:
    if isinstance(names, str):
        names = names.split(",")
    return [name.strip() for name in names if name.strip()]


def _parse_choices(option: str, names: Names, choices: Collection[str]) -> list[str]:
    """Return the distinct names given for an option. There must be at least one, and all must be among `choices`."""
    given = _split_names(names) or [""]
    for name in given:
        if name not in choices:
            raise ConfigError(
                f"{option} can't be '{name}'.{did_you_mean(name, choices)} Choose from: {', '.join(choices)}."
            )
    return list(dict.fromkeys(given))
