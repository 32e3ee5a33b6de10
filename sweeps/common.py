"""The command line that the scripts in this folder share."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

import raypipe
from raypipe.cli import as_command


def main(description: str | None, full: Mapping[str, Any], small: Mapping[str, Any]) -> None:
    """Run the sweep with the settings `full`. With `--small`, the settings in `small` replace those of the same key."""
    parser = parser_for(description)
    parser.add_argument(
        "--small", action="store_true", help="a small model, a few steps and a small grid, for two cores"
    )
    arguments = parser.parse_intermixed_args()
    config = dict(full)
    if arguments.small:
        config.update(small)
    sweep_and_report(config, arguments.settings)


def parser_for(description: str | None, parts: Sequence[str] = ()) -> argparse.ArgumentParser:
    """Return a parser for `key=value` settings, which follow the name of one of `parts` if there are any."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if parts:
        parser.add_argument("part", choices=parts)
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for `raypipe sweep`: sweep.seed=[0,1]")
    return parser


def sweep_and_report(config: Mapping[str, Any], overrides: Sequence[str]) -> None:
    """Run the sweep and write its report, with the error messages and exit statuses of the `raypipe` command."""

    def run() -> None:
        results = raypipe.run_sweep(config, overrides)
        raypipe.write_report(results.attrs["out"])

    as_command(run)
