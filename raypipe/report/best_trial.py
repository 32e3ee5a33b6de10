"""The advice that names the best single trial, and the shell command that repeats it."""

import os
import re
import shlex
from typing import NamedTuple

from raypipe.io.storage import Location, is_local
from raypipe.report.swept_keys import find_swept_keys, read_settings_columns
from raypipe.report.trials import TrialSet, format_settings
from raypipe.trainer.python_objects import CUSTOM_TASK

_MAX_SETTINGS = 6
_CONFIG_FILE = "config.yaml"
_PYTHON_OBJECT = re.compile(r'^<.*>$|"<[^"]*>"')
"""How a setting records an object that was passed from Python, alone or in a list or a mapping."""


class RepeatCommand(NamedTuple):
    """How to train the best trial again."""

    introduction: str
    command: str


def describe_best_trial(trial_set: TrialSet) -> str | None:
    """Name the best single trial, but only if the groups don't say it all, as in a learning rate search."""
    best = trial_set.best_trial
    has_ungrouped_settings = not set(trial_set.varied_settings) <= {"seed", *trial_set.group_keys}
    # A swept key may have just one value left, if the trials with the others have failed.
    tried = trial_set.all_trials[trial_set.all_trials["status"].isin(["done", "failed"])]
    has_swept_failures = (tried["status"] == "failed").any() and find_swept_keys(read_settings_columns(tried))
    if best is None or not (trial_set.swept_keys or has_ungrouped_settings or has_swept_failures):
        return None
    keys = trial_set.varied_keys[:_MAX_SETTINGS]
    name = best["trial"]
    if keys:
        name += f" ({format_settings(keys, [trial_set.settings.at[best.name, key] for key in keys])})"
    text = f"Best trial: {name}, with {trial_set.score} {best[trial_set.score]:.5g}."
    if len(trial_set.best_trials) > 1:
        text += f" Of the {len(trial_set.best_trials)} trials with that score, none has a lower loss."
    return text


def make_repeat_command(trial_set: TrialSet) -> RepeatCommand | None:
    """Return the command that trains the best trial again in a new folder, or None if no command can."""
    best = trial_set.best_trial
    if best is None or best["steps_done"] == 0:
        return None
    has_objects = any(_PYTHON_OBJECT.search(str(best[key])) for key in ("model", "data.train", "data.eval"))
    if has_objects or best["task"] == CUSTOM_TASK:
        return None
    folder = trial_set.run_folders[best["folder"]]
    config = folder / _CONFIG_FILE
    if not config.is_file():
        return None

    out = _quote(f"out={_choose_new_folder(folder)}")
    if is_local(config):
        return RepeatCommand("To repeat the best trial:", f"raypipe train {_quote(str(config))} {out}")
    # `raypipe train` reads its config from a local file only.
    return RepeatCommand(f"To repeat the best trial, download {config} and run:", f"raypipe train {_CONFIG_FILE} {out}")


def _choose_new_folder(trial_folder: Location) -> Location:
    """Return a folder beside the trial's that does not exist. In one that does, the command would resume or refuse."""
    folder = trial_folder.parent / f"{trial_folder.name}-repeat"
    number = 1
    while folder.is_dir() or folder.is_file():
        number += 1
        folder = trial_folder.parent / f"{trial_folder.name}-repeat-{number}"
    return folder


def _quote(argument: str) -> str:
    """Quote for the shell. A terminal would obey a control character, so that is escaped as bash and zsh read it."""
    if argument.isprintable():
        return shlex.quote(argument)
    escaped = ""
    for character in argument:
        if character.isprintable() and character not in "\\'!":
            escaped += character
        else:
            escaped += "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
    return f"$'{escaped}'"
