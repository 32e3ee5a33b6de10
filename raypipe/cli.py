"""The `raypipe` command. Each subcommand parses its arguments and calls the Python API."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer
from rich.console import Console

import raypipe
from raypipe.api import describe_data, describe_plan
from raypipe.commands.cache import clear_and_describe, describe_cache
from raypipe.config.keys import KEYS, describe_key
from raypipe.console.display import print_result
from raypipe.doctor.command import DOCTOR_KEYS, run_doctor
from raypipe.errors import RaypipeError, Terminated
from raypipe.imports import freezing_imports

app = typer.Typer(
    help=raypipe.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SETTINGS", help="A YAML file if you have one, then dotted key=value pairs with YAML values."
    ),
]


def _settings_help() -> str:
    lines = ["\b", "Settings:"]  # "\b" keeps the lines of the paragraph as they are
    for key, default, meaning in map(describe_key, KEYS):
        line = f"  {key:<23} {meaning.replace('`', '')}"
        if default:
            line += f" Default: {default}."
        lines.append(line)
    return "\n".join(lines)


_SETTINGS_HELP = _settings_help()
_DOCTOR_HELP = "\b\nSettings:\n" + "\n".join(f"  {key:<23} {meaning}" for key, meaning in DOCTOR_KEYS.items())
_SWEEP_HELP = """\b
Sweep:
  sweep.KEY               A list of values, or {uniform|loguniform|randint: [low, high]}, or {choice: [...]}.
  search.samples          How often the random keys are drawn; each draw goes with the whole grid. Default: 1.
  search.seed             The seed of those draws. Default: 0.
  search.parallel         The most trials at once. Default: as many as fit.
  search.share            true runs trials with lora on one pipeline, which holds their frozen model once.
  search.scheduler        asha stops poor trials early.
  search.metric           What asha ranks by. Default: eval_loss.
  search.grace            The evaluations that every trial gets. Default: 1.
  search.reduction        One trial in this many passes each rung. Default: 3.

"""
Step = Annotated[
    int | None, typer.Option("--step", metavar="N", help="This checkpoint. Default: the best, or else the latest.")
]
_ACCEPT_UNKNOWN_FLAGS = {"ignore_unknown_options": True}  # so that our own message can say to write steps= for --steps


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"raypipe {raypipe.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command(epilog=_SETTINGS_HELP, context_settings=_ACCEPT_UNKNOWN_FLAGS)
def train(arguments: Arguments = None) -> None:
    """Fine-tune a model. The same command again resumes the run in `out`."""
    _run_with_config(raypipe.train, arguments or [])


@app.command(epilog=_SETTINGS_HELP, context_settings=_ACCEPT_UNKNOWN_FLAGS)
def plan(arguments: Arguments = None) -> None:
    """Show the cuts, the schedule, and each stage's memory and idle time. Needs no weights, and trains nothing."""
    print(_run_with_config(describe_plan, arguments or []))


@app.command("eval", epilog=_SETTINGS_HELP, context_settings=_ACCEPT_UNKNOWN_FLAGS)
def evaluate(
    arguments: Arguments = None,
    step: Step = None,
    all_steps: Annotated[bool, typer.Option("--all", help="Every checkpoint.")] = False,
) -> None:
    """Score `model` on `data.eval`; or, given a run folder in the place of a YAML file, its checkpoints."""
    _run_with_config(partial(raypipe.evaluate, step=step, all_steps=all_steps), arguments or [])


@app.command(epilog=_SETTINGS_HELP, context_settings=_ACCEPT_UNKNOWN_FLAGS)
def predict(arguments: Arguments = None, step: Step = None) -> None:
    """Run `model`, or the run in a folder, on the rows of `data.predict`. The same command again resumes."""
    _run_with_config(partial(raypipe.predict, step=step), arguments or [])


@app.command()
def export(
    run_folder: str,
    destination: str,
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="export_precision=fp32|bf16|fp16 and lora.merge=true|false."),
    ] = None,
    step: Step = None,
) -> None:
    """Write a run's checkpoint as a Hugging Face folder. Needs no GPU."""
    options: dict[str, Any] = {}
    for setting in settings or []:
        if setting.startswith("export_precision="):
            options["export_precision"] = setting.partition("=")[2]
        elif setting in ("lora.merge=true", "lora.merge=false"):
            options["merge"] = setting.endswith("true")
        else:
            raise typer.BadParameter(
                f"{setting} can't be set for an export. Only export_precision and lora.merge=true or false can."
            )
    as_command(partial(raypipe.export, run_folder, destination, step=step, **options))


@app.command(epilog=_SETTINGS_HELP, context_settings=_ACCEPT_UNKNOWN_FLAGS)
def data(
    arguments: Arguments = None,
    show: Annotated[
        int, typer.Option("--show", metavar="N", min=0, help="Print N examples, with the learnt tokens marked.")
    ] = 0,
) -> None:
    """Show each split's lengths, how many examples are truncated, and padding against packing."""
    console = Console()
    colour = console.is_terminal and not console.no_color
    print_result(_run_with_config(partial(describe_data, show=show, colour=colour), arguments or []))


@app.command()
def score(predictions: str, questions: str) -> None:
    """Mark a JSON file of answers by id against SQuAD-like questions: exact match and F1."""
    metrics = as_command(partial(raypipe.score, predictions, questions))
    print("\n".join(f"{name} {value:.3f}" for name, value in metrics.items()))


@app.command(epilog=_SWEEP_HELP + _SETTINGS_HELP, context_settings=_ACCEPT_UNKNOWN_FLAGS)
def sweep(arguments: Arguments = None) -> None:
    """Run a config's `sweep` section on Ray Tune. The same command again resumes the sweep in `out`."""
    _run_with_config(raypipe.run_sweep, arguments or [])


@app.command()
def report(
    folders: Annotated[list[str], typer.Argument(metavar="FOLDER...", help="Runs or sweeps, or folders of them.")],
    by: Annotated[str, typer.Option(metavar="KEYS", help="The settings to group by.")] = "alg,batch,agg",
    metrics: Annotated[str, typer.Option(metavar="NAMES", help="Default: the task's, and total_time.")] = "",
    stats: Annotated[str, typer.Option(metavar="NAMES", help="Also 25%, 50% and 75%.")] = "count,mean,std,min,max",
    score: Annotated[str | None, typer.Option(metavar="NAME", help="The metric to rank and plot.")] = None,
    target: Annotated[float | None, typer.Option(help="Default: the score that every baseline trial reaches.")] = None,
    baseline: Annotated[str | None, typer.Option(metavar="ALG", help="Default: gpipe, if it was run.")] = None,
    form: Annotated[
        str, typer.Option("--format", metavar="FORM", help="Print as text, csv, markdown or latex.")
    ] = "text",
    plots: Annotated[str, typer.Option(metavar="FORMS", help="png, pdf, both with a comma, or none.")] = "png",
    out: Annotated[str | None, typer.Option(metavar="FOLDER", help="Default: report/ in the first folder.")] = None,
) -> None:
    """Summarize runs or sweeps by group, and write tables, plots and report/index.html."""
    write_report = partial(
        raypipe.write_report,
        folders,
        by=by,
        metrics=metrics,
        stats=stats,
        score=score,
        target=target,
        baseline=baseline,
        form=form,
        plots=plots,
        out=out,
    )
    as_command(write_report)


@app.command(epilog=_DOCTOR_HELP, context_settings=_ACCEPT_UNKNOWN_FLAGS)
def doctor(
    arguments: Arguments = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a file for a bug report, with no secret in it.")
    ] = None,
) -> None:
    """Check the devices and links of this machine or cluster, by training a tiny model. Exits with 0 if sound."""
    if not _run_with_config(partial(run_doctor, report=report), arguments or []):
        raise typer.Exit(1)


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that no running process may need.")] = False,
) -> None:
    """Show what this machine's cache holds, and its size."""
    print(as_command(clear_and_describe if clear else describe_cache))


def _run_with_config(function: Callable[[str | None, list[str]], Any], arguments: list[str]) -> Any:
    """Call `function(config, overrides)` as a command. The first argument is the config, unless it is an override."""
    if arguments and _names_file(arguments[0]):
        return as_command(partial(function, arguments[0], arguments[1:]))
    return as_command(partial(function, None, arguments))


def _names_file(argument: str) -> bool:
    is_override = "=" in argument.partition("://")[0]  # the query of a URI may hold one too
    return os.path.exists(argument) or not (is_override or argument.startswith("-"))


def as_command(function: Callable[[], Any]) -> Any:
    """Return the result of `function`. If it fails, print one message, and exit with the status that goes with it."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _terminate)
    try:
        return function()
    except RaypipeError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(error.exit_status) from None
    except OSError as error:
        print(f"Error: {error}. Put that right, and run the same command again, with the same out.", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt as interrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        notes = getattr(interrupt, "__notes__", ())
        if isinstance(interrupt, Terminated):
            print("Stopped.", *notes, file=sys.stderr)
            raise SystemExit(128 + signal.SIGTERM) from None
        print("Interrupted.", *notes, file=sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None


def _terminate(*_: object) -> None:
    raise Terminated


def main() -> None:
    """Run the command line."""
    try:
        with freezing_imports():
            app(prog_name="raypipe")
    finally:
        gc.freeze()  # or the exit would spend a second collecting the objects of torch and transformers
