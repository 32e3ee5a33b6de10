"""Paths in the temporary copy of a job's working folder."""

import pytest

from raypipe import ConfigError
from raypipe.io.ray_job_paths import locate_output


def test_results_are_moved_out_of_the_temporary_folder_or_refused(tmp_path, monkeypatch, capsys):
    job_folder = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1"
    job_folder.mkdir(parents=True)
    monkeypatch.chdir(job_folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate_output(tmp_path / "kept") == tmp_path / "kept"
    assert not capsys.readouterr().err
    assert locate_output("runs/a") == tmp_path / "raypipe-results/runs/a"
    assert "takes its place" in capsys.readouterr().err
    for name in ("../a", "../../a"):
        with pytest.raises(ConfigError, match="Name an absolute folder or a URI"):
            locate_output(name)
