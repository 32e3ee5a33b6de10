"""`raypipe plan` for devices that are not at hand, from a model's config alone."""

import re

import pytest
from transformers import LlamaConfig

from raypipe import ConfigError
from raypipe.api import describe_plan
from raypipe.planner import search

# Counted from the sizes below: 24 blocks of attention, a gated MLP and two norms; the embedding and the head, for
# LlamaConfig's default vocabulary of 32,000; and the last norm.
PARAMETERS = 24 * (4 * 2048**2 + 3 * 2048 * 8192 + 2 * 2048) + 2 * 32000 * 2048 + 2048


@pytest.fixture
def plan(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 16}
    LlamaConfig(**sizes).save_pretrained(tmp_path)
    settings = {
        "model": str(tmp_path),
        "task": "causal_lm",
        "data.max_length": 256,
        "alg": "1f1b",
        "hardware.link": "10GB",
    }
    return lambda *overrides: describe_plan(settings, overrides)


def parse_stages(text):
    """Return each stage's parameters, and each stage's memory in GiB, from the printed plan."""
    rows = re.findall(r"^ +\d+ +([\d,]+) +([\d.]+) GiB", text, re.MULTILINE)
    return [int(parameters.replace(",", "")) for parameters, _ in rows], [float(memory) for _, memory in rows]


def test_a_model_with_no_weights_is_spread_over_cards_that_are_not_here(plan):
    text = plan("stages=4", "memory=11GiB")
    parameters, memory = parse_stages(text)
    assert sum(parameters) == PARAMETERS
    # AdamW in fp32 takes 16 bytes for each parameter: the weight, its gradient and two moments.
    assert all(16 * count / 2**30 < need <= 11 for count, need in zip(parameters, memory, strict=True))
    assert re.search(r"Simulated.* [\d,]+ tokens a second", text)


def test_a_tied_head_is_counted_once_without_the_weights(plan, tmp_path):
    LlamaConfig.from_pretrained(tmp_path, tie_word_embeddings=True).save_pretrained(tmp_path)
    assert parse_stages(plan("stages=1"))[0] == [PARAMETERS - 32000 * 2048]


def test_the_plan_shows_what_each_stages_memory_holds(plan):
    text = plan("stages=2", "precision=bf16", "weight_precision=bf16", "optimizer.name=adamw8bit")
    for line in re.findall(r"^ +\d+ +[\d,]+ .*", text, re.MULTILINE):
        parameters = int(line.split()[1].replace(",", ""))
        sizes = [float(size) * 2 ** {"G": 30, "M": 20}[unit] for size, unit in re.findall(r"([\d.]+) (.)iB", line)]
        memory, weights, gradients, optimizer, activations = sizes
        assert [weights, gradients, optimizer] == pytest.approx([2 * parameters] * 3, rel=0.05)
        assert memory == pytest.approx(weights + gradients + optimizer + activations, rel=0.04)
    assert "memory  idle  weights  gradients  optimizer  activations  modules" in text


def test_a_faster_device_gets_more_of_the_model_unless_it_has_no_room(plan):
    (fast, slow), _ = parse_stages(plan("hardware.tflops=[40,10]"))
    assert fast > 2 * slow
    (fast, slow), _ = parse_stages(plan("hardware.tflops=[40,10]", "memory=[11GiB,40GiB]"))
    assert fast < slow


def test_too_few_cards_are_refused(plan):
    with pytest.raises(ConfigError, match=r"GiB more than its 11.0 GiB of memory. It is predicted to fit"):
        plan("stages=2", "memory=11GiB")


@pytest.mark.extended
def test_the_order_of_passes_allows_for_recomputing_unless_that_would_change_a_sum(plan, tmp_path, monkeypatch):
    cuts = ",".join(f"model.layers.{block}" for block in range(3, 24, 3))
    settings = ["stages=4", "alg=zero_bubble", "batch=16", "agg=16", f"cuts=[{cuts}]", "placement=[0,1,2,3,3,2,1,0]"]
    settings.append("recompute=[0,1,2]")

    def find_seconds(is_tied):
        LlamaConfig.from_pretrained(tmp_path, tie_word_embeddings=is_tied).save_pretrained(tmp_path)
        return float(re.search(r"([\d.]+) s a step", plan(*settings))[1])

    untied, tied = find_seconds(is_tied=False), find_seconds(is_tied=True)
    monkeypatch.setattr(search, "count_recomputed_work", lambda plan, costs: None)
    assert untied < find_seconds(is_tied=False)
    assert tied == find_seconds(is_tied=True)


def test_balancing_keeps_the_rounds_of_an_interleaved_plan_alike(plan):
    text = plan("stages=2", "memory=80GiB", "alg=interleaved", "segments=8", "batch=2", "hardware.tflops=1")
    # With V rounds, S stages idle for (S - 1) / (V agg + S - 1) of a step (Narayanan et al. 2021): here 11%.
    assert max(map(int, re.findall(r"GiB +(\d+)%", text))) <= 15


@pytest.mark.extended
def test_quantized_weights_are_spread_evenly_over_cpu_stages_that_have_no_limit(plan, tmp_path):
    LlamaConfig.from_pretrained(tmp_path, vocab_size=128_000).save_pretrained(tmp_path)
    qlora = ["lora=true", "frozen_precision=nf4", "precision=bf16", "data.max_length=16", "alg=zero_bubble", "agg=8"]
    settings = [*qlora, "device=cpu", "stages=2", "hardware.tflops=0.1"]
    fullest = max(parse_stages(plan(*settings))[1])
    assert fullest < 0.8 * max(parse_stages(plan(*settings, "memory=1TiB"))[1])
