"""In the order of `PATCHES`, a model gives the results of plain autograd. In other orders, patches get lost."""

import pytest
import torch
import torch.nn.functional as F

from raypipe.errors import SplitError
from raypipe.models import patches
from raypipe.models.loading import CPU, load_stage_weights
from raypipe.models.patches import accumulate_grads_in_place, dispatch_units, fuse_layers, make_logits_lazy, patch_model
from raypipe.ops.cross_entropy import cross_entropy
from raypipe.ops.lazy_logits import LazyLogits
from raypipe.partition.segment import SegmentModel
from tests import zoo
from tests.harness import job_of

INPUT_IDS = torch.arange(10, 22).view(2, 6)
TARGETS = torch.arange(50, 62)


@pytest.fixture
def job(settings_for, rows):
    """A job for GPT-2, which has modules for every patch."""
    return job_of(settings_for("gpt2", rows))


def run_patched(job):
    """Load and patch the model, run all its units as one segment, and return the model and its logits."""
    graph = job.graph
    model, _ = load_stage_weights(job.model, job.config, graph.weights, set(graph.weights), CPU)
    patched = patch_model(model, graph, lazy_logits=True)
    segment = SegmentModel(patched.dispatcher, graph, 0, len(graph.units), CPU)
    output = segment({"input_ids": INPUT_IDS, "use_cache": False}, specs=[], received={}, seed=0)
    return model, output.result.logits


def gradients_of(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def test_the_listed_order_gives_lazy_logits_and_the_gradients_of_plain_autograd(job):
    plain = zoo.build("gpt2")
    expected_loss = F.cross_entropy(plain(INPUT_IDS).logits.flatten(0, 1), TARGETS)
    expected_loss.backward()

    model, logits = run_patched(job)
    loss = cross_entropy(logits, torch.arange(len(TARGETS)), TARGETS, loss_weight=1 / len(TARGETS))
    loss.objective.backward()
    assert isinstance(logits, LazyLogits)
    assert logits.materialized is None
    torch.testing.assert_close(loss.total / len(TARGETS), expected_loss.detach())
    torch.testing.assert_close(gradients_of(model), gradients_of(plain))


def test_logits_made_lazy_before_the_linear_layers_are_patched_are_all_computed(job, monkeypatch):
    monkeypatch.setattr(patches, "PATCHES", (make_logits_lazy, accumulate_grads_in_place, fuse_layers, dispatch_units))
    _, logits = run_patched(job)
    assert not isinstance(logits, LazyLogits)
    torch.testing.assert_close(logits, zoo.build("gpt2")(INPUT_IDS).logits)


@pytest.mark.parametrize("later_patch", [accumulate_grads_in_place, make_logits_lazy])
def test_a_patch_after_the_dispatcher_hides_a_unit_from_its_segment(job, monkeypatch, later_patch):
    monkeypatch.setattr(patches, "PATCHES", (dispatch_units, later_patch))
    with pytest.raises(SplitError, match="it ran nothing more where its dry run ran lm_head"):
        run_patched(job)
