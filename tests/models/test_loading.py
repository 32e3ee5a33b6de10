"""A stage holds its own weights and no others."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from raypipe.engine.pipeline import LocalPipeline
from raypipe.errors import SplitError
from raypipe.partition.ghost import Ghost
from tests import reference, zoo
from tests.harness import assert_matches, assert_same_weights, run, weights


def test_each_stage_holds_only_its_own_weights(settings_for, rows):
    pipeline = LocalPipeline()
    run(settings_for("llama", rows, stages=3, cuts=["model.layers.1", "model.layers.3"], steps=1), pipeline)
    held = [
        {name for name, parameter in stage.model.named_parameters() if not isinstance(parameter, Ghost)}
        for stage in pipeline.stages
    ]
    assert {name.split(".")[2] for name in held[1]} == {"1", "2"}
    assert sorted(name for names in held for name in names) == sorted(zoo.build("llama").state_dict())


def test_weights_that_differ_in_the_checkpoint_stay_untied_whatever_the_config_says(settings_for, rows, tmp_path):
    zoo.build("gpt2", tie_word_embeddings=False).save_pretrained(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    settings = settings_for(tmp_path / "model", rows, cuts=["transformer.h.2"])
    expected = reference.train(settings, rows)
    assert not torch.equal(expected.model.lm_head.weight, expected.model.transformer.wte.weight)
    assert_matches(run(settings), expected)


def test_a_missing_weight_is_drawn_from_the_seed_whatever_the_cuts(settings_for, rows, tmp_path, capsys):
    zoo.build("llama").save_pretrained(tmp_path / "model")
    tensors = load_file(tmp_path / "model/model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model/model.safetensors", {"format": "pt"})
    one, three, other = (
        run(settings_for(tmp_path / "model", rows, steps=0, stages=stages, seed=seed)).path / "model"
        for stages, seed in ((1, 0), (3, 0), (1, 1))
    )
    assert "lacks lm_head.weight" in capsys.readouterr().err
    assert_same_weights(three, weights(one), tolerance=0)
    assert not torch.equal(weights(other)["lm_head.weight"], weights(one)["lm_head.weight"])


def test_a_ghost_gives_ghosts_and_never_a_number():
    ghost = Ghost((2, 3), torch.float32, torch.device("cpu"))
    result = (ghost @ torch.ones(3, 5)).tanh()
    assert isinstance(result, Ghost)
    assert result.shape == (2, 5)
    assert torch.ones_like(ghost).sum() == 6
    for use in (lambda: result.sum().item(), lambda: bool(result[0, 0] > 0), result.nonzero):
        with pytest.raises(SplitError):
            use()
