"""What the user sees during a run: a progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_BETWEEN_LINES = 10.0


class Display:
    """The interface for talking to the user. This base class is the quiet display: it shows only warnings."""

    shown_warnings: set[str] | None = None
    """Set this to an empty set to have each warning shown only once."""

    def start_phase(self, text: str) -> None:
        """Begin a phase of unknown length."""

    def update_phase(self, text: str) -> None:
        """Say how far the phase of unknown length has come."""

    def show_progress(
        self, phase: str, done: int, total: int, details: str = "", seconds_left: float | None = None
    ) -> None:
        """Show the progress of a phase of known length. By default, the time left comes from its pace so far."""

    def info(self, text: str) -> None:
        """Print a line that stays on the screen."""

    def warn(self, text: str) -> None:
        """Print a warning, even when quiet."""
        if self.shown_warnings is not None:
            if text in self.shown_warnings:
                return
            self.shown_warnings.add(text)
        self._print_to_stderr(f"Warning: {text}")

    def show_summary(self, text: str) -> None:
        """Print the closing summary, to standard output."""

    def _print_to_stderr(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


class _LineDisplay(Display):
    """Prints plain lines, and one about progress every few seconds. This suits a log file."""

    def __init__(self) -> None:
        self._phase = ""
        self._phase_start_time = 0.0
        self._last_line_time = 0.0
        self._done = -1

    def start_phase(self, text: str) -> None:
        self._phase = text
        self._phase_start_time = self._last_line_time = time.monotonic()
        self.info(text)

    def update_phase(self, text: str) -> None:
        if self._is_line_due():
            self.info(f"{self._phase}: {text}")
            self._last_line_time = time.monotonic()

    def show_progress(
        self, phase: str, done: int, total: int, details: str = "", seconds_left: float | None = None
    ) -> None:
        now = time.monotonic()
        if phase != self._phase or done < self._done:
            self._phase = phase
            self._phase_start_time = now
            self._last_line_time = now
            self._done = done
        if seconds_left is None and done > 0:
            seconds_left = (now - self._phase_start_time) * (total - done) / done

        parts = [f"{done}/{total}"]
        if details:
            parts.append(details)
        if seconds_left is not None:
            parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        self._render_progress(phase, done, total, "  ".join(parts))
        self._done = done

    def info(self, text: str) -> None:
        self._print_to_stderr(text)

    def show_summary(self, text: str) -> None:
        print_result(text)

    def _render_progress(self, phase: str, done: int, total: int, text: str) -> None:
        if done != self._done and (done in (1, total) or self._is_line_due()):
            self.info(f"{phase} {text}")
            self._last_line_time = time.monotonic()

    def _is_line_due(self) -> bool:
        return time.monotonic() - self._last_line_time > _SECONDS_BETWEEN_LINES


class _BarDisplay(_LineDisplay):
    """Shows the current phase as a progress bar, with the lines that stay above it."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[text]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self.bar.add_task("", total=None, text="")

    def start_phase(self, text: str) -> None:
        self._phase = text
        self._phase_start_time = time.monotonic()
        self.bar.remove_task(self._task)  # a task that has had a total never goes back to pulsing
        self._task = self.bar.add_task(text, total=None, text="")

    def update_phase(self, text: str) -> None:
        self.bar.update(self._task, text=text)

    def show_summary(self, text: str) -> None:
        self.bar.stop()
        super().show_summary(text)

    def _print_to_stderr(self, text: str) -> None:
        self.bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def _render_progress(self, phase: str, done: int, total: int, text: str) -> None:
        self.bar.update(self._task, description=phase, completed=done, total=total, text=text)


def print_result(text: str) -> None:
    """Print to standard output, with an escape for each character that its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def open_display(quiet: bool, warns_once: bool = False) -> Iterator[Display]:
    """Yield the display that suits standard error. With `warns_once`, a repeated warning is not shown again."""
    console = Console(file=sys.stderr)
    if quiet:
        display = Display()
    elif sys.stderr.isatty() and console.is_interactive:
        display = _BarDisplay(console)
    else:
        display = _LineDisplay()
    if warns_once:
        display.shown_warnings = set()

    if isinstance(display, _BarDisplay):
        with display.bar:
            yield display
    else:
        yield display


class ProgressOnlyDisplay(Display):
    """Shows progress on another display, and no lines. It is for work that will be done again, and described then."""

    def __init__(self, display: Display) -> None:
        self._display = display

    def start_phase(self, text: str) -> None:
        self._display.start_phase(text)

    def update_phase(self, text: str) -> None:
        self._display.update_phase(text)

    def show_progress(
        self, phase: str, done: int, total: int, details: str = "", seconds_left: float | None = None
    ) -> None:
        self._display.show_progress(phase, done, total, details, seconds_left)

    def warn(self, text: str) -> None:
        """Show nothing."""
