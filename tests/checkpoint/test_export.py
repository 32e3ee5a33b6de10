"""The settings of an export. `export_precision` casts as transformers does when it loads a model in that type."""

import pytest
import torch
import transformers
from typer.testing import CliRunner

import raypipe
from raypipe import ConfigError
from raypipe.cli import app
from tests import reference, wrapped, zoo
from tests.harness import assert_same_weights, export_run, run
from tests.splitting import Case


def assert_is_cast(folder, fp32_folder, dtype):
    (kind,) = transformers.AutoConfig.from_pretrained(folder).architectures
    expected = getattr(transformers, kind).from_pretrained(fp32_folder, dtype=dtype).state_dict()
    assert_same_weights(folder, expected, tolerance=0)


def test_a_run_exports_in_its_precision_and_the_command_in_another(settings_for, rows, tmp_path):
    result = run(settings_for("gpt2", rows, steps=1, lora=True, export_precision="bf16"))
    assert {tensor.dtype for tensor in wrapped.tensors_on_disk(result.path / "model").values()} == {torch.bfloat16}
    assert {tensor.dtype for tensor in wrapped.tensors_on_disk(result.path / "adapter").values()} == {torch.float32}
    assert_is_cast(result.path / "model", export_run(result.path, tmp_path / "fp32", "fp32"), torch.bfloat16)
    with pytest.raises(ConfigError, match="export_precision='int8' is not valid"):
        export_run(result.path, tmp_path / "int8", "int8")


@pytest.mark.extended
@pytest.mark.parametrize(("task", "model_type"), [("seq2seq", "t5"), ("wrapped", "llava")])
def test_towers_are_cast_too_and_what_needs_float32_is_not(settings_for, tmp_path, task, model_type):
    case = Case.build(task, model_type, tmp_path)
    result = run(settings_for(tmp_path / "model", case.rows, task=case.task, steps=1, agg=1))
    export = export_run(result.path, tmp_path / "fp16", "fp16")
    assert_is_cast(export, result.path / "model", torch.float16)
    for key, tensor in wrapped.tensors_on_disk(export).items():
        assert tensor.dtype is (torch.float32 if ".wo." in key else torch.float16)


@pytest.mark.extended
def test_a_weight_that_fp16_cannot_hold_is_refused(settings_for, rows, tmp_path):
    model = zoo.build("llama")
    model.model.embed_tokens.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path / "model")
    result = run(settings_for(tmp_path / "model", rows, steps=1))
    with pytest.raises(ConfigError, match=r"embed_tokens\.weight has values that are too large for export_precision"):
        export_run(result.path, tmp_path / "fp16", "fp16")
    assert reference.load(export_run(result.path, tmp_path / "bf16", "bf16")).model.embed_tokens.weight[0, 0] > 9e5


@pytest.mark.extended
def test_the_command_writes_the_adapter_or_the_merged_model_whichever_the_run_did(settings_for, rows, tmp_path):
    merged = run(settings_for("llama", rows, steps=1, lora=True))
    unmerged = run(settings_for("llama", rows, steps=1, lora={"merge": False}))
    for result, merge, expected in ((merged, "false", "adapter"), (unmerged, "true", "model")):
        command = ["export", str(result.path), str(tmp_path / merge), f"lora.merge={merge}", "export_precision=fp32"]
        assert CliRunner().invoke(app, command).exit_code == 0
        exported = wrapped.tensors_on_disk(tmp_path / merge)
        torch.testing.assert_close(exported, wrapped.tensors_on_disk(merged.path / expected), rtol=0, atol=0)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("lora", "message"), [(None, "so it has no adapter"), ({"merge": False, "targets": ["lm_head"]}, "tied to another")]
)
def test_a_merge_that_is_impossible_is_refused(settings_for, rows, tmp_path, lora, message):
    result = run(settings_for("gpt2", rows, steps=1, lora=lora))
    with pytest.raises(ConfigError, match=message):
        raypipe.export(result.path, tmp_path / "merged", merge=True, quiet=True)
