"""The script behind `make test-gpu`."""

import os

from tests.gpu_check import Part, run_parts


def test_a_part_that_fails_or_hangs_leaves_its_output_and_time_for_the_next(tmp_path):
    programs = {
        "fails": "print('a'); raise SystemExit(3)",
        "hangs": "import time; print('b', flush=True); time.sleep(200)",
        "passes": "print('c')",
    }
    deadlines = {"fails": 60, "hangs": 2, "passes": 60}
    parts = [Part(name, ["-S", "-c", program], deadlines[name], os.environ) for name, program in programs.items()]
    assert not run_parts(parts, tmp_path, "title")
    outcomes = [line.partition(" after")[0] for line in (tmp_path / "summary.txt").read_text().splitlines()]
    assert outcomes == ["title", "fails: FAILED with status 3", "hangs: out of time", "passes: passed"]
    assert [(tmp_path / f"{name}.txt").read_text() for name in programs] == ["a\n", "b\n", "c\n"]
