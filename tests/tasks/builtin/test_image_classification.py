"""Image classification, from every kind of source and at any image size."""

import io
import shutil
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from raypipe import ConfigError
from raypipe.partition.ghost import Ghost
from raypipe.tasks.base import CollateOptions
from raypipe.tasks.builtin.image_classification import infer_image_transform
from tests import reference, samples
from tests.harness import evaluate, job_of, observed, predictions, run

TASK = "image_classification"


@pytest.fixture
def settings(tiny, tmp_path):
    return samples.settings(tmp_path, tiny(TASK), TASK)


def pixels(job, epoch=0, indices=(0, 1, 2, 3, 4, 5)):
    return job.task.collate(job.train, np.array(indices), CollateOptions(epoch)).inputs["pixel_values"]


def test_every_source_gives_the_images_of_the_folder(settings, tmp_path):
    paths = sorted((tmp_path / "a").glob("*/*"))
    table = [{"File": str(path.relative_to(tmp_path)), "Class": path.parent.name} for path in paths]
    loaded = datasets.Dataset.from_dict({"img": list(map(str, paths)), "label": [row["Class"] for row in table]})
    loaded = loaded.cast_column("img", datasets.Image())
    datasets.Dataset.from_list(list(loaded)).to_parquet(tmp_path / "a.parquet")
    shutil.copytree(tmp_path / "a", tmp_path / "both/set/train")
    shutil.copytree(tmp_path / "b", tmp_path / "both/set/test")
    (tmp_path / "both/set/train/good/Thumbs.db").write_text("x")
    archive = shutil.make_archive(tmp_path / "both", "gztar", tmp_path / "both")
    expected = job_of(settings)
    for source in (samples.write_csv(tmp_path / "a.csv", table), loaded, tmp_path / "a.parquet", archive):
        job = job_of(settings | {"data.train": source, "data.eval": archive})
        assert torch.equal(pixels(job), pixels(expected))
        assert (len(job.train), len(job.evals["eval"])) == (31, 13)
        assert job.task.labels.names == tuple(samples.CLASSES)


def test_augmentation_depends_on_the_example_and_the_epoch_alone(settings):
    job = job_of(settings)
    assert torch.equal(pixels(job, 1)[3], pixels(job, 1, [3])[0])
    assert not torch.equal(pixels(job, 1), pixels(job, 2))
    assert not torch.equal(pixels(job, 1), pixels(job_of(settings | {"seed": 1}), 1))


@pytest.mark.parametrize("family", ["Bit", "EfficientNet", "MobileViT"])
def test_evaluation_resizes_crops_and_scales_as_the_models_processor_does(family):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 75, 3), dtype=np.uint8))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    sizes = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}, "do_center_crop": True}
    processor = getattr(transformers, f"{family}ImageProcessor")(**sizes)
    actual = infer_image_transform(processor, SimpleNamespace(config=None)).compute_pixels(buffer.getvalue(), None)
    np.testing.assert_allclose(actual, np.asarray(processor(image)["pixel_values"][0]), atol=1e-5)


def test_only_the_first_stage_decodes_images_and_only_the_last_reads_labels(settings):
    batches = []

    def collect_first_micro_batches(pipeline):
        for stage in pipeline.stages:
            batches.append(next(stage.loader.training_batches(range(1, 2))).micro_batches[0])

    run(settings | {"segments": 2, "steps": 1}, observed(collect_first_micro_batches))
    assert [isinstance(batch.inputs["pixel_values"], Ghost) for batch in batches] == [False, True]
    assert [bool(batch.labels) for batch in batches] == [False, True]


@pytest.mark.parametrize("model_type", ["vit", "beit", "convnext"])
def test_another_image_size_gives_the_models_own_interpolation(tiny, settings, tmp_path, model_type):
    changes = {"use_relative_position_bias": True} if model_type == "beit" else {}
    settings |= {"model": tiny(TASK, model_type, **changes), "data.image_size": 64, "steps": 0}
    result = run(settings)
    model = reference.AUTO[TASK].from_pretrained(settings["model"])
    processor = transformers.AutoImageProcessor.from_pretrained(result.path / "model")
    inputs = processor([Image.open(path) for path in sorted((tmp_path / "b").glob("*/*"))], return_tensors="pt")
    assert inputs["pixel_values"].shape[2:] == (64, 64)
    options = {} if model_type == "convnext" else {"interpolate_pos_encoding": True}
    logits = model(**inputs, **options).logits
    actual = [line["probability"] for line in predictions(result)]
    assert actual == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-5)
    if model_type == "vit":
        torch.testing.assert_close(reference.AUTO[TASK].from_pretrained(result.path / "model")(**inputs).logits, logits)


def test_top5_counts_a_label_among_the_five_likeliest(tiny, settings):
    model = tiny(TASK, id2label=(*samples.CLASSES, *"abcdefg"))
    result = evaluate(settings | {"model": model})
    lines = predictions(result)
    assert {len(set(line["top5"])) for line in lines} == {5}
    assert result.metrics["top5"] == pytest.approx(100 * np.mean([line["label"] in line["top5"] for line in lines]))


def test_a_image_that_moves_to_another_class_gets_its_label(settings, tmp_path):
    (tmp_path / "a/bad/more").mkdir()
    (tmp_path / "a/bad/30.png").rename(tmp_path / "a/bad/more/30.png")
    before = job_of(settings).train.table["labels"]
    (tmp_path / "a/bad/more").rename(tmp_path / "a/fine/0 more")
    assert job_of(settings).train.table["labels"] != before


def test_a_damaged_image_is_named_before_training(settings, tmp_path):
    path = tmp_path / "a/fine/04.png"
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ConfigError, match=r"fine/04\.png: this is not a readable (picture|image)"):
        job_of(settings)
