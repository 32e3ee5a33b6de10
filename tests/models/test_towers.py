"""A language model that is wrapped with towers trains on text, and is exported whole."""

import functools
import json

import peft
import pytest
import torch
import transformers

from raypipe import ConfigError
from raypipe.checkpoint.export import Exporter
from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.partition.ghost import Ghost
from tests import reference, wrapped, zoo
from tests.engine.test_adapters import LORA, assert_follows_peft
from tests.harness import TOLERANCE, export_run, job_of, predictions, prepared_of, run
from tests.splitting import Case

# The keys at which each family's towers begin in the hub's files.
TOWER_KEYS = {
    "gemma3": ("vision_tower.vision_model.", "multi_modal_projector."),
    "gemma4": ("model.vision_tower.", "model.audio_tower.", "model.embed_vision.", "model.embed_audio."),
    "qwen3_5": ("model.visual.", "mtp."),
    "qwen2_5_vl": ("visual.",),
    "llama4": ("vision_model.", "multi_modal_projector."),
    "mistral3": ("vision_tower.", "multi_modal_projector."),
    "llava": ("vision_tower.vision_model.", "multi_modal_projector."),
    "idefics3": ("model.vision_model.", "model.connector."),
    "voxtral": ("audio_tower.", "multi_modal_projector."),
}
ROWS = zoo.task_rows("causal_lm", 20, longest=12)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        assert Case.build("wrapped", model_type, folder)
        zoo.tokenizer().save_pretrained(folder / "model")
        return folder / "model"

    return save


def assert_is_whole(export, saved_folder, expected_model, tower_keys):
    """The export has the checkpoint's keys and towers, and loads as the model that the reference trained."""
    saved = wrapped.tensors_on_disk(saved_folder)
    exported = wrapped.tensors_on_disk(export)
    assert exported.keys() == saved.keys()
    for prefix in tower_keys:
        keys = [key for key in saved if key.startswith(prefix)]
        assert keys
        assert all(torch.equal(exported[key], saved[key]) for key in keys)

    model, report = transformers.AutoModelForMultimodalLM.from_pretrained(export, output_loading_info=True)
    assert not any(report.values()), report
    assert model.config.architectures == [type(expected_model).__name__]
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=TOLERANCE)
    for name in wrapped.PROCESSOR_FILES:
        assert (export / name).read_bytes() == (saved_folder / name).read_bytes()


@pytest.mark.sampled(9)
@pytest.mark.parametrize("model_type", list(TOWER_KEYS))
def test_it_trains_as_a_plain_loop_does_and_no_stage_holds_a_tower(settings_for, checkpoint, model_type):
    folder = checkpoint(model_type)
    settings = settings_for(folder, ROWS, steps=3, agg=1, optimizer={"weight_decay": 0.1})
    expected = reference.train(settings, ROWS)
    pipeline = LocalPipeline()
    result = run(settings, pipeline)
    assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=TOLERANCE)
    assert_is_whole(result.path / "model", folder, expected.model, TOWER_KEYS[model_type])

    language_model = [expected.model.get_decoder(), expected.model.get_output_embeddings()]
    language_numel = sum(weight.numel() for weight in torch.nn.ModuleList(language_model).parameters())
    assert language_numel < expected.model.num_parameters()
    assert sum(weight.numel for weight in pipeline.stages[0].job.graph.weights.values()) == language_numel
    held = {}
    for stage in pipeline.stages:
        for name, weight in stage.model.named_parameters(remove_duplicate=False):
            if not isinstance(weight, Ghost):
                held[expected.model.get_parameter(name)] = weight.numel()
    assert sum(held.values()) == language_numel


@pytest.mark.sampled(9)
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", *(name for name in TOWER_KEYS if name != "qwen2_5_vl")])
def test_only_the_language_model_gets_adapters_and_peft_loads_them_on_the_whole(
    settings_for, checkpoint, tmp_path, model_type
):
    folder = checkpoint(model_type)
    settings = settings_for(folder, ROWS, steps=3, agg=1, lora=LORA, optimizer={"lr": 0.05})
    result, model = assert_follows_peft(settings, ROWS)
    adapted = {layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)}
    assert adapted <= set(model.get_base_model().get_decoder().modules())
    merged = model.merge_and_unload()
    assert_is_whole(result.path / "model", folder, merged, TOWER_KEYS[model_type])
    assert_is_whole(export_run(result.path, tmp_path / "export"), folder, merged, TOWER_KEYS[model_type])


@pytest.mark.extended
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_5", "idefics3"])
def test_it_generates_what_transformers_does(settings_for, checkpoint, model_type):
    rows = [row | {"labels": [-100] * 3 + row["input_ids"][3:]} for row in ROWS[:4]]
    result = run(settings_for(checkpoint(model_type), rows, rows, steps=0, generate={"max_new_tokens": 5}))
    model = reference.load(checkpoint(model_type))
    tokenizer = zoo.tokenizer()
    for row, line in zip(rows, predictions(result), strict=True):
        tokens = model.generate(input_ids=torch.tensor([row["input_ids"][:3]]), max_new_tokens=5, do_sample=False)
        assert line["prediction"].strip() == tokenizer.decode(tokens[0, 3:], skip_special_tokens=True).strip()


def test_the_processors_chat_template_reaches_the_tokenizer_and_gives_way_to_a_new_one(settings_for, tmp_path):
    Case.build("wrapped", "llava", tmp_path)
    zoo.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "model/chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    prepared = prepared_of(settings_for(tmp_path / "model", ROWS))
    assert prepared.processor.chat_template == "the processor's"

    def exported_template(folder):
        folder.mkdir()
        Exporter(prepared.workload, prepared.skeleton, prepared.processor, None).write_processor(folder)
        return transformers.ProcessorMixin.get_processor_dict(folder)[0]["chat_template"]

    assert exported_template(tmp_path / "same") == "the processor's"
    prepared.processor.chat_template = "the run's"
    assert exported_template(tmp_path / "changed") == "the run's"


def test_a_target_that_only_a_tower_has_is_refused(settings_for, checkpoint):
    with pytest.raises(ConfigError, match=r"has no layer fc1\. Its linear layers are: down_proj, gate_proj, k_proj"):
        job_of(settings_for(checkpoint("gemma3"), ROWS, lora={"targets": ["q_proj", "fc1"]}))


@pytest.mark.extended
def test_an_adapter_is_refused_once_it_has_changed_a_tower(settings_for, checkpoint, tmp_path):
    model = peft.get_peft_model(reference.load(checkpoint("gemma3")), peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "unchanged")
    assert not any("vision" in name for name in job_of(settings_for(tmp_path / "unchanged", ROWS)).graph.weights)

    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.fill_(0.1)
    model.save_pretrained(tmp_path / "changed")
    with pytest.raises(ConfigError, match=r"also adapts model\.vision_tower\..*merge_and_unload"):
        job_of(settings_for(tmp_path / "changed", ROWS))
