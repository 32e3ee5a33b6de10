"""A report's files: each table in each format, the plots, and one page that holds them all."""

import base64
import io
import re
import warnings
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import matplotlib

from raypipe.io.atomic import atomic_write, write_text
from raypipe.io.storage import Location
from raypipe.report.canvas import STYLE, Plot
from raypipe.report.comparisons import comparisons
from raypipe.report.curves import curves
from raypipe.report.formats import FORMATS, Table, printable
from raypipe.report.study import Study
from raypipe.report.time_to_target import Race

_PIXELS_PER_INCH = 110  # on the page
_OWN_PLOT = re.compile(
    r"((score|time)_(bars|by_\w+)|score_against_time|(loss|score|gap|grad_norm)_per_(step|epoch|stage)|stage_time)\.(png|pdf)"
)


def write_files(
    folder: Location,
    title: str,
    race: Race,
    notices: list[str],
    tables: list[Table],
    appendix: list[Table],
    picture_forms: Sequence[str],
) -> None:
    study, pictures = race.study, folder / "plots"
    pictures.mkdir(parents=True, exist_ok=True)
    for table in (*tables, *appendix):
        for suffix, write in FORMATS.values():
            write_text(folder / f"{table.name}.{suffix}", write(table))
    for earlier in [each for each in pictures.iterdir() if picture_forms and _OWN_PLOT.fullmatch(each.name)]:
        earlier.unlink()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs that the font lacks, and of panels with nothing in them
        plots = filter(None, [*curves(study, race.target), *comparisons(study)]) if picture_forms else ()
        drawn = [_drawn(plot, pictures, picture_forms) for plot in plots]
    template = jinja2.Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True)
    texts = {"title": printable(title), "subtitle": _subtitle(study), "advice": race.advice(), "warnings": notices}
    write_text(folder / "index.html", template.render(**texts, tables=tables, plots=drawn, appendix=appendix))


def _drawn(plot: Plot, folder: Location, forms: Sequence[str]) -> tuple[Any, ...]:
    contents, layout = {}, plot.figure.get_layout_engine()
    assert layout is not None
    layout.execute(plot.figure)
    plot.figure.set_layout_engine(None)  # or each saving would draw it twice, to lay it out again
    for form in dict.fromkeys(["png", *forms]):
        plot.figure.savefig(buffer := io.BytesIO(), format=form)
        contents[form] = buffer.getvalue()
    for form in forms:
        with atomic_write(folder / f"{plot.name}.{form}") as scratch:
            scratch.write_bytes(contents[form])
    return plot, round(plot.figure.get_figwidth() * _PIXELS_PER_INCH), base64.b64encode(contents["png"]).decode()


def _subtitle(study: Study) -> str:
    trials, groups = len(study.trials), study.groups.ngroups
    models, tasks = (", ".join(study.trials[key].dropna().unique()[:3]) for key in ("model", "task"))
    return (
        f"{trials:,} trial{'s' * (trials > 1)} in {groups:,} group{'s' * (groups > 1)}. Model: {models}. Task: {tasks}."
    )
