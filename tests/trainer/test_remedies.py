"""A run that does not fit is told what would, before its weights are fetched."""

import re
from pathlib import Path

import pytest
from transformers import LlamaConfig

from raypipe import ConfigError
from raypipe.api import describe_plan
from tests.harness import run

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}


@pytest.fixture
def config_only(tmp_path):
    """The folder of a model of 200M parameters that has no weights, as that of one on the hub has none at first."""
    LlamaConfig(**SIZES, max_position_embeddings=8192, dtype="bfloat16").save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.fixture
def plan(config_only):
    settings = {"model": config_only, "task": "causal_lm", "stages": 2, "hardware.tflops": 50, "batch": 4}
    return lambda overrides: describe_plan(settings, overrides.split())


def find_remedies(plan, overrides):
    with pytest.raises(ConfigError, match=r"more than its .* of memory") as refusal:
        plan(overrides)
    return re.findall(r"^  (\S.*?) +# ", str(refusal.value), re.MULTILINE)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "memory=1GiB data.max_length=512 precision=bf16",
            ["stages=4", "weight_precision=bf16 optimizer.name=adamw8bit", "lora=true frozen_precision=bf16"],
        ),
        (
            "memory=600MiB data.max_length=8192 precision=bf16 lora=true frozen_precision=nf4",
            ["data.max_length=6144"],
        ),
        ("memory=2.5GiB data.max_length=2048 precision=bf16 recompute=false agg=1", ["recompute=auto agg=auto"]),
    ],
)
def test_each_remedy_fits_when_it_is_pasted(plan, overrides, expected):
    remedies = find_remedies(plan, overrides)
    assert remedies == expected
    for remedy in remedies:
        assert "tokens a second" in plan(f"{overrides} {remedy}")
        if remedy.startswith("stages="):  # and with one stage less it does not
            assert find_remedies(plan, f"{overrides} stages={int(remedy.removeprefix('stages=')) - 1}")


@pytest.mark.extended
def test_when_nothing_helps_the_refusal_says_so(plan):
    with pytest.raises(ConfigError, match="No setting that raypipe tried makes it fit"):
        plan("memory=20MiB data.max_length=256")


@pytest.mark.extended
def test_a_run_is_refused_before_its_weights_are_looked_for(settings_for, config_only, rows, tmp_path):
    with pytest.raises(ConfigError, match=r"more than its 1\.0 GiB of memory"):
        run(settings_for(config_only, rows, memory="1GiB", stages=1))
    with pytest.raises(ConfigError, match=r"The weights of model=.* can't be loaded"):
        run(settings_for(config_only, rows, memory="100GiB", stages=1))
    assert not list(tmp_path.glob("run-*"))


@pytest.mark.extended
@pytest.mark.parametrize("name", ["qlora-70b", "lora-32b", "long-rows-8b", "full-8b"])
def test_the_ready_configs_fit_their_cards(name):
    path = EXAMPLES / f"{name}.yaml"
    (model,) = re.findall(r"model=examples/(\S+)", path.read_text())
    text = describe_plan(path, [f"model={EXAMPLES / model}", "hardware.tflops=100"])
    needs = [float(need) for need in re.findall(r"^ +\d+ +[\d,]+ +([\d.]+) GiB", text, re.MULTILINE)]
    assert needs and max(needs) <= 22.5
