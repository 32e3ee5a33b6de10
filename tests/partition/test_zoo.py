"""Every kind of model gives the unsplit model's gradients, wherever it is cut."""

import pytest

from raypipe.partition import block_halves
from raypipe.preflight.split import verify_split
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
CHANGES = {
    "swin": {
        "embed_dim": 8,
        "depths": [1, 2],
        "num_heads": [1, 2],
        "window_size": 2,
        "out_features": None,
        "out_indices": None,
    }
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("task", "kind"), [(task, kind) for task, kinds in ZOO.items() for kind in kinds.split()])
def test_every_single_cut_and_a_mixed_pipe_plan_give_the_unsplit_gradients(tmp_path, monkeypatch, task, kind):
    monkeypatch.setattr(block_halves, "MIN_PARAMETERS", 0)
    case = Case.build(task, kind, tmp_path, **CHANGES.get(kind, {}))
    job = case.job()
    cuts = job.graph.cut_points
    assert len(cuts) >= 3
    for cut in cuts:
        assert distance(case.split(job, plan_of(job, [cut], [0, 1])), case.gradients) <= TOLERANCE, cut

    placement = [(0, 1, 2, 1, 0, 2, 2)[index % 7] for index in range(len(cuts) + 1)]
    mixed = plan_of(job, cuts, placement, "zero_bubble", agg=1 if kind == "resnet" else 3)  # BatchNorm mixes rows
    assert distance(case.split(job, mixed), case.gradients) <= TOLERANCE
    assert verify_split(job, mixed)
