"""The planner counts a vision tower's work from the images that the data has."""

import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from raypipe.planner.choose import choose_plan, count_costs
from raypipe.planner.hardware import DescribedHardware
from tests import image_chats, reference
from tests.harness import job_of
from tests.tasks.images.cases import TASK


def make_job(model, tmp_path, sizes, **changes):
    """Return a job with one row for each size, of which None gives a row without an image."""
    rows = []
    for number, size in enumerate(sizes):
        (row,) = image_chats.make_rows(tmp_path, [int(size is not None)], seed=0)
        if size is not None:
            row["images"] = [str(tmp_path / f"{number}.png")]
            Image.new("RGB", size, "red").save(row["images"][0])
        rows.append(row)
    settings = {"model": model, "task": TASK, "data.train": rows, "batch": 4, "agg": 4, "stages": 2}
    return job_of(settings | changes), rows


def count_tower_flops(job):
    costs = count_costs(job, DescribedHardware(job), agg=4)
    counts = zip(job.graph.units, costs.typical_counts, strict=True)
    return costs.typical_scale * sum(count.passes[0].flops for unit, count in counts if unit.needs_images)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("sizes", [[(64, 20), None, None, None], [(64, 64)] * 4, [None] * 4])
def test_the_towers_work_is_that_of_the_mean_micro_batch(image_model, tmp_path, sizes):
    job, rows = make_job(image_model("idefics3"), tmp_path, sizes)
    model = reference.load(image_model("idefics3"), TASK)
    model.set_attn_implementation("eager")  # whose products torch's counter knows
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        for row in rows:
            inputs = image_chats.encode(image_chats.load_processor(model.name_or_path), [row])
            if row["images"]:
                model.model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"])
    assert count_tower_flops(job) == pytest.approx(counter.get_total_flops() / len(rows), rel=0.01)


@pytest.mark.extended
def test_larger_images_move_the_cut_into_the_tower(image_model, tmp_path):
    def find_cut(side):
        changes = {"data.processor": {"size": {"shortest_edge": 256, "longest_edge": 65536}}, "hardware.tflops": 1e-4}
        job, _ = make_job(image_model("paddleocr_vl"), tmp_path, [(side, side)] * 4, segments=2, **changes)
        return job.graph.units[choose_plan(job, DescribedHardware(job)).segments[1].first]

    assert not find_cut(32).needs_images
    assert find_cut(256).needs_images
