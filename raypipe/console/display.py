"""What the user sees during a run: a progress bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LINE_SECONDS = 10.0


class Display:
    """Shows warnings and nothing else."""

    warned: set[str] | None = None
    """If this is a set, no warning is shown twice."""

    def status(self, text: str) -> None:
        """Begin a phase of unknown length."""

    def detail(self, text: str) -> None:
        """Say how far that phase has come."""

    def advance(self, phase: str, done: int, total: int, details: str = "", left: float | None = None) -> None:
        """Show a phase of known length. Without `left`, the seconds left come from its pace so far."""

    def say(self, text: str) -> None:
        """A line that stays."""

    def warn(self, text: str) -> None:
        if self.warned is None or text not in self.warned:
            self._insist(f"Warning: {text}")
        if self.warned is not None:
            self.warned.add(text)

    def conclude(self, text: str) -> None:
        """The closing summary."""

    def _insist(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


class _Lines(Display):
    def __init__(self) -> None:
        self._phase, self._began, self._shown, self._done = "", 0.0, 0.0, -1

    def status(self, text: str) -> None:
        self._phase, self._shown = text, time.monotonic()
        self.say(text)

    def detail(self, text: str) -> None:
        if time.monotonic() - self._shown > _LINE_SECONDS:
            self.say(f"{self._phase}: {text}")
            self._shown = time.monotonic()

    def advance(self, phase: str, done: int, total: int, details: str = "", left: float | None = None) -> None:
        now = time.monotonic()
        if phase != self._phase or done < self._done:
            self._phase, self._began, self._shown, self._done = phase, now, now, done
        if left is None and done:
            left = (now - self._began) * (total - done) / done
        remaining = "" if left is None else f"{timedelta(seconds=round(left))} left"
        self._show(phase, done, total, "  ".join(filter(None, [f"{done}/{total}", details, remaining])))
        self._done = done

    def say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def conclude(self, text: str) -> None:
        print(text, flush=True)

    def _show(self, phase: str, done: int, total: int, text: str) -> None:
        if done != self._done and (done in (1, total) or time.monotonic() - self._shown > _LINE_SECONDS):
            self.say(f"{phase} {text}")
            self._shown = time.monotonic()


class _Bar(_Lines):
    def __init__(self, console: Console) -> None:
        super().__init__()
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[text]}", markup=False),
        )
        self.bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False)
        self._task = self.bar.add_task("", total=None, text="")

    def status(self, text: str) -> None:
        self._phase = text
        self.bar.remove_task(self._task)  # a task that has had a total never goes back to pulsing
        self._task = self.bar.add_task(text, total=None, text="")

    def detail(self, text: str) -> None:
        self.bar.update(self._task, text=text)

    def say(self, text: str) -> None:
        self.bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def _insist(self, text: str) -> None:
        self.say(text)

    def conclude(self, text: str) -> None:
        self.bar.stop()
        super().conclude(text)

    def _show(self, phase: str, done: int, total: int, text: str) -> None:
        self.bar.update(self._task, description=phase, completed=done, total=total, text=text)


@contextmanager
def open_display(quiet: bool, warns_once: bool = False) -> Iterator[Display]:
    console = Console(file=sys.stderr)
    display = Display() if quiet else _Bar(console) if sys.stderr.isatty() and console.is_interactive else _Lines()
    display.warned = set() if warns_once else None
    with display.bar if isinstance(display, _Bar) else nullcontext():
        yield display
