"""Plans for trials that share a pipeline, on devices that are only described."""

from dataclasses import replace

import pytest
from transformers import LlamaConfig

from raypipe.config import Devices
from raypipe.config.resolved import resolve
from raypipe.console.display import Display
from raypipe.planner.choose import choose_plan
from raypipe.planner.hardware import DescribedHardware
from raypipe.planner.sharing import SharingPlanner
from raypipe.trainer.preparation import Purpose, prepare
from tests.harness import config_of

MIB = 2**20
LAYERS, WIDTH = 8, 512


@pytest.fixture(scope="module")
def make_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": LAYERS, "vocab_size": 1000}
    LlamaConfig(num_attention_heads=4, **sizes).save_pretrained(folder)

    def make(rank, stages=2, **changes):
        settings = {"model": str(folder), "task": "causal_lm", "lora": {"r": rank, "targets": ["q_proj"]}, "batch": 2}
        config, _ = config_of(settings | {"data.max_length": 128, "agg": 2} | changes, required_data=None)
        workload = prepare(config, Display(), Purpose.INSPECT).workload
        return workload.to_job(resolve(workload.config, Devices.of(config, "cuda", stages)))

    return make


def plan_within(jobs, memory, max_trials=8):
    jobs = [replace(job, config=job.config.with_changes(memory=memory)) for job in jobs]
    return SharingPlanner(jobs, DescribedHardware).plan(max_trials, min_trials=2)


def test_each_further_trial_takes_the_memory_of_the_largest_adapter_and_fewer_run_in_less(make_job):
    jobs = [make_job(8, recompute=False), make_job(512, recompute=False)]
    three, eight = (plan_within(jobs, None, count) for count in (3, 8))
    # Two matrices in each layer, each with its gradient and AdamW's two moments, in float32.
    adapter_bytes = LAYERS * 2 * WIDTH * 512 * 16
    assert sum(eight.memory) - sum(three.memory) == pytest.approx(5 * adapter_bytes, rel=0.01)
    assert eight.trials_at_once == 8 and len({tuple(trial.plan.cuts) for trial in eight.plans}) == 1

    limit = max(three.memory)
    limited = plan_within(jobs, limit)
    assert 3 <= limited.trials_at_once < 8 and max(limited.memory) <= limit
    assert plan_within(jobs, limit - adapter_bytes) is None


@pytest.mark.extended
def test_stages_that_recompute_get_less_of_the_model_and_sharing_beats_a_lone_trial(make_job):
    job = make_job(8, stages=4, memory=140 * MIB, **{"data.max_length": 512})
    shared = SharingPlanner([job], DescribedHardware).plan(6, min_trials=2)
    first, *_, last = shared.plans[0].plan.segments
    assert first.recomputed_blocks and not last.recomputed_blocks and max(shared.memory) <= 140 * MIB
    assert first.end - first.first < last.end - last.first
    assert shared.step_seconds < choose_plan(job, DescribedHardware(job)).step_seconds / 1.3
