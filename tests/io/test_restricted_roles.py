"""Buckets under a role that covers objects alone, on fake servers."""

import pytest

import raypipe
from raypipe.io import storage
from raypipe.io.cache import fetch_local_copy
from raypipe.io.storage import copy_file, copy_tree, list_files, locate, remove_tree
from tests.harness import assert_same_weights, run, weights
from tests.io.fake_stores import serve


def serve_uris(scheme, monkeypatch, options=""):
    """Yield a function from a bucket and a key to a URI on a new server. No credentials are looked for."""
    open_filesystem = storage._open_filesystem
    user = {"gs": "anonymous", "s3": "tester:not-a-secret"}[scheme]
    monkeypatch.setattr(storage, "_open_filesystem", lambda uri: open_filesystem(uri.replace("://", f"://{user}@", 1)))
    with serve(scheme) as server:
        yield lambda path: f"{scheme}://{path}?scheme=http&endpoint_override={server.address}{options}"


@pytest.fixture
def gs(monkeypatch):
    yield from serve_uris("gs", monkeypatch)


@pytest.fixture
def s3(monkeypatch):
    yield from serve_uris("s3", monkeypatch, "&region=us-east-1")


@pytest.mark.parametrize("path", ["runs", pytest.param("runs/", marks=pytest.mark.extended), "runs/not/yet"])
def test_a_gcs_folder_is_written_listed_downloaded_and_removed(gs, path):
    folder = locate(gs(path))
    assert folder.exists() == ("yet" not in path)
    assert list(folder.iterdir()) == []
    for name in ("run.json", "checkpoints/step-2/manifest.json", "checkpoints/step-4/manifest.json"):
        (folder / name).write_bytes(name.encode())
    assert folder.is_dir()
    assert list(folder.iterdir()) == [folder / "checkpoints", folder / "run.json"]
    assert [child.name for child in (folder / "checkpoints").iterdir()] == ["step-2", "step-4"]
    remove_tree(folder / "checkpoints/step-2")
    remaining = ["checkpoints/step-4/manifest.json", "run.json"]
    assert list_files(folder) == remaining
    assert list_files(locate(fetch_local_copy(gs(path)))) == remaining
    assert locate(fetch_local_copy(str(folder / "run.json"))).read_text() == "run.json"
    remove_tree(folder)
    assert list_files(folder) == []


def test_a_file_that_the_role_cannot_read_is_not_a_missing_file(gs):
    folder = locate(gs("runs/one"))
    (folder / "unreadable").write_bytes(b"abc")
    assert (folder / "unreadable").is_file()
    assert not (folder / "unreadable-and-absent").exists()
    with pytest.raises(PermissionError):
        (folder / "unreadable").read_bytes()


def test_an_s3_role_for_one_prefix_reaches_only_that(s3):
    for path in ("runs/team", "runs/team/new"):
        assert not locate(s3(path)).exists()
    for path in ("runs", "runs/others/new"):
        with pytest.raises(raypipe.ConfigError, match=r"access is denied\. Check the bucket's name"):
            locate(s3(path))


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_missing_bucket_is_named(scheme, request):
    uri = request.getfixturevalue(scheme)
    for path in ("absent", "absent/run"):
        with pytest.raises(raypipe.ConfigError, match=r"there is no bucket absent\. Create it"):
            locate(uri(path))


@pytest.mark.parametrize("path", ["private", "private/run"])
def test_a_gcs_bucket_whose_objects_are_denied_too_is_refused_at_once(gs, path):
    with pytest.raises(raypipe.ConfigError, match=r"access is denied\. Check the bucket's name"):
        locate(gs(path))


@pytest.mark.extended
@pytest.mark.parametrize("at_top", ["out", "model"])
def test_a_run_on_gcs_resumes_and_ends_as_one_in_a_folder(gs, at_top, settings_for, rows, tmp_path):
    common = {"checkpoint": {"every": 1, "keep": 2}, "alg": "1f1b", "cuts": ["transformer.h.2"], "steps": 3}
    settings = settings_for("gpt2", rows, **common)
    local = run(settings)
    if at_top == "out":
        settings["out"] = gs("runs")
    else:
        copy_tree(locate(settings["model"]), locate(gs("runs")))
        copy_file(locate(settings["data"]["train"]), locate(gs("runs/train.jsonl")))
        settings |= {"out": gs("runs/not/yet"), "model": gs("runs")}
        settings["data"] |= {"train": gs("runs/train.jsonl")}
    out = run(settings | {"steps": 2}).path
    assert [child.name for child in (out / "checkpoints").iterdir()] == ["step-1", "step-2"]
    (out / "checkpoints/step-2/note").write_bytes(b"")  # It would be gone if the step were trained again.
    run(settings)
    assert (out / "checkpoints/step-2/note").exists()
    assert [child.name for child in (out / "checkpoints").iterdir()] == ["step-2", "step-3"]
    copy_tree(out / "model", tmp_path / "downloaded")
    assert_same_weights(tmp_path / "downloaded", weights(local.path / "model"), tolerance=0)
