"""Taking turns, so that a machine's drift falls on all contenders alike; and printing the results."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def in_turns(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Every other round goes in reverse."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def spread(values: Sequence[float]) -> str:
    """The median, with the least and the most."""
    median = f"{statistics.median(values):#.3g}"
    return f"{median} ({min(values):#.3g} to {max(values):#.3g})" if len(values) > 1 else median


def mebibytes(sizes: Iterable[int]) -> str:
    return "; ".join(f"{each >> 20:,}" for each in sizes)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
