"""A run goes on only with the model that it began with, wherever that now is."""

import hashlib
import json
import os
import shutil
import time

import pytest
import transformers
from safetensors.torch import load_file, save_file

import raypipe
from raypipe import ConfigError
from raypipe.io.cache import remembered_digest
from raypipe.io.digests import file_sha256, sampled_digest
from tests import samples
from tests.harness import prepared_of, run, snapshot, wait_until

TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    """A folder with a model, a template, and a run of one step that has read both."""
    root = tmp_path_factory.mktemp("original")
    model = shutil.copytree(tiny("causal_lm"), root / "model")
    # With this much in the file, a sample of its pages misses a small tensor.
    tensors = load_file(model / "model.safetensors")
    padding = tensors["transformer.ln_f.weight"].new_zeros(1 << 22)
    save_file(tensors | {"a.unused": padding}, model / "model.safetensors", {"format": "pt"})
    (root / "chat.jinja").write_text(TEMPLATE)
    changes = {"steps": 1, "lora": True, "data.chat_template": str(root / "chat.jinja"), "out": str(root / "run")}
    settings = samples.settings(root, str(model), "causal_lm", **changes)
    run(settings)
    return root, settings


@pytest.fixture
def started(original, tmp_path):
    """That folder, and the settings that make its run longer. It is put back afterwards."""
    root, settings = original
    shutil.copytree(root, tmp_path / "before")
    yield root, settings | {"steps": 2}
    shutil.rmtree(root)
    shutil.copytree(tmp_path / "before", root)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def change_one_weight(root):
    """Flip the last bit of a frozen number, and leave the file's size and modification time as they were."""
    path = root / "model/model.safetensors"
    status, sample = path.stat(), sampled_digest(path)
    with path.open("r+b") as file:
        file.seek(-8192, os.SEEK_END)
        flipped = file.read(1)[0] ^ 1
        file.seek(-8192, os.SEEK_END)
        file.write(bytes([flipped]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert sampled_digest(path) == sample


def change_config(root):
    edit_json(root / "model/config.json", lambda config: config.update(layer_norm_epsilon=0.01))


def swap_two_tokens(root):
    def swap(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        first, second = list(vocabulary)[-2:]
        vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]

    edit_json(root / "model/tokenizer.json", swap)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_one_weight, r"the model has changed since, in its weights\."),
        (change_config, r"the model has changed since, in its config\.json\."),
        (swap_two_tokens, r"the model has changed since, in its tokenizer\."),
        (lambda root: (root / "chat.jinja").write_text(f"A{TEMPLATE}"), r"the chat template has changed since\."),
    ],
    ids=["weight", "config", "tokenizer", "template"],
)
def test_a_change_is_named_and_refused(started, tmp_path, change, message):
    root, settings = started
    before = snapshot(root / "run")
    change(root)
    with pytest.raises(ConfigError, match=message):
        run(settings)
    with pytest.raises(ConfigError, match=message):
        raypipe.export(root / "run", tmp_path / "exported", quiet=True)
    assert snapshot(root / "run") == before


def test_a_model_that_was_moved_annotated_and_laid_out_anew_is_the_same(started):
    root, settings = started
    moved = shutil.copytree(root / "model", root / "moved", copy_function=shutil.copyfile)
    with pytest.raises(ConfigError, match="its model is"):  # while the old one is there, this may be a slip
        run(settings | {"model": moved})
    shutil.rmtree(root / "model")
    (moved / "README.md").write_text("A note.")
    edit_json(moved / "config.json", lambda config: config.update(transformers_version="5.0.0"))
    edit_json(moved / "tokenizer.json", lambda tokenizer: None)
    assert list(run(settings | {"model": moved}).steps["step"]) == [1, 2]

    moved.rename(root / "model")
    change_one_weight(root)
    with pytest.raises(ConfigError, match="in its weights"):
        run(settings | {"steps": 3})


def test_a_changed_image_processor_is_refused(tiny, tmp_path):
    model = shutil.copytree(tiny("image_classification"), tmp_path / "model")
    settings = samples.settings(tmp_path, model, "image_classification", steps=1)
    run(settings)
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    processor.image_mean = [0.1, 0.2, 0.3]
    processor.save_pretrained(model)
    with pytest.raises(ConfigError, match="in its image processor"):
        run(settings | {"steps": 2})


def test_a_file_in_the_hubs_cache_goes_by_its_name_until_it_is_edited(started):
    root, settings = started

    def weights_fingerprint():
        return prepared_of(settings).fingerprints["model/weights"]

    def link_to_blob(name):
        blob = link.resolve().rename(root / "blobs" / name)
        link.unlink(missing_ok=True)
        link.symlink_to(blob)

    link = root / "model/model.safetensors"
    as_plain_file = weights_fingerprint()
    (root / "blobs").mkdir()
    link_to_blob("0" * 64)
    assert weights_fingerprint() != as_plain_file, "the file was read, though its name gives its hash"
    link_to_blob(hashlib.sha256(link.read_bytes()).hexdigest())
    assert weights_fingerprint() == as_plain_file
    change_one_weight(root)
    assert weights_fingerprint() != as_plain_file


def test_a_file_is_read_again_only_once_it_has_changed(tmp_path):
    reads = []

    def read(path):
        reads.append(path)
        return file_sha256(path)

    path = tmp_path / "old/weights"
    path.parent.mkdir()
    path.write_bytes(b"one")
    wait_until(lambda: time.time() - path.stat().st_ctime > 2)  # before then, its times prove nothing
    assert remembered_digest(path, "test", read) == hashlib.sha256(b"one").hexdigest()
    path = path.parent.rename(tmp_path / "new") / "weights"
    assert remembered_digest(path, "test", read) == hashlib.sha256(b"one").hexdigest()
    assert len(reads) == 1
    for content in (b"two", b"six"):
        path.write_bytes(content)
        assert remembered_digest(path, "test", read) == hashlib.sha256(content).hexdigest()


def test_another_node_does_not_take_its_old_copy_for_a_model_with_one_changed_weight(started):
    root, settings = started
    manifests = [prepared_of(settings).workload.model.manifest]
    change_one_weight(root)
    (root / "model/model.safetensors").touch()
    manifests.append(prepared_of(settings).workload.model.manifest)
    shutil.rmtree(root / "model")  # as that node sees it
    assert manifests[0].local_folder != manifests[1].local_folder
