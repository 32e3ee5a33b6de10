"""Chats with images give the weights, the losses and the answers of transformers in a plain loop."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from PIL import Image

from raypipe import ConfigError
from raypipe.partition.ghost import Ghost
from raypipe.tasks.images import examples as image_examples
from tests import image_chats, reference
from tests.async_cases import REPLAY_OPTIONS
from tests.harness import (
    TOLERANCE,
    assert_matches,
    assert_same_weights,
    evaluate,
    evaluate_run,
    export_run,
    job_of,
    observed,
    predict,
    predictions,
    run,
    weights,
)
from tests.quantized import LORA, assert_same_adapter, load_quantized, read_adapter, with_adapter
from tests.replay import Replay
from tests.tasks.images.cases import ARCHITECTURES, TASK, case, freeze_towers


def find_cuts(settings):
    """Return a cut before the tower's second block, and one before the language model's."""
    names = [unit.name for unit in job_of(settings).graph.units]
    return [name for name in names if name.endswith((".layers.1", ".blocks.1"))]


def assert_same_evaluation(result, model, eval_rows):
    loss = reference.evaluation_loss(model, eval_rows, TASK)
    assert result.metrics["eval_loss"] == pytest.approx(loss, rel=TOLERANCE)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_language_model_trains_as_in_a_plain_loop(settings_for, image_model, architecture):
    settings, rows, eval_rows = case(settings_for, image_model(architecture))
    result = run(settings)
    expected = reference.train(settings, rows, prepare=freeze_towers)
    assert_matches(result, expected)
    assert_same_evaluation(result, expected.model, eval_rows)


@pytest.mark.extended
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_asynchronous_alg_follows_its_definition(settings_for, image_model, architecture):
    changes = {"alg": "stale_ws", "stages": 3, "checkpoint": {"every": 9}, "train_towers": True}
    settings, rows, eval_rows = case(settings_for, image_model(architecture), **changes)
    settings |= {"cuts": find_cuts(settings), "placement": [0, 1, 2]}
    if architecture not in ("idefics3", "llava"):  # their embedding is the head too
        settings |= {"stages": 2, "placement": [0, 1, 0]}
    result = run(settings)
    expected = Replay(settings, rows, **REPLAY_OPTIONS["stale_ws"])
    assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=TOLERANCE)
    assert_same_weights(result.path / "model", expected.model.state_dict())
    assert_same_evaluation(result, expected.model, eval_rows)


@pytest.mark.extended
@pytest.mark.parametrize(
    "changes",
    [
        {"alg": "zero_bubble", "recompute": True},
        pytest.param({"alg": "ddp"}, marks=pytest.mark.slow),
        pytest.param({"replicas": 2, "recompute": "nested"}, marks=pytest.mark.slow),
    ],
)
def test_a_trained_tower_sits_out_a_step_without_images(settings_for, image_model, changes):
    optimizer = {"name": "adamw", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
    changes = {"batch": 3, "agg": 1 if "replicas" in changes else 2, "train_towers": True} | changes
    settings, rows, _ = case(settings_for, image_model("gemma3"), optimizer=optimizer, **changes)
    rows = [*rows[:2], rows[5], *rows[2:5], *rows[8:11]]
    assert not any(row["images"] for row in rows[3:6])
    settings = settings | {"data": {"train": rows, "shuffle": False}}
    assert_matches(run(settings), reference.train(settings, rows))


@pytest.mark.extended
def test_train_towers_may_name_the_projector_alone(settings_for, image_model):
    settings, rows, _ = case(settings_for, image_model("llava"), train_towers=["model.multi_modal_projector"])

    def prepare(model):
        freeze_towers(model).model.multi_modal_projector.requires_grad_(True)

    assert_matches(run(settings), reference.train(settings, rows, prepare=prepare))
    with pytest.raises(ConfigError, match="train_towers: the model has no module projector"):
        job_of(settings | {"train_towers": ["projector"]})
    with pytest.raises(ConfigError, match="train_towers: lm_head is in no vision tower"):
        job_of(settings | {"train_towers": ["lm_head"]})
    with pytest.raises(ConfigError, match=r"no layer fc1.*Its towers get adapters only with"):
        job_of(settings | {"train_towers": False, "lora": {"targets": ["q_proj", "fc1"]}})


@pytest.mark.extended
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("idefics3", {"frozen_precision": "nf4"}),
        ("llava", {"train_towers": True, "lora": LORA | {"train": ["multi_modal_projector"]}}),
        pytest.param("gemma3", {}, marks=pytest.mark.slow),
        ("qwen2_5_vl", {"frozen_precision": "nf4", "train_towers": True}),
        ("mistral3", {"frozen_precision": "int8"}),
    ],
)
def test_an_adapter_trains_as_under_peft(settings_for, image_model, architecture, changes):
    settings, rows, _ = case(settings_for, image_model(architecture), **{"lora": LORA} | changes)
    start = run(settings | {"steps": 1, "optimizer": {"lr": 0.0}, "out": settings["out"] + "-start"})

    def prepare(base):
        if "frozen_precision" in changes:
            base = load_quantized(settings["model"], changes["frozen_precision"], TASK)
        return with_adapter(base, start.path / "adapter")

    result = run(settings)
    assert_same_adapter(result, reference.train(settings, rows, prepare=prepare).model)
    adapts_tower = any("vis" in key for key in read_adapter(result))
    assert adapts_tower == changes.get("train_towers", False)


@pytest.mark.extended
def test_an_adapter_of_the_tower_trains_on_with_its_processor(settings_for, image_model):
    changes = {"lora": LORA, "train_towers": True, "steps": 1, "data.processor": {"do_image_splitting": False}}
    settings, rows, _ = case(settings_for, image_model("idefics3"), **changes)
    adapter = run(settings).path / "adapter"
    settings, rows, _ = case(settings_for, adapter, steps=2)

    def prepare(base):
        base.name_or_path = str(adapter)  # where the reference finds the processor
        return with_adapter(base, adapter)

    expected = reference.train(settings | {"model": image_model("idefics3")}, rows, prepare=prepare)
    assert_same_adapter(run(settings), expected.model)


@pytest.mark.parametrize("architecture", ["idefics3"])
def test_only_the_stages_that_read_pixels_decode_images(settings_for, image_model, architecture, monkeypatch):
    settings, _, _ = case(settings_for, image_model(architecture), steps=1)
    first_block = next(unit.name for unit in job_of(settings).graph.units[1:] if not unit.needs_images)
    decoded = []
    to_rgb = image_examples.to_rgb
    monkeypatch.setattr(image_examples, "to_rgb", lambda content: decoded.append(content) or to_rgb(content))
    seen = {}

    def collate_on_each_stage(pipeline):
        for stage in pipeline.stages:
            decoded.clear()
            (batch,) = stage.loader.training_batches(range(1, 2))
            seen[stage.index] = (len(decoded), batch.micro_batches[0].inputs["pixel_values"])

    run(settings | {"cuts": [first_block]}, observed(collate_on_each_stage))
    assert [count for count, _ in seen.values()] == [4, 0]
    assert isinstance(seen[1][1], Ghost) and seen[1][1].shape == seen[0][1].shape


@pytest.mark.extended
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("gemma3", {"num_beams": 2}),
        ("paddleocr_vl", {}),  # its positions have three axes, as those of Qwen2.5-VL do
        ("qwen2_5_vl", {"num_beams": 2}),
        ("qwen3_5", {"num_beams": 2}),  # it generates without a cache
        ("mistral3", {}),
        ("gemma4", {}),  # its layers differ in their caches, and its tower branches on large tensors
    ],
)
def test_generated_tokens_are_those_of_generate(settings_for, image_model, tmp_path, architecture, options):
    options = options | {"max_new_tokens": 5}
    settings, _, rows = case(settings_for, image_model(architecture), generate=options, agg=2, batch=4)
    model, processor = image_chats.load(settings["model"])
    expected = [image_chats.generate(model, processor, [row], **options)[0] for row in rows]
    settings |= {"cuts": find_cuts(settings)}
    assert [line["tokens"] for line in predictions(evaluate(settings))] == expected

    settings |= {"data": {"predict": settings["data"]["eval"]}, "out": str(tmp_path / "predictions")}
    assert [line["tokens"] for line in predict(settings)] == expected


@pytest.mark.extended
@pytest.mark.parametrize(
    ("architecture", "processor_settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
        ("qwen2_5_vl", {"max_pixels": 1024}),
    ],
)
def test_the_export_keeps_the_settings_of_the_processor(
    settings_for, image_model, tmp_path, architecture, processor_settings
):
    changes = {"lora": LORA, "steps": 1, "data.processor": processor_settings}
    settings, _, rows = case(settings_for, image_model(architecture), **changes)
    result = run(settings)
    original = transformers.AutoProcessor.from_pretrained(settings["model"])
    expected = original(*_question(rows[2], original), **processor_settings)["input_ids"]
    assert expected != original(*_question(rows[2], original))["input_ids"]
    exported = export_run(result.path, tmp_path / "export")
    for folder in (result.path / "model", result.path / "adapter", exported):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        assert processor(*_question(rows[2], processor))["input_ids"] == expected

    assert_same_evaluation(result, reference.load(result.path / "model", TASK), rows)
    assert_same_weights(exported, weights(result.path / "model"))
    adapted = peft.PeftModel.from_pretrained(reference.load(settings["model"], TASK), result.path / "adapter")
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), weights(exported), rtol=0, atol=TOLERANCE)
    assert evaluate_run(result.path).metrics["eval_loss"] == pytest.approx(result.metrics["eval_loss"])
    assert "pipeline_tag: image-text-to-text" in (exported / "README.md").read_text()
    assert json.loads((result.path / "model/tokenizer.json").read_text())["padding"] is None
    assert json.loads((exported / "preprocessor_config.json").read_text())["image_processor_type"]


def copy_in_older_layout(model, folder, **image_settings):
    """Return a copy of a model with its processor saved as on the hub: in preprocessor_config.json alone."""
    shutil.copytree(model, folder)
    settings = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").unlink()
    image_settings = settings["image_processor"] | {"processor_class": settings["processor_class"]} | image_settings
    (folder / "preprocessor_config.json").write_text(json.dumps(image_settings))
    return str(folder)


@pytest.mark.extended
def test_a_size_wins_over_the_older_keys_of_a_checkpoint(settings_for, image_model, tmp_path):
    model = copy_in_older_layout(image_model("paddleocr_vl"), tmp_path / "old", min_pixels=256, max_pixels=10**6)
    settings, _, _ = case(settings_for, model, steps=0)
    result = run(settings | {"data.processor": {"size": {"shortest_edge": 256, "longest_edge": 1024}}})
    processor = transformers.AutoProcessor.from_pretrained(result.path / "model")
    grid = processor.image_processor(Image.new("RGB", (200, 200)))["image_grid_thw"]
    assert grid.tolist() == [[1, 4, 4]]  # 1,024 pixels, in patches of 8 by 8


@pytest.mark.extended
@pytest.mark.parametrize("has_processor", [True, False])
def test_an_adapter_from_text_brings_its_tokens(settings_for, image_model, tmp_path, has_processor):
    model = copy_in_older_layout(image_model("paddleocr_vl"), tmp_path / "old")
    changes = {"lora": LORA, "steps": 1, "data.add_tokens": ["<|note|>"]}
    adapter = run(settings_for(model, [{"text": "a <|note|> b"}], **changes)).path / "adapter"
    if not has_processor:
        (adapter / "preprocessor_config.json").unlink()
    job = job_of(settings_for(adapter, [{"question": "a", "answer": "<|note|>"}], task=TASK))
    note = transformers.AutoTokenizer.from_pretrained(adapter).convert_tokens_to_ids("<|note|>")
    assert job.train.read_example(0, ["labels"])["labels"][-2] == note


def _question(row, processor):
    """Return the images and the text of a chat, as a processor takes them."""
    return [image_chats.open_images(row)], [processor.apply_chat_template(row["messages"], tokenize=False)]


@pytest.mark.extended
def test_a_tower_that_calls_a_layer_for_each_image_is_one_unit(settings_for, image_model):
    settings, rows, _ = case(settings_for, image_model("hunyuan_vl"), train_towers=True, agg=6)
    assert [unit.name for unit in job_of(settings).graph.units if unit.needs_images] == ["model.image_features"]
    assert_matches(run(settings), reference.train(settings, rows, parts=6))
