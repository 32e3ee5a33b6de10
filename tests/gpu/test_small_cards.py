"""On a GPU: quantized and bf16 weights, an embedding on the host, long rows, and the forecasts for them."""

import json

import pytest
import torch

from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.engine.memory import release_memory
from tests import reference, zoo
from tests.engine.test_bf16_weights import SIX_BYTES
from tests.engine.test_qlora import assert_trains_like, list_held
from tests.gpu.settings import ALGS, CUDA
from tests.gpu.test_host_waits import find_waits_in_training
from tests.harness import assert_matches, assert_same_weights, observed, run, weights
from tests.models import test_long_attention
from tests.models.test_long_attention import short_limits  # noqa: F401
from tests.quantized import LORA, WIDE, load_quantized, read_adapter, save_model

pytestmark = pytest.mark.gpu
QLORA = {"lora": LORA, "frozen_precision": "nf4"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), **WIDE)


@pytest.mark.parametrize(("alg", "precision"), [*((alg, "nf4") for alg in ALGS[1:]), ("1f1b", "int8")])
def test_qlora_trains_as_peft_and_bitsandbytes_do(settings_for, llama, rows, tmp_path, alg, precision):
    # The checkpoint is quantized first, since a card rounds a value on the border otherwise than the reference's CPU.
    load_quantized(llama, precision).save_pretrained(tmp_path / "quantized")
    settings = settings_for(tmp_path / "quantized", rows, rows[:4], alg=alg, lora=LORA, eval_every=2, **CUDA)
    assert_trains_like(settings, rows, lambda: load_quantized(tmp_path / "quantized"))


@pytest.mark.emulated_gpu
@pytest.mark.parametrize("precision", ["nf4", "int8"])
def test_a_stage_quantizes_on_its_gpu(settings_for, llama, rows, precision):
    settings = settings_for(llama, rows, rows[:4], lora=LORA, frozen_precision=precision, eval_every=2, **CUDA)
    assert_trains_like(settings, rows, lambda: load_quantized(llama, precision))


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("mixtral", QLORA | {"recompute": True}),
        ("llama", QLORA | {"alg": "aggmsnag_ws_ga", "cuts": ["model.layers.2"]}),
        ("llama", SIX_BYTES | {"precision": "fp32"}),
    ],
    ids=["experts", "asynchronous", "six bytes"],
)
def test_the_losses_are_those_on_a_cpu(settings_for, tmp_path, rows, model, changes):
    folder = save_model(tmp_path / "model", model, **WIDE)
    on_gpu = run(settings_for(folder, rows, **CUDA | changes))
    assert list(on_gpu.steps["loss"]) == pytest.approx(
        list(run(settings_for(folder, rows, **changes)).steps["loss"]), 1e-3
    )


def test_six_bytes_resume_exactly(settings_for, llama, rows):
    settings = settings_for(llama, rows, deterministic=True, **CUDA | SIX_BYTES)
    whole = run(settings | {"out": settings["out"] + "-whole"})
    run(settings | {"steps": 2})
    assert_same_weights(run(settings).path / "model", weights(whole.path / "model"), tolerance=0)


def test_an_embedding_on_the_host_changes_no_bit_and_takes_no_device_memory(settings_for, llama, rows):
    layout = {"cuts": ["model.layers.2"], "alg": "1f1b", "device": "cuda", "precision": "bf16"}
    results = []
    for offload in (False, True):
        held = {}
        settings = settings_for(llama, rows, rows[:4], offload_embedding=offload, **layout, **QLORA)
        results.append(run(settings, on_gpu(lambda pipeline, held=held: held.update(list_held(pipeline)))))
    assert held["model.embed_tokens.weight"].packed.matrix.is_cpu
    torch.testing.assert_close(*map(read_adapter, results), rtol=0, atol=0)
    assert_same_weights(results[1].path / "model", weights(results[0].path / "model"), tolerance=0)
    on_device, on_host = (json.loads((result.path / "plan.json").read_text())["forecast"][0] for result in results)
    assert on_device["weight_memory"] - on_host["weight_memory"] == 2 * zoo.VOCABULARY * WIDE["hidden_size"]


def on_gpu(hook):
    pipeline = observed(hook)
    pipeline.__init__("cuda")
    return pipeline


@pytest.mark.parametrize(
    "changes", [QLORA | {"recompute": True, "offload_embedding": True}, SIX_BYTES], ids=["qlora", "six bytes"]
)
def test_a_step_never_waits(settings_for, llama, rows, changes):
    assert find_waits_in_training(settings_for(llama, rows, steps=1, **CUDA | {"precision": "bf16"} | changes)) == []


@pytest.mark.usefixtures("short_limits")
def test_attention_in_chunks_gives_the_plain_loop(settings_for, tmp_path, rows):
    folder = test_long_attention.save_model(tmp_path / "model", "sliding window")
    settings = settings_for(folder, rows, recompute=True, **CUDA)
    assert_matches(run(settings), reference.train(settings, rows, "cuda"))


@pytest.mark.parametrize(
    "changes",
    [QLORA, QLORA | {"recompute": True}, {"lora": LORA, "frozen_precision": "int8"}, SIX_BYTES | {"recompute": True}],
    ids=str,
)
def test_the_peak_is_at_most_5_percent_above_the_forecast_and_20_below(settings_for, tmp_path, changes):
    sizes = {"hidden_size": 256, "intermediate_size": 896, "head_dim": 128, "num_hidden_layers": 3}
    folder = save_model(tmp_path / "model", dtype=torch.bfloat16, **sizes)
    rows = zoo.ragged_rows(4, shortest=64, longest=64)
    settings = settings_for(folder, rows, stages=1, batch=4, agg=1, steps=1, device="cuda")
    pipeline = LocalPipeline("cuda")
    run(settings | {"precision": "bf16"} | changes, pipeline)
    (stage,) = pipeline.stages
    (forecast,) = stage.plan.forecast
    torch.cuda.reset_peak_memory_stats()
    pipeline.run_on_stages(lambda stage: stage.train(range(1, 3)))
    peak = torch.cuda.max_memory_allocated()
    del stage
    pipeline.stages.clear()
    release_memory(pipeline.device)
    predicted = (
        forecast.weight_memory + forecast.gradient_memory + forecast.optimizer_memory + forecast.activation_memory
    )
    assert 0.8 <= (peak - torch.cuda.memory_allocated()) / predicted <= 1.05
