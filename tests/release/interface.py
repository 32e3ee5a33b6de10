"""Describe raypipe's public interface by using it, as JSON in which a list is a set of names.

`interface.json` is this description of the last release. To write it anew at the next release, from that checkout:

    python -m tests.release.interface "the release, commit COMMIT" > tests/release/interface.json
"""

import contextlib
import dataclasses
import inspect
import json
import re
import signal
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import typer.main
import yaml
from typer.testing import CliRunner

import raypipe
import raypipe.cli
from tests import harness, samples
from tests.release import stored

NAMED_SETTINGS = [
    *("task", "alg", "schedule", "optimizer.name", "optimizer.schedule", "transport", "data.preset"),
    *("device", "precision", "frozen_precision"),
]
MAPPING_SETTINGS = ("data", "optimizer", "checkpoint", "hardware", "lora", "generate")
PLANNED_SETTINGS = ("cuts", "placement", "schedule")  # a run's config.yaml has what the planner chose by timing
OLDEST_RELEASE = "release-ba2e14d"


def signature_of(function):
    parameters, required = {}, []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        parameters[parameter.name] = {"kind": parameter.kind.name}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            parameters[parameter.name]["position"] = position
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            parameters[parameter.name]["default"] = repr(parameter.default)
    # As one text, so that a new parameter without a default counts as a change.
    return {"parameters": parameters, "required": " ".join(required)}


def python_names(folder):
    described = {"cli.as_command": signature_of(raypipe.cli.as_command)}
    for name in raypipe.__all__:
        value = getattr(raypipe, name)
        if not inspect.isclass(value):
            described[name] = signature_of(value)
        elif issubclass(value, Exception):
            described[name] = {"bases": [base.__name__ for base in value.__mro__], "exit_status": value.exit_status}
    described["Result"] = signature_of(raypipe.Result)
    described["Result"]["attributes"] = [field.name for field in dataclasses.fields(raypipe.Result)]
    task = {"abstract": " ".join(sorted(raypipe.Task.__abstractmethods__)), "methods": {}}
    for name, method in inspect.getmembers(raypipe.Task, inspect.isfunction):
        if not name.startswith("_"):
            task["methods"][name] = signature_of(method)
    task |= {"attributes": list(inspect.get_annotations(raypipe.Task)), "padding": repr(raypipe.Task.padding)}
    return {"__all__": list(raypipe.__all__), **described, "Task": task}


def commands(folder):
    def parameters_of(command):
        arguments, flags = {}, {}
        for parameter in command.params:
            if parameter.param_type_name == "argument":
                arguments[str(len(arguments))] = {"required": parameter.required, "repeats": parameter.nargs == -1}
            else:
                for flag in parameter.opts:
                    flags[flag] = {"default": repr(parameter.default), "takes a value": not parameter.is_flag}
        return {"arguments": arguments, "flags": flags}

    root = typer.main.get_command(raypipe.cli.app)
    described = {"raypipe": parameters_of(root)}
    for name, command in root.commands.items():
        described[f"raypipe {name}"] = parameters_of(command)
    return described


@contextlib.contextmanager
def signal_handlers_kept():
    """A command sets its own handlers, and expects the process to end with it."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def call(*arguments):
    with signal_handlers_kept():
        return CliRunner().invoke(raypipe.cli.app, [str(argument) for argument in arguments])


def exit_statuses(folder):
    def status_of(function):
        try:
            with signal_handlers_kept():
                raypipe.cli.as_command(function)
        except SystemExit as stop:
            return stop.code
        return 0

    def status_after(error):
        def fail():
            raise error

        return status_of(fail)

    finished, _ = stored.restore(OLDEST_RELEASE, "runs/finished-sync", folder)
    return {
        "a run that is done": call("train", finished / "config.yaml").exit_code,
        "an unknown setting": call("train", finished / "config.yaml", "nonsense=1").exit_code,
        "missing data": call("train", finished / "config.yaml", f"data.train={folder}/absent.csv").exit_code,
        "a sweep with no possible trial": call("sweep", finished / "config.yaml", "sweep.agg=[99]").exit_code,
        "no error": status_of(lambda: None),
        "ConfigError": status_after(raypipe.ConfigError("Bad.")),
        "RunError": status_after(raypipe.RunError("Failed.")),
        "OSError": status_after(OSError("Full")),
        "Ctrl-C": status_after(KeyboardInterrupt()),
        "SIGTERM": status_of(lambda: signal.raise_signal(signal.SIGTERM)),
    }


def names_offered(message):
    """The longest list of names in a message, whatever words stand around it."""
    name = r"[\w/]+"
    lists = re.findall(rf"{name}(?:(?:, or |, | or ){name})+", re.sub("['`]", "", message))
    return re.split(", or |, | or ", max(lists, key=len))


def names(folder):
    """The values of each setting that takes a name, as the refusal of a wrong one lists them."""
    _, settings = stored.restore(OLDEST_RELEASE, "runs/finished-sync", folder)
    offered = {}
    for key in NAMED_SETTINGS:
        try:
            raypipe.train(settings | {"out": str(folder / "new")}, [f"{key}=nonsense"], quiet=True)
        except raypipe.ConfigError as error:
            offered[key] = names_offered(str(error))
    return offered


def dotted(config):
    flat = {}
    for key, value in config.items():
        if key in MAPPING_SETTINGS and isinstance(value, dict):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    return flat


def settings(folder):
    """Every setting in the config.yaml of a run that was given the least it needs, with its value as JSON."""
    _, example = stored.restore(OLDEST_RELEASE, "runs/finished-sync", folder)
    least = {"model": example["model"], "task": "causal_lm", "data.train": example["data"]["train"]}
    switched_on = {"lora": True, "generate": True, "trace": True, "data.eval": example["data"]["eval"]}
    described = {}
    for name, given in {"defaults": least, "with lora, generate and trace": least | switched_on}.items():
        result = harness.run(given | {"out": str(folder / f"run-{len(described)}")})
        values = {}
        for key, value in dotted(yaml.safe_load((result.path / "config.yaml").read_text())).items():
            if key in (*least, "data.eval", "out", *harness.LOCAL, *PLANNED_SETTINGS):
                values[key] = "given or planned"
            else:
                values[key] = json.dumps(value)
        known = described.get("defaults", {})
        described[name] = {key: value for key, value in values.items() if known.get(key) != value}
    return described


def columns_of(path):
    return {field.name: str(field.type) for field in pq.read_schema(path)}


def keys_of(value, prefix=""):
    """The dotted keys of a JSON value. The items of a list share theirs."""
    keys = set()
    if isinstance(value, dict):
        for key, inner in value.items():
            keys |= {prefix + key} | keys_of(inner, f"{prefix}{key}.")
    elif isinstance(value, list):
        for item in value:
            keys |= keys_of(item, prefix)
    return keys


def files_of(folder):
    paths = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return sorted({re.sub(r"tfevents\..*", "tfevents.*", path) for path in paths})


def run_folder(folder):
    _, example = stored.restore(OLDEST_RELEASE, "runs/finished-async-lora", folder)
    path = harness.run(example | {"steps": 1, "trace": 1, "generate": True, "out": str(folder / "new")}).path
    described = {"files": files_of(path)}
    for name in ("run.json", "plan.json", "trace.json", "checkpoints/step-1/manifest.json"):
        content = json.loads((path / name).read_text())
        content.pop("config", None)  # `settings` covers it
        described[name] = {"format": content["format"], "keys": sorted(keys_of(content))}
    for name in ("steps.parquet", "stages.parquet", "evals.parquet"):
        described[name] = columns_of(path / name)
    return described


def tasks(folder):
    """For each task: the columns of its tables, the metrics of its result, and its predictions."""
    described = {}
    for task in samples.KINDS:
        model = samples.save_model(folder / task / "model", task)
        result = harness.run(samples.settings(folder / task, model, task, steps=1, stages=1, agg=1))
        predictions = {}
        for path in sorted(result.path.glob("predictions/step-1/*")):
            predictions[path.name] = []
            if path.suffix == ".jsonl":
                predictions[path.name] = list(json.loads(path.read_text(encoding="utf-8").split("\n")[0]))
        described[task] = {
            "steps.parquet": columns_of(result.path / "steps.parquet"),
            "evals.parquet": columns_of(result.path / "evals.parquet"),
            "metrics": list(result.metrics),
            "predictions": predictions,
        }
    return described


def sweeps(folder):
    """A finished sweep that gains impossible trials writes its tables again, and starts no Ray."""
    sweep, given = stored.restore(OLDEST_RELEASE, "sweeps/finished", folder)
    for key in ("stages", "cuts", "placement", "search"):
        del given[key]
    results = raypipe.run_sweep(given, ["sweep.agg=[2,99]"], quiet=True)
    # The row of a skipped trial shows the defaults as they are before the devices and the planner have their say.
    rows = pq.read_table(sweep / "results.parquet").to_pylist()
    skipped = next(row for row in rows if row["status"] == "skipped" and row["lora"] in (None, "false"))
    left_out = ("trial", "error", "lora", "alg", *dotted(given))
    help_text = call("sweep", "--help").output
    search = {}
    for key, meaning in re.findall(r"^ +(search\.\w+)(.*)", help_text, re.MULTILINE):
        search[key] = re.findall(r"[Dd]efault\W+(?:is )?(\d+|\w+_\w+)", meaning)
    return {
        "search keys, with the defaults in the help": search,
        "distributions": sorted(set(re.findall(r"\b(?:uniform|loguniform|randint|choice)\b", help_text))),
        "sweep.json": list(json.loads((sweep / "sweep.json").read_text())),
        "results.parquet": columns_of(sweep / "results.parquet"),
        "evals.parquet": columns_of(sweep / "evals.parquet"),
        "load_results": list(raypipe.load_results(sweep).columns),
        "load_evals": list(raypipe.load_evals(sweep).columns),
        "attrs": list(results.attrs),
        "a skipped trial": {key: json.dumps(value) for key, value in skipped.items() if key not in left_out},
    }


def reports(folder):
    sweep, _ = stored.restore(OLDEST_RELEASE, "sweeps/finished", folder)
    report = raypipe.write_report(sweep, baseline="1f1b", quiet=True).parent
    described = {"files": files_of(report)}
    for path in sorted(report.glob("*.csv")):
        described[path.name] = list(pd.read_csv(path).columns)
    return described


PARTS = {
    part.__name__: part
    for part in (python_names, commands, exit_statuses, names, settings, run_folder, tasks, sweeps, reports)
}


def main(source):
    described = {"source": source}
    for name, part in PARTS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            described[name] = part(Path(folder))
    print(json.dumps(described, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
