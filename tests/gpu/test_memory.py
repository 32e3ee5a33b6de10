"""What a plan may take of a GPU."""

import pytest
import torch

from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.engine.memory import usable_gpu_memory
from raypipe.planner.choose import choose_plan
from raypipe.planner.forecast import compute_excess_bytes
from raypipe.planner.hardware import MeasuredHardware
from raypipe.runtime.links import list_worker_groups
from tests.gpu.settings import CUDA
from tests.harness import job_of, run_with_restarts
from tests.trainer.test_out_of_memory import LAYOUT, assert_as_if_undisturbed, short_of_memory

pytestmark = pytest.mark.gpu
GIB = 1 << 30


def test_a_plan_gets_the_free_memory_less_a_margin(monkeypatch):
    device = torch.device("cuda", 0)
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    own_bytes = torch.cuda.memory_reserved(device)
    usable = usable_gpu_memory(device)
    assert 0.85 * free_bytes < usable < 0.97 * (free_bytes + own_bytes)

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes - 4 * GIB, total_bytes))  # another program
    assert usable - usable_gpu_memory(device) == pytest.approx(4 * GIB, rel=0.1)


@pytest.mark.parametrize(("alg", "placement"), [("1f1b", [0, 1, 2, 3]), ("pipedream", [0, 1, 2, 0])])
def test_memory_is_set_aside_for_each_of_nccls_links(settings_for, rows, alg, placement):
    cuts = [f"transformer.h.{block}" for block in (1, 2, 3)]
    layout = {"stages": max(placement) + 1, "cuts": cuts, "placement": placement, "alg": alg, "device": "cuda"}

    def plan_with(**changes):
        job = job_of(settings_for("gpt2", rows, **layout, **changes))
        return choose_plan(job, MeasuredHardware(job, LocalPipeline("cuda")))

    plan = plan_with(transport="nccl")
    (group,) = list_worker_groups(plan)
    for stage, forecast in enumerate(plan.forecast):
        assert forecast.link_memory == (96 << 20) * sum(stage in link for link in group.links)
    tensors_alone = [forecast.memory for forecast in plan.forecast]
    assert all(compute_excess_bytes(plan, tensors_alone))
    assert not any(forecast.link_memory for forecast in plan_with(transport="gloo").forecast)


def test_a_leaner_plan_gives_the_same_result(settings_for, rows):
    settings = settings_for("gpt2-dropout", rows, alg="1f1b", **LAYOUT, **CUDA)
    plans = []
    result = run_with_restarts(settings, short_of_memory(1, plans, stage=1))
    assert plans[1].forecast[1].memory < plans[0].forecast[1].memory
    assert_as_if_undisturbed(result, settings, 1e-6)
