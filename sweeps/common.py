"""The command line that the scripts in this folder share."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

import raypipe
from raypipe.cli import as_command


def main(description: str | None, full: Mapping[str, Any], small: Mapping[str, Any]) -> None:
    """`small` holds what differs from `full`."""
    parser = parser_for(description)
    parser.add_argument(
        "--small", action="store_true", help="a small model, a few steps and a small grid, for two cores"
    )
    arguments = parser.parse_intermixed_args()
    sweep_and_report({**full, **(small if arguments.small else {})}, arguments.settings)


def parser_for(description: str | None, parts: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if parts:
        parser.add_argument("part", choices=parts)
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for `raypipe sweep`: sweep.seed=[0,1]")
    return parser


def sweep_and_report(config: Mapping[str, Any], overrides: Sequence[str]) -> None:
    def both() -> None:
        raypipe.write_report(raypipe.run_sweep(config, overrides).attrs["out"])

    as_command(both)
