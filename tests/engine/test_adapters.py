"""LoRA and frozen layers give the loop of peft and torch, and export what those load."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from raypipe import ConfigError
from tests import reference, zoo
from tests.harness import assert_same_weights, job_of, observed, run, weights
from tests.splitting import Case

ALGS = ["sync", "seq", "gpipe", "1f1b", "interleaved", "zero_bubble", "ddp"]
LORA = {"r": 2, "alpha": 8}


def assert_follows_peft(settings, rows, prepare=lambda model: None):
    """Check a LoRA run against a plain loop with peft, and return the run's result and that loop's model.

    The reference starts from the adapter that a run of no steps exports.
    """
    start = run(settings | {"steps": 0, "alg": "sync", "stages": 1, "replicas": 1, "out": f"{settings['out']}-start"})

    def adapt(model):
        prepare(model)
        return peft.PeftModel.from_pretrained(model, start.path / "adapter", is_trainable=True).train()

    expected = reference.train(settings, rows, prepare=adapt)
    result = run(settings)
    assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=1e-5)
    assert list(result.steps["grad_norm"]) == pytest.approx(expected.norms, rel=1e-4)
    adapter = load_file(result.path / "adapter/adapter_model.safetensors")
    expected_adapter = peft.get_peft_model_state_dict(expected.model, save_embedding_layers=False)
    torch.testing.assert_close(adapter, expected_adapter, rtol=0, atol=1e-5)
    assert all(weight.any() for weight in adapter.values())
    return result, expected.model


@pytest.mark.sampled(4)
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("alg", ALGS)
def test_every_alg_gives_the_loop_of_peft_and_merges_as_peft_does(settings_for, rows, alg, replicas):
    result, model = assert_follows_peft(settings_for("gpt2", rows, alg=alg, replicas=replicas, lora=LORA), rows)
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("task", "model_type"),
    [
        ("seq2seq", "t5"),
        ("masked_lm", "bert"),
        ("classification", "distilbert"),
        ("classification", "bert"),
        ("causal_lm", "mixtral"),
    ],
)
def test_other_tasks_train_their_adapters_and_a_classifier_its_whole_head(settings_for, tmp_path, task, model_type):
    Case.build(task, model_type, tmp_path)
    rows = zoo.task_rows(task, 20)
    settings = settings_for(tmp_path / "model", rows, task=task, stages=3, lora=LORA, recompute=True)
    result, model = assert_follows_peft(settings, rows)
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())


def test_frozen_weights_held_in_half_precision_act_as_their_rounded_values(settings_for, rows):
    def round_off(model):
        for parameter in model.parameters():
            if parameter.ndim == 2:
                parameter.data = parameter.data.bfloat16().float()

    settings = settings_for("llama", rows, lora=LORA | {"targets": ["q_proj", "down_proj"]}, frozen_precision="bf16")
    result, model = assert_follows_peft(settings, rows, round_off)
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())
    held = {}
    run(
        settings | {"out": f"{settings['out']}-2"},
        observed(lambda pipeline: held.update(pipeline.stages[0].weights.parameters)),
    )
    frozen_matrices = [weight for weight in held.values() if weight.ndim == 2 and not weight.requires_grad]
    assert {weight.dtype for weight in frozen_matrices} == {torch.bfloat16}


@pytest.mark.extended
def test_an_unmerged_model_loads_with_its_adapter_and_a_checkpoint_holds_only_that(settings_for, rows):
    settings = settings_for("llama", rows, rows, lora=LORA | {"merge": False, "dropout": 0.3})
    unbroken = run(settings | {"out": f"{settings['out']}-unbroken"})
    run(settings | {"steps": 2})
    resumed = run(settings | {"stages": 3})
    model = reference.AUTO["causal_lm"].from_pretrained(resumed.path / "model")
    assert reference.evaluation_loss(model, rows) == pytest.approx(unbroken.metrics["eval_loss"], rel=1e-6)
    for path in resumed.path.glob("checkpoints/*/*.safetensors"):
        assert all("lora_" in key for key in load_file(path))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "frozen", [["model.embed_tokens", "model.layers.0"], ["model.layers.[12]"], ["*.3", "model.norm", "lm_head"]]
)
@pytest.mark.parametrize(("alg", "recompute"), [("1f1b", False), ("zero_bubble", True)])
def test_a_wholly_frozen_stage_neither_hangs_nor_stops_the_others(settings_for, rows, frozen, alg, recompute):
    layout = {
        "stages": 3,
        "cuts": ["model.layers.1", "model.layers.3"],
        "alg": alg,
        "recompute": recompute,
        "replicas": 2,
    }
    settings = settings_for("llama", rows, freeze=frozen, optimizer={"weight_decay": 0.1}, **layout)
    before = weights(settings["model"])
    stages = []
    result = run(settings, observed(lambda pipeline: stages.extend(pipeline.stages)))
    frozen_stages = [stage for stage in stages if not stage.weights.trained]
    assert len(frozen_stages) == 2
    frozen_names = list(frozen_stages[0].weights.parameters)

    def freeze(model):
        for name in frozen_names:
            model.get_parameter(name).requires_grad_(False)

    assert_same_weights(result.path / "model", reference.train(settings, rows, prepare=freeze).model.state_dict())
    after = weights(result.path / "model")
    assert all(torch.equal(after[name], before[name]) for name in frozen_names[:2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": {"targets": ["c_attn", "q_proj"]}}, "has no layer q_proj. Its linear layers are: c_attn, c_fc"),
        ({"lora": {"rank": 4}}, "lora.rank is not a setting"),
        ({"lora": {"r": 0}}, "lora.r=0 is not valid"),
        ({"lora": {"targets": ["lm_head"]}}, "Set lora.merge=false"),
        ({"freeze": ["transformer.wtee"]}, "Did you mean transformer.wte?"),
        ({"freeze": "*"}, "nothing to train"),
        ({"frozen_precision": "bf16"}, "no weight is frozen"),
    ],
)
def test_a_bad_choice_of_weights_is_refused(settings_for, rows, changes, message):
    with pytest.raises(ConfigError, match=message):
        job_of(settings_for("gpt2", rows, **changes))


def test_a_tied_module_that_is_trained_whole_is_in_the_adapter_for_each_of_its_uses(settings_for, rows):
    settings = settings_for("gpt2", rows, lora=LORA | {"train": ["lm_head"]})
    path = run(settings).path
    ids = torch.tensor([rows[0]["input_ids"]])
    base = reference.AUTO["causal_lm"].from_pretrained(settings["model"])
    merged = reference.AUTO["causal_lm"].from_pretrained(path / "model")
    assert not torch.allclose(base.lm_head.weight, merged.lm_head.weight, atol=1e-3)
    adapted = peft.PeftModel.from_pretrained(base, path / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, rtol=0, atol=1e-5)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"dora": True, "rslora": True}),
        ("llama", {"rslora": True}),
        ("llama", {"dora": True}),
        ("llama", {"dora": True, "targets": ["embed_tokens", "o_proj"]}),
        ("mixtral", {"rslora": True}),
    ],
)
def test_rslora_and_dora_start_train_and_merge_as_in_peft(settings_for, rows, name, options):
    settings = settings_for(name, rows, steps=3, alg="zero_bubble", lora=LORA | options)
    result, model = assert_follows_peft(settings, rows)
    config = model.peft_config["default"]
    assert (config.use_rslora, config.use_dora) == (options.get("rslora", False), options.get("dora", False))
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())
    assert_same_weights(f"{settings['out']}-start/model", weights(settings["model"]))


def test_half_of_the_fused_experts_as_a_target_adapts_them_whole_with_a_warning(settings_for, tmp_path, capsys):
    case = Case.build("causal_lm", "qwen3_moe", tmp_path)
    settings = settings_for(tmp_path / "model", case.rows, steps=3, lora=LORA | {"targets": ["q_proj", "gate_proj"]})
    result, model = assert_follows_peft(settings, case.rows)
    assert "hold gate_proj and up_proj in one tensor" in " ".join(capsys.readouterr().err.split())
    after = weights(result.path / "model")
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())
    before = weights(settings["model"])
    changed = {name.split(".", 3)[-1] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"self_attn.q_proj.weight", "mlp.experts.gate_up_proj"}
