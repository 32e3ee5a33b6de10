"""A checkpoint's files: their format, their checksums, and writing them while training goes on."""

import hashlib
import json
import os
import pickle
import shutil
import threading

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import raypipe
from raypipe.checkpoint import shards
from raypipe.checkpoint.writer import start_writing
from raypipe.io.tensor_files import TensorFile, serialize_tensors
from tests.harness import assert_same_weights, run, snapshot, weights

ADAMW = {"name": "adamw", "lr": 0.01, "eps": 1e-4}
DTYPES = st.sampled_from(
    [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
)
SHAPES = st.lists(st.integers(0, 4), max_size=3)
TENSOR_SPECS = st.dictionaries(st.text("ab.:é", min_size=1), st.tuples(SHAPES, DTYPES), max_size=4)


@given(TENSOR_SPECS)
def test_the_safetensors_library_reads_what_is_written_here_and_the_reverse(tmp_path_factory, specs):
    tensors = {}
    for name, (shape, dtype) in specs.items():
        reversed_dims = list(reversed(range(len(shape))))
        tensors[name] = (9 * torch.rand(shape)).to(dtype).permute(reversed_dims)  # Most are not contiguous.
    torch.testing.assert_close(safetensors.torch.load(b"".join(serialize_tensors(tensors))), tensors, rtol=0, atol=0)

    path = tmp_path_factory.getbasetemp() / "theirs.safetensors"
    safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    with path.open("rb") as file:
        reader = TensorFile(file)
        torch.testing.assert_close({name: reader.read(name) for name in reader.names}, tensors, rtol=0, atol=0)


def test_with_room_for_a_copy_the_tensors_are_free_before_the_disk_has_taken_a_byte(tmp_path):
    slow = tmp_path / "slow"
    os.mkfifo(slow)
    weight = torch.ones(1 << 18)
    writing = start_writing({"weight": weight}, slow, max_copy_bytes=weight.nbytes)
    weight.zero_()
    assert not writing.done()
    assert safetensors.torch.load(slow.read_bytes())["weight"].all()


def test_without_room_the_file_is_complete_when_training_goes_on(tmp_path):
    weight = torch.ones(1 << 18)
    threads = threading.active_count()
    writing = start_writing({"weight": weight}, tmp_path / "file", max_copy_bytes=weight.nbytes - 1)
    content = (tmp_path / "file").read_bytes()
    assert writing.done()
    assert writing.result() == ("file", len(content), hashlib.sha256(content).hexdigest())
    assert threading.active_count() <= threads


def flip_a_bit(folder):
    content = bytearray((folder / "stage-1.safetensors").read_bytes())
    content[-99] ^= 1
    (folder / "stage-1.safetensors").write_bytes(content)


def unlist_a_file(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["files"]["stage-1.safetensors"]
    (folder / "manifest.json").write_text(json.dumps(manifest))


DAMAGES = {
    "a flipped bit": flip_a_bit,
    "a truncated file": lambda folder: os.truncate(folder / "stage-0.safetensors", 5000),
    "a missing file": lambda folder: (folder / "stage-0.safetensors").unlink(),
    "a truncated manifest": lambda folder: os.truncate(folder / "manifest.json", 30),
    "an unlisted file": unlist_a_file,
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(settings_for, rows, capsys, damage):
    settings = settings_for(
        "gpt2-dropout", rows, optimizer=ADAMW, checkpoint={"every": 2}, cuts=["transformer.h.2"], alg="1f1b"
    )
    unbroken = run(settings)
    expected = {key: tensor.clone() for key, tensor in weights(unbroken.path / "model").items()}
    DAMAGES[damage](unbroken.path / "checkpoints/step-5")
    shutil.rmtree(unbroken.path / "model")  # With its model, the run would count as finished.
    resumed = run(settings)
    assert "step-5 is damaged" in capsys.readouterr().err
    assert_same_weights(resumed.path / "model", expected, tolerance=0)
    # Only step 5, the one after the last good checkpoint, was run again.
    assert list(resumed.steps["seconds"] == unbroken.steps["seconds"]) == [True] * 4 + [False]


def test_a_checkpoint_of_a_newer_format_is_refused_and_left_alone(settings_for, rows):
    settings = settings_for("gpt2", rows, steps=1)
    manifest = run(settings).path / "checkpoints/step-1/manifest.json"
    manifest.write_text(json.dumps({"format": 2, "parts": []}))
    before = snapshot(manifest.parents[2])
    with pytest.raises(raypipe.ConfigError, match=r"checkpoint format 2, from a newer raypipe.*Upgrade"):
        raypipe.train(settings | {"steps": 2})
    assert snapshot(manifest.parents[2]) == before


def test_a_pickle_in_a_checkpoint_is_never_run_even_with_the_right_checksum(settings_for, rows, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    settings = settings_for("gpt2", rows, steps=1, stages=1)
    content = pickle.dumps(Marker())
    folder = run(settings).path / "checkpoints/step-1"
    (folder / "stage-0.safetensors").write_bytes(content)
    files = {"stage-0.safetensors": {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}}
    (folder / "manifest.json").write_text(json.dumps({"format": 1, "step": 1, "files": files}))
    with pytest.raises(raypipe.RunError, match="is not a safetensors file"):
        run(settings | {"steps": 2})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("step", "step_before"), [(4, 2), (5, 4)], ids=["in the background", "at the end"])
def test_a_full_disk_ends_the_run_and_leaves_the_checkpoint_before(settings_for, rows, monkeypatch, step, step_before):
    def write_to_a_full_disk(tensors, path, max_copy_bytes):
        if path.match(f"step-{step}/stage-1.safetensors"):
            path.symlink_to("/dev/full")
        return start_writing(tensors, path, max_copy_bytes)

    common = {"optimizer": ADAMW, "checkpoint": {"every": 2, "keep": 1}, "cuts": ["transformer.h.2"], "alg": "1f1b"}
    settings = settings_for("gpt2", rows, **common)
    with monkeypatch.context() as patch:
        patch.setattr(shards, "start_writing", write_to_a_full_disk)
        with pytest.raises(raypipe.RunError, match=rf"Step {step} could not be saved: .*No space left"):
            run(settings)
    assert os.listdir(f"{settings['out']}/checkpoints") == [f"step-{step_before}"]
    resumed = run(settings)
    unbroken = run(settings_for("gpt2", rows, **common))
    assert_same_weights(resumed.path / "model", weights(unbroken.path / "model"), tolerance=0)
