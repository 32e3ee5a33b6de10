"""Released names, settings, defaults, files and columns stay. New ones may be added.

`interface.json` lists them. `interface.py` wrote it, running on the release that the list names as its `source`.
"""

import json
from pathlib import Path

import pytest

from tests.release.interface import PARTS

RELEASED = json.loads((Path(__file__).parent / "interface.json").read_text())


def losses(released, current, place):
    """Yield a line for whatever `released` has and `current` lacks or has changed. A list is a set of names."""
    if isinstance(released, dict | list):
        for name in released:
            if name not in current:
                yield f"{place}: {name} is gone"
            elif isinstance(released, dict):
                yield from losses(released[name], current[name], f"{place} > {name}")
    elif place.endswith(".json > format"):  # a later version is fine, since the stored runs show that the old ones open
        if current < released:
            yield f"{place} was {released}, and has gone back to {current}"
    elif released != current:
        yield f"{place} was {released}, and is now {current}"


@pytest.mark.parametrize("part", [name for name in RELEASED if name != "source"])
def test_nothing_released_is_dropped_renamed_or_changed(part, tmp_path):
    assert list(losses(RELEASED[part], PARTS[part](tmp_path), part)) == []


def test_an_addition_passes_and_a_loss_or_a_change_is_named():
    released = {"defaults": {"batch": "8", "seed": "0"}, "algs": ["gpipe", "stale"]}
    grown = {"defaults": {"batch": "8", "seed": "0", "best": "null"}, "algs": ["new", "stale", "gpipe"]}
    assert list(losses(released, grown, "all")) == []
    assert list(losses(released, {"defaults": {"batch": "16"}, "algs": ["gpipe"]}, "all")) == [
        "all > defaults > batch was 8, and is now 16",
        "all > defaults: seed is gone",
        "all > algs: stale is gone",
    ]
