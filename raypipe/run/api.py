"""The entry points. Mistakes that can be seen without torch are reported before its slow import."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from raypipe.config import load_config
from raypipe.config.reading import ConfigSource
from raypipe.results.folder import RunFolder, new_folder_name
from raypipe.results.result import Result
from raypipe.run.chatter import Chatter
from raypipe.run.checks import checked
from raypipe.run.display import open_display
from raypipe.run.objects import Objects


def train(
    config: ConfigSource = None,
    overrides: Iterable[str] = (),
    *,
    model: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    data: Any = None,
    eval_data: Any = None,
    quiet: bool = False,
) -> Result:
    """Fine-tune a model through a pipeline of Ray actors. The same call again resumes the run in `out`.

    `config` is a dict or the path of a YAML file, and `overrides` are `key=value` strings. `quiet` turns off the
    progress bar and the summary. Raises `ConfigError` for a bad config or bad data, and `RunError` if the run fails.

    To train any `torch.nn.Module`, leave `model`, `task` and the data paths out of the config, and pass the `model`,
    `data` as a sequence of (inputs, target) pairs, and `loss(output, targets)`, which returns the mean over the rows.
    `model` ends up with the trained weights.
    """
    objects = Objects(model, loss, data, eval_data)
    given = objects.settings() if any(each is not None for each in objects) else None
    settings = checked(load_config(config, overrides, given=given), has_paths=not given)
    path = Path(settings.out or new_folder_name()).absolute()
    with RunFolder(path) as folder:
        folder.check_settings(settings)
        with open_display(quiet) as display, Chatter() as chatter:
            display.status("Loading torch and transformers")
            from raypipe.run.session import run_training

            try:
                return run_training(
                    settings.updated(out=str(path)), objects if given else None, folder, display, chatter
                )
            except KeyboardInterrupt as interrupt:
                if folder.record is not None:
                    interrupt.add_note(f"The same settings, with out={path}, resume from the last checkpoint.")
                raise


def describe_plan(config: ConfigSource = None, overrides: Iterable[str] = ()) -> str:
    """The plan that `train` would follow, as text."""
    settings = checked(load_config(config, overrides, needs_data=False))
    with open_display(quiet=False) as display, Chatter() as chatter:
        display.status("Loading torch and transformers")
        from raypipe.run.planning import run_planning

        return run_planning(settings, display, chatter)
