"""Callbacks, through which a Python program follows a run, and may stop it. This file must not import torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from raypipe.errors import ConfigError
from raypipe.io.storage import Location
from raypipe.results.tables import Result


@dataclass
class RunState:
    """The run that a callback is called for."""

    path: Location
    """The run folder."""
    step: int = 0
    """The last step that has ended."""
    steps: int = 0
    """The number of steps in the whole run."""
    stop_step: int | None = None
    """The step at which `stop` was first called."""

    def stop(self) -> None:
        """End the run early. It saves, evaluates and exports the step that it has reached, and can be resumed."""
        if self.stop_step is None:
            self.stop_step = self.step


class Callback:
    """Subclass this, override any of its methods, and pass an instance in `raypipe.train(callbacks=[...])`.

    The methods run in your own process, and training waits for them. If one raises, the run is saved, and
    `raypipe.train` raises that error.
    """

    def on_start(self, run: RunState) -> None:
        """The stages are ready to train. In a resumed run, `run.step` is the step that was restored."""

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        """A step has ended. `metrics` is its row of steps.parquet."""

    def on_evaluation(self, run: RunState, metrics: dict[str, Any]) -> None:
        """A set has been scored. `metrics` is its row of evals.parquet."""

    def on_save(self, run: RunState, checkpoint: Location) -> None:
        """The checkpoint in this folder is complete. It was written in the background, so `run.step` may be later."""

    def on_end(self, run: RunState, result: Result) -> None:
        """The model has been exported."""


def check_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    """Return the callbacks as a list, or raise `ConfigError` if one is something else or misspells a method."""
    if not isinstance(callbacks, Iterable):
        raise ConfigError("callbacks should be a list, as in callbacks=[MyCallback()].")
    checked = list(callbacks)
    known = [name for name in vars(Callback) if name.startswith("on_")]
    for callback in checked:
        if not isinstance(callback, Callback):
            raise ConfigError(f"callbacks holds {callback!r:.200}. Pass an instance of a subclass of raypipe.Callback.")
        for name in dir(type(callback)):
            if name.startswith("on_") and name not in known:
                raise ConfigError(
                    f"{type(callback).__name__}.{name} would never be called. The methods are: {', '.join(known)}."
                )
    return checked


class CallbackList:
    """Calls each of a run's callbacks. An error in one stops the run, and is raised once the run is saved."""

    def __init__(self, callbacks: Iterable[Callback], path: Location) -> None:
        self._callbacks = list(callbacks)
        self.run = RunState(path)
        self.has_started = False
        self.error: Exception | None = None

    @property
    def follows_steps(self) -> bool:
        """Whether any callback has an `on_step` of its own."""
        return any(getattr(callback.on_step, "__func__", None) is not Callback.on_step for callback in self._callbacks)

    def call(self, method: str, *arguments: Any) -> None:
        """Call a method of every callback, unless one has raised already."""
        if self.error is not None:
            return
        try:
            for callback in self._callbacks:
                getattr(callback, method)(self.run, *arguments)
        except Exception as error:
            self.error = error
            self.run.stop()

    def raise_error(self) -> None:
        """Raise what a callback raised, if any did."""
        if self.error is not None:
            raise self.error
