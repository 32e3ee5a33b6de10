"""Check that two checkouts of raypipe give the same results, bit for bit.

    python -m tests.release.compare record /tmp/before --checkout ../released
    python -m tests.release.compare record /tmp/after
    python -m tests.release.compare diff /tmp/before /tmp/after

`record` runs the cases of `cases.py` with the `raypipe` and the `tests.harness` of one checkout, and writes a JSON file
of digests for each case. `diff` lists what differs between two such folders. Record both on the same machine with the
same libraries, because another processor rounds differently.

`-k PATTERN` chooses the cases whose names match a regular expression. The cases named `ray-...` start Ray, and are
chosen only by a pattern that contains "ray".
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
GROWING_FILES = ("config.yaml", "run.json")  # a later version may add keys to these


def is_chosen(name, pattern):
    if name.startswith("ray-") and "ray" not in pattern:
        return False
    return re.search(pattern, name) is not None


def record(folder, checkout, pattern):
    """Run `cases.py` as a script, so that it imports both `raypipe` and `tests` from `checkout`."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "HF_HUB_OFFLINE": "1"}
    environment.pop("RAY_ADDRESS", None)
    command = [sys.executable, "-B", str(HERE / "cases.py"), str(folder.resolve()), pattern]
    return subprocess.run(command, env=environment, cwd=checkout).returncode  # Ray's actors import from there first


def differences(before, after, place=()):
    """Yield a line for each value that differs between two digests. `place` is the keys that lead to them."""
    label = " > ".join(place)
    if not (isinstance(before, dict) and isinstance(after, dict)):
        # As text, so that NaN equals NaN, and 1 differs from 1.0 and from true.
        if json.dumps(before) != json.dumps(after):
            yield f"{label}: {shortened(before)} became {shortened(after)}"
        return
    for key in before:
        if key in after:
            yield from differences(before[key], after[key], (*place, key))
        else:
            yield f"{label}: {key} is gone"
    may_grow = any(key.endswith(GROWING_FILES) for key in place)
    for key in after:
        if key not in before and not may_grow:
            yield f"{label}: {key} is new"


def shortened(value):
    text = json.dumps(value)
    if len(text) > 200:
        return text[:200] + "..."
    return text


def problems_of_case(name, folders):
    records = []
    for folder in folders:
        path = folder / f"{name}.json"
        if not path.exists():
            return [f"missing from {folder}"]
        recorded = json.loads(path.read_text())
        if "error" in recorded:
            return [f"failed in {folder}: {recorded['error'].splitlines()[-1]}"]
        records.append(recorded)
    return list(differences(*records))


def diff(before, after, pattern):
    recorded = {path.stem for folder in (before, after) for path in folder.glob("*.json")}
    names = sorted(name for name in recorded if is_chosen(name, pattern))
    if not names:
        print(f"No case in {before} or {after} matches '{pattern}'.")
        return 1
    unequal = 0
    for name in names:
        problems = problems_of_case(name, (before, after))
        unequal += bool(problems)
        for problem in problems:
            print(f"{name}: {problem}")
    print(f"{len(names) - unequal} of {len(names)} cases are identical.")
    return 1 if unequal else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record", help="run the cases and write their digests")
    recording.add_argument("folder", type=Path)
    recording.add_argument("--checkout", type=Path, default=HERE.parents[1], help="default: this one")
    diffing = commands.add_parser("diff", help="list the differences between two records; exit 1 if there is any")
    diffing.add_argument("before", type=Path)
    diffing.add_argument("after", type=Path)
    for command in (recording, diffing):
        command.add_argument("-k", dest="pattern", default="", help="a regular expression that chooses cases by name")
    arguments = parser.parse_args()
    if arguments.command == "record":
        return record(arguments.folder, arguments.checkout, arguments.pattern)
    return diff(arguments.before, arguments.after, arguments.pattern)


if __name__ == "__main__":
    sys.exit(main())
