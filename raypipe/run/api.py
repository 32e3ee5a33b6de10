"""The entry points. Mistakes that can be seen without torch are reported before its slow import."""

from collections.abc import Iterable
from pathlib import Path

from raypipe.config import load_config
from raypipe.config.reading import ConfigSource
from raypipe.results.folder import RunFolder, new_folder_name
from raypipe.results.result import Result
from raypipe.run.chatter import Chatter
from raypipe.run.checks import checked
from raypipe.run.display import open_display


def train(config: ConfigSource = None, overrides: Iterable[str] = (), *, quiet: bool = False) -> Result:
    """Fine-tune a model through a pipeline of Ray actors. The same call again resumes the run in `out`.

    `config` is a dict or the path of a YAML file, and `overrides` are `key=value` strings. `quiet` turns off the
    progress bar and the summary. Raises `ConfigError` for a bad config or bad data, and `RunError` if the run fails.
    """
    settings = checked(load_config(config, overrides))
    path = Path(settings.out or new_folder_name()).absolute()
    with RunFolder(path) as folder:
        folder.check_settings(settings)
        with open_display(quiet) as display, Chatter() as chatter:
            display.status("Loading torch and transformers")
            from raypipe.run.session import run_training

            return run_training(settings.updated(out=str(path)), folder, display, chatter)


def describe_plan(config: ConfigSource = None, overrides: Iterable[str] = ()) -> str:
    """The plan that `train` would follow, as text."""
    settings = checked(load_config(config, overrides))
    with open_display(quiet=False) as display, Chatter() as chatter:
        display.status("Loading torch and transformers")
        from raypipe.run.session import run_planning

        return run_planning(settings, display, chatter)
