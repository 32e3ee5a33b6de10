"""The results of the checks, each shown as soon as it is known."""

from collections import Counter
from collections.abc import Callable
from enum import StrEnum

from raypipe.messages import plural

_STATUS_WIDTH = 13


class Verdict(StrEnum):
    """How a check ended."""

    OK = "ok"
    WARNING = "warning"
    FAILED = "FAILED"
    NOT_CHECKED = "not checked"


class Findings:
    """Collects the results, and passes the lines of each to `show`."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
        self._counts: Counter[Verdict] = Counter()
        self.subject = "devices"
        """What is being checked, for the last line."""
        self.lines: list[str] = []
        self.details: list[str] = []
        """Lines that only a bug report has."""

    def add(self, verdict: Verdict, text: str, advice: str = "") -> None:
        """Record the result of one check. `advice` is the likely cause and what to try."""
        self._counts[verdict] += 1
        self._write(f"{verdict:<{_STATUS_WIDTH}}{text}")
        if advice:
            self.note(advice)

    def note(self, text: str) -> None:
        """Show a line that is not the result of a check."""
        self._write(f"{'':<{_STATUS_WIDTH}}{text}")

    def conclude(self) -> None:
        """Show the last line, which sums the others up."""
        if self.is_sound:
            summary = f"The {self.subject} are sound: {plural(self._counts[Verdict.OK], 'check')} passed"
        else:
            summary = f"{plural(self._counts[Verdict.FAILED], 'check')} failed, and {self._counts[Verdict.OK]} passed"
        if self._counts[Verdict.WARNING]:
            summary += f", with {plural(self._counts[Verdict.WARNING], 'warning')}"
        self._write(f"\n{summary}.")

    @property
    def is_sound(self) -> bool:
        """Whether no check has failed."""
        return not self._counts[Verdict.FAILED]

    def _write(self, line: str) -> None:
        self.lines.append(line)
        self._show(line)
