"""A whole report: its text for the terminal, and its files, which are the tables, the plots and one page with both."""

import base64
import io
import re
import warnings
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
import matplotlib

from raypipe.io.atomic import atomic_write, write_text
from raypipe.io.storage import Location
from raypipe.messages import plural
from raypipe.report import summary
from raypipe.report.best_trial import describe_best_trial, make_repeat_command
from raypipe.report.comparison_plots import draw_comparison_plots
from raypipe.report.curve_plots import draw_curve_plots
from raypipe.report.formats import TABLE_FORMATS, escape_unprintable, to_text
from raypipe.report.key_plots import draw_key_plot
from raypipe.report.key_scores import KeyScores, get_file_stem
from raypipe.report.plotting import STYLE, Plot
from raypipe.report.time_to_target import TimeToTarget
from raypipe.report.trials import TrialSet
from raypipe.results.sweep_tables import get_setting_types

_PAGE_PIXELS_PER_INCH = 110
_MAX_NAMES_IN_SUBTITLE = 3
_PLOT_FILE_NAME = re.compile(
    r"((score|time)_(bars|by_\w+)|score_against_time|(loss|score|gap|grad_norm)_per_(step|epoch|stage)|stage_time)"
    r"\.(png|pdf)"
)
"""The names of the plots that a report may write, beside those of swept keys. Any other file is the user's."""


class _EmbeddedPlot(NamedTuple):
    """A plot as page.html shows it."""

    name: str
    title: str
    caption: str
    width_pixels: int
    png_base64: str


class Report:
    """The tables, the advice and the warnings about a set of trials."""

    def __init__(
        self, title: str, trial_set: TrialSet, time_to_target: TimeToTarget, statistics: Sequence[str]
    ) -> None:
        self._title = title
        self._trial_set = trial_set
        self._target = time_to_target.target
        self._advice = time_to_target.make_advice()
        self._repeat = None
        best_trial = describe_best_trial(trial_set)
        if best_trial is not None:
            self._advice.append(best_trial)
            self._repeat = make_repeat_command(trial_set)
        self._key_scores = [KeyScores(trial_set, key) for key in trial_set.swept_keys]
        self._key_tables = [scores.make_table() for scores in self._key_scores]
        self._summary = summary.make_summary_table(trial_set, statistics)
        self._speed = time_to_target.make_table()
        possible_warnings = [
            trial_set.unfinished_warning(),
            trial_set.left_out_warning(),
            summary.mixed_groups_warning(trial_set),
            summary.unfair_comparison_warning(trial_set),
            summary.unlike_eval_data_warning(trial_set),
            time_to_target.shared_times_warning(),
            time_to_target.easy_target_warning(),
        ]
        self.warnings = [escape_unprintable(warning) for warning in possible_warnings if warning]

    def format_for_terminal(self, table_format: str) -> str:
        """Return the main tables and the advice as text. In any other format, return the summary table alone."""
        if table_format != "text":
            return TABLE_FORMATS[table_format].render(self._summary)
        blocks = []
        varied_settings = summary.make_settings_table(self._trial_set, varied_only=True)
        for table in (self._summary, self._speed, varied_settings, *self._key_tables):
            if table.rows:
                heading = f"{table.title}. {table.note}".strip()
                blocks.append(f"{escape_unprintable(heading)}\n\n{to_text(table)}")
        blocks.append("".join(f"{escape_unprintable(line)}\n" for line in self._advice))
        if self._repeat is not None:
            blocks.append(f"{escape_unprintable(self._repeat.introduction)}\n  {self._repeat.command}\n")
        return "\n".join(blocks)

    def write(self, folder: Location, plot_formats: Sequence[str]) -> Location:
        """Write each table in every format, each plot in `plot_formats`, and index.html. Return that page's path."""
        tables = [self._summary, self._speed]
        appendix = [
            summary.make_settings_table(self._trial_set, varied_only=False),
            summary.make_trials_table(self._trial_set),
        ]
        plots_folder = folder / "plots"
        plots_folder.mkdir(parents=True, exist_ok=True)
        _remove_key_files(folder, [table_format.extension for table_format in TABLE_FORMATS.values()])
        for table in tables + self._key_tables + appendix:
            for table_format in TABLE_FORMATS.values():
                write_text(folder / f"{table.name}.{table_format.extension}", table_format.render(table))
        plots = self._write_plots(plots_folder, plot_formats) if plot_formats else []
        plots_by_name = {plot.name: plot for plot in plots}
        key_sections = [(table, plots_by_name.pop(table.name, None)) for table in self._key_tables]

        template_text = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        html = jinja2.Template(template_text, autoescape=True).render(
            title=escape_unprintable(self._title),
            subtitle=self._make_subtitle(),
            warnings=self.warnings,
            advice=self._advice,
            repeat=self._repeat,
            key_sections=key_sections,
            tables=tables,
            plots=list(plots_by_name.values()),
            appendix=appendix,
        )
        page = folder / "index.html"
        write_text(page, html)
        return page

    def _write_plots(self, folder: Location, plot_formats: Sequence[str]) -> list[_EmbeddedPlot]:
        """Replace the plots of any earlier report in `folder`, and return the new ones for the page."""
        for file_name in [path.name for path in folder.iterdir()]:
            if _PLOT_FILE_NAME.fullmatch(file_name):
                (folder / file_name).unlink()
        _remove_key_files(folder, ["png", "pdf"])
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # matplotlib warns of glyphs that the font lacks, and of empty panels.
            plots = draw_curve_plots(self._trial_set, self._target) + draw_comparison_plots(self._trial_set)
            plots += [draw_key_plot(scores) for scores in self._key_scores]
            return [_save_plot(plot, folder, plot_formats) for plot in plots]

    def _make_subtitle(self) -> str:
        trials = self._trial_set.trials
        models = ", ".join(trials["model"].dropna().unique()[:_MAX_NAMES_IN_SUBTITLE])
        tasks = ", ".join(trials["task"].dropna().unique()[:_MAX_NAMES_IN_SUBTITLE])
        counts = f"{plural(len(trials), 'trial')} in {plural(self._trial_set.groups.ngroups, 'group')}"
        return f"{counts}. Model: {models}. Task: {tasks}."


def _remove_key_files(folder: Location, extensions: Sequence[str]) -> None:
    """Remove the tables or the plots that an earlier report wrote for its swept keys, which may have been others."""
    stems = {get_file_stem(key) for key in get_setting_types()}
    for file_name in [path.name for path in folder.iterdir()]:
        stem, _, extension = file_name.rpartition(".")
        if stem in stems and extension in extensions:
            (folder / file_name).unlink()


def _save_plot(plot: Plot, folder: Location, plot_formats: Sequence[str]) -> _EmbeddedPlot:
    """Write a file for each format, and return the plot for the page, which always shows a PNG."""
    figure = plot.figure
    layout_engine = figure.get_layout_engine()
    assert layout_engine is not None
    layout_engine.execute(figure)
    figure.set_layout_engine(None)  # Otherwise each save would draw the figure twice, to lay it out again.

    contents = {}
    for plot_format in dict.fromkeys(["png", *plot_formats]):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=plot_format)
        contents[plot_format] = buffer.getvalue()
    for plot_format in plot_formats:
        with atomic_write(folder / f"{plot.name}.{plot_format}") as scratch:
            scratch.write_bytes(contents[plot_format])
    return _EmbeddedPlot(
        name=plot.name,
        title=plot.title,
        caption=plot.caption,
        width_pixels=round(figure.get_figwidth() * _PAGE_PIXELS_PER_INCH),
        png_base64=base64.b64encode(contents["png"]).decode(),
    )
