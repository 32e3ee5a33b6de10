"""Running measurements in rounds, and printing their results as Markdown tables."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def run_in_rounds(measurements: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Call each function once in every round, and return the results by name.

    They take turns, and every other round goes in reverse, so that a drift in the machine's speed affects all alike.
    """
    results: dict[str, list[T]] = {name: [] for name in measurements}
    order = list(measurements)
    for _ in range(rounds):
        for name in order:
            results[name].append(measurements[name]())
        order.reverse()
    return results


def format_spread(values: Sequence[float]) -> str:
    """Return the median with the min and the max, as in "4.50 (4.11 to 4.89)"."""
    median = f"{statistics.median(values):#.3g}"
    if len(values) == 1:
        return median
    return f"{median} ({min(values):#.3g} to {max(values):#.3g})"


def format_mebibytes(byte_counts: Iterable[int]) -> str:
    """Return the sizes in whole MiB, as in "1,507; 1,596"."""
    return "; ".join(f"{count // 2**20:,}" for count in byte_counts)


def format_placement(placement: Iterable[int]) -> str:
    """Return one digit for the stage of each segment, as in "0110"."""
    return "".join(map(str, placement))


def print_header(*columns: str) -> None:
    """Start a table."""
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    """Print a row of a table at once, since the next one may take minutes."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
