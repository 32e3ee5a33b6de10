"""On a GPU, every kind of model and of adapter gives its reference."""

import pytest

from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.partition.ghost import Ghost
from tests import reference, zoo
from tests.engine.test_adapters import LORA, assert_follows_peft
from tests.gpu.settings import CUDA
from tests.harness import assert_matches, assert_same_weights, run
from tests.models.test_added_tokens import resize, with_tokens
from tests.splitting import Case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("model", [name for name in zoo.ARCHITECTURES if "dropout" not in name])
def test_every_architecture_gives_the_plain_loop(settings_for, rows, model):
    settings = settings_for(model, rows, stages=3, steps=2, **CUDA)
    assert_matches(run(settings), reference.train(settings, rows, "cuda"))


def test_a_mixture_of_experts_learns_from_its_router_loss(settings_for, rows, tmp_path):
    zoo.build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5).save_pretrained(tmp_path / "model")
    settings = settings_for(tmp_path / "model", rows, agg=1, cuts=["model.layers.1"], **CUDA)
    expected = reference.train(settings, rows, "cuda", router_loss=0.5)
    assert_same_weights(run(settings).path / "model", expected.model.state_dict())


@pytest.mark.parametrize("options", [{}, {"dora": True, "rslora": True}], ids=["lora", "dora"])
def test_adapters_follow_peft(settings_for, rows, options):
    result, model = assert_follows_peft(settings_for("gpt2", rows, lora=LORA | options, **CUDA), rows)
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())


def test_added_tokens_are_trained_as_peft_trains_them(settings_for, saved, rows):
    rows = [{"input_ids": [zoo.VOCABULARY, *row["input_ids"], zoo.VOCABULARY + 1, zoo.END]} for row in rows]
    settings = settings_for(saved("llama", with_tokenizer=True), rows, lora=LORA, **CUDA)
    result, model = assert_follows_peft(with_tokens(settings), rows, resize)
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())


def test_a_model_with_a_tower_gives_the_plain_loop_and_the_tower_stays_off_the_device(settings_for, tmp_path):
    case = Case.build("wrapped", "gemma3", tmp_path)
    settings = settings_for(tmp_path / "model", case.rows, steps=3, agg=1, **CUDA)
    pipeline = LocalPipeline("cuda")
    result = run(settings, pipeline)
    assert list(result.steps["loss"]) == pytest.approx(reference.train(settings, case.rows, "cuda").losses, rel=1e-5)
    for stage in pipeline.stages:
        assert {type(weight) for weight in stage.model.model.vision_tower.parameters()} == {Ghost}
