"""Every architecture gives the unsplit model's gradients, wherever it is cut."""

import pytest

from raypipe.partition import units
from raypipe.preflight.cuts import verify_cuts
from tests.harness import TOLERANCE
from tests.splitting import Case, distance, plan_of

ZOO = {
    "causal_lm": "gpt2 llama qwen3 gemma2 gemma3n_text mixtral qwen3_moe phi gpt_neox opt bloom falcon granite mamba",
    "masked_lm": "bert roberta albert deberta deberta-v2 distilbert electra modernbert",
    "seq2seq": "t5 umt5 bart mbart pegasus m2m_100 switch_transformers",
    "classification": "bert roberta gpt2 bart",
    "speech": "whisper",
    "image": "vit dinov2 swin convnext resnet",
}
CONFIG_CHANGES = {
    "swin": {
        "embed_dim": 8,
        "depths": [1, 2],
        "num_heads": [1, 2],
        "window_size": 2,
        "out_features": None,
        "out_indices": None,
    }
}


def list_cases():
    cases = []
    for task, architectures in ZOO.items():
        cases += [(task, architecture) for architecture in architectures.split()]
    return cases


@pytest.mark.sampled(6)
@pytest.mark.parametrize(("task", "architecture"), list_cases())
def test_every_single_cut_and_a_mixed_pipe_plan_give_the_unsplit_gradients(tmp_path, monkeypatch, task, architecture):
    monkeypatch.setattr(units, "MIN_PARAMETERS_TO_HALVE", 0)
    case = Case.build(task, architecture, tmp_path, **CONFIG_CHANGES.get(architecture, {}))
    job = case.job()
    cuts = job.graph.cut_points
    assert len(cuts) >= 3
    for cut in cuts:
        assert distance(case.split(job, plan_of(job, [cut], [0, 1])), case.gradients) <= TOLERANCE, cut

    placement = [(0, 1, 2, 1, 0, 2, 2)[index % 7] for index in range(len(cuts) + 1)]
    agg = 1 if architecture == "resnet" else 3  # BatchNorm mixes the rows of a micro-batch
    mixed = plan_of(job, cuts, placement, "zero_bubble", agg)
    assert distance(case.split(job, mixed), case.gradients) <= TOLERANCE
    assert verify_cuts(job, mixed)
