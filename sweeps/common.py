"""The command line that the scripts in this folder share."""

import argparse
from collections.abc import Mapping
from typing import Any

import raypipe
from raypipe.cli import as_command


def main(description: str | None, full: Mapping[str, Any], small: Mapping[str, Any]) -> None:
    """Run the sweep, and then report on it. `small` holds what differs from `full`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--small", action="store_true", help="a small model, a few steps and a small grid, for two cores"
    )
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for `raypipe sweep`: sweep.seed=[0,1]")
    arguments = parser.parse_intermixed_args()

    def sweep_and_report() -> None:
        results = raypipe.run_sweep({**full, **(small if arguments.small else {})}, arguments.settings)
        raypipe.write_report(results.attrs["out"])

    as_command(sweep_and_report)
