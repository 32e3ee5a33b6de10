"""Counting what happens to the rows of a split, so that each kind of thing is reported once."""

from typing import NamedTuple

from raypipe.messages import plural


class Note(NamedTuple):
    """A kind of thing that may happen to a row."""

    text: str
    """The sentence to report, in which "{count}" stands for a number with `noun`, and "{where}" for the first row."""
    noun: str
    is_warning: bool = False
    is_correction: bool = False
    """Whether the first release gave such a row other tokens or labels. A run that it began is warned of that."""
    is_shown: bool = True
    """False for a correction that is of no interest to any other run."""


class CountedNote(NamedTuple):
    """A note's sentence, with its count and its first row filled in."""

    text: str
    is_warning: bool
    is_correction: bool
    is_shown: bool


class NoteCounts:
    """How often each note applies, and where it did first."""

    def __init__(self) -> None:
        self._counts: dict[Note, tuple[int, str]] = {}
        self._last_dropped: str | None = None

    def add(self, note: Note, where: str, count: int = 1) -> None:
        """Count `note` for the row at `where`."""
        if count:
            earlier_count, first_where = self._counts.get(note, (0, where))
            self._counts[note] = (earlier_count + count, first_where)

    def drop(self, note: Note, where: str) -> None:
        """Count `note` as the reason why the row at `where` gives no example, unless it has a reason already."""
        if where != self._last_dropped:
            self.add(note, where)
        self._last_dropped = where

    def extend(self, later: "NoteCounts") -> None:
        """Add the counts of later rows."""
        for note, (count, where) in later._counts.items():
            self.add(note, where, count)

    def add_either(self, first: "NoteCounts", second: "NoteCounts") -> None:
        """Add the counts of two readings of one row, each note as often as the reading with more of it has it."""
        for note, (count, where) in (first._counts | second._counts).items():
            self.add(note, where, max(count, first._counts.get(note, (0, ""))[0]))
        self._last_dropped = first._last_dropped or second._last_dropped or self._last_dropped

    def describe(self) -> list[CountedNote]:
        """Return each note that applies, in the order in which they first did."""
        counted = []
        for note, (count, where) in self._counts.items():
            # A note may quote the user's text, braces included, so `format` won't do.
            text = note.text.replace("{count}", plural(count, note.noun), 1).replace("{where}", where, 1)
            counted.append(CountedNote(text, note.is_warning, note.is_correction, note.is_shown))
        return counted
