"""The entry point of reports."""

import sys
from collections.abc import Iterable, Sequence

from raypipe.errors import ConfigError
from raypipe.io.job_paths import output_location
from raypipe.io.storage import Location
from raypipe.messages import did_you_mean
from raypipe.results.loading import Folder, places_of

Names = str | Sequence[str]
"""A list, or one text with commas."""


def write_report(
    folders: Folder | Iterable[Folder],
    *,
    by: Names = ("alg", "batch", "agg"),
    metrics: Names = (),
    stats: Names = ("count", "mean", "std", "min", "max"),
    score: str | None = None,
    target: float | None = None,
    baseline: str | None = None,
    form: str = "text",
    plots: Names = ("png",),
    out: Folder | None = None,
    quiet: bool = False,
) -> Location:
    """Write the tables and plots of runs or sweeps, print the summary, and return the path of index.html.

    The arguments are the options of `raypipe report`, with `form` for `--format`.
    """
    from raypipe.report import summary
    from raypipe.report.formats import FORMATS, as_text, printable
    from raypipe.report.study import Study
    from raypipe.report.time_to_target import Race
    from raypipe.report.writing import write_files

    places, statistics = places_of([folders]), _chosen("--stats", stats, summary.STATISTICS)
    (form, *_), pictures = _chosen("--format", [form], FORMATS), _chosen("--plots", plots, ("png", "pdf", "none"))
    if not _listed(by):
        raise ConfigError("--by names nothing. Name a setting, as in --by alg,batch.")
    study = Study.of(places, _listed(by), _listed(metrics), score)
    race, folder = Race.of(study, target, baseline), places[0] / "report" if out is None else output_location(out)
    if folder.is_file():
        raise ConfigError(f"{folder} is a file. Name a folder with --out.")
    unfinished = "No trial is done, so this reports those that are unfinished." * (
        "done" not in {*study.trials["status"]}
    )
    notices = [
        printable(each)
        for each in (unfinished, study.left_out, summary.mixing(study), summary.unfairness(study), race.doubt())
        if each
    ]
    tables = [summary.summary(study, statistics), race.table()]
    appendix = [summary.settings(study, varied_only=False), summary.trial_list(study)]
    title = ", ".join(each.name for each in places)
    write_files(folder, title, race, notices, tables, appendix, [each for each in pictures if each != "none"])
    if not quiet:
        shown = [each for each in (*tables, summary.settings(study, varied_only=True)) if each.rows]
        blocks = [f"{each.title}. {each.note}".strip() + f"\n\n{as_text(each)}" for each in shown]
        blocks += ["".join(f"{printable(line)}\n" for line in race.advice())]
        print("\n".join(blocks) if form == "text" else FORMATS[form].write(tables[0]), end="", flush=True)
        lines = [*(f"Warning: {each}" for each in notices), f"Report: {printable(str(folder / 'index.html'))}"]
        print(*lines, sep="\n", file=sys.stderr)
    return folder / "index.html"


def _listed(names: Names) -> list[str]:
    return [each.strip() for each in (names.split(",") if isinstance(names, str) else names) if each.strip()]


def _chosen(option: str, names: Names, known: Iterable[str]) -> list[str]:
    for name in (each for each in _listed(names) or [""] if each not in known):
        raise ConfigError(f"{option} can't be '{name}'.{did_you_mean(name, known)} Choose from: {', '.join(known)}.")
    return list(dict.fromkeys(_listed(names)))
