"""The benchmark is fair only if every contender does the same training."""

import random
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks import contenders, peers, settings, workloads
from tests import reference, zoo

SIZES = {"vocab_size": 50, "num_hidden_layers": 3, "num_attention_heads": 2, "hidden_size": 16}
DISTILBERT = transformers.DistilBertConfig(
    hidden_dim=32, dropout=0, attention_dropout=0, seq_classif_dropout=0, **SIZES
)
CASES = {
    "gpt2": ("causal_lm", transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **SIZES)),
    "distilbert": ("classification", DISTILBERT),
    "masked": ("masked_lm", DISTILBERT),
    "bert": (
        "classification",
        transformers.BertConfig(intermediate_size=32, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **SIZES),
    ),
    "t5": (
        "seq2seq",
        transformers.T5Config(
            vocab_size=50,
            d_model=16,
            d_kv=8,
            d_ff=32,
            num_layers=2,
            num_heads=2,
            dropout_rate=0,
            decoder_start_token_id=0,
        ),
    ),
}


def rows_for(task):
    draw = random.Random(0)

    def tokens(least, most):
        return draw.choices(range(3, 50), k=draw.randint(least, most))

    for number in range(8):
        ids = tokens(12, 12) if task in ("causal_lm", "masked_lm") else tokens(4, 12)
        labels = {
            "classification": {"label": number % 2},
            "seq2seq": {"labels": tokens(2, 5)},
            "masked_lm": {"labels": [each if at % 3 == 0 or at < number else -100 for at, each in enumerate(ids)]},
        }
        yield {"input_ids": ids} | labels.get(task, {})


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_peer_has_the_losses_of_the_plain_loop(tmp_path, case):
    task, config = CASES[case]
    torch.manual_seed(0)
    reference.AUTO[task].from_config(config).save_pretrained(tmp_path)
    rows = [*rows_for(task)] * 4  # on repeated rows, a wrong update shows in the next loss
    work = workloads.Workload(str(tmp_path), task, Path(zoo.write_rows(tmp_path / "rows.jsonl", rows)), 8, steps=4)
    optimizer = {"name": "adamw", "lr": workloads.LEARNING_RATE, "clip": workloads.CLIP, "schedule": "constant"}
    plain = reference.train({"model": work.model, "task": task, "batch": 8, "steps": 4, "optimizer": optimizer}, rows)
    layouts = settings.layouts(settings.layer_seconds(work))
    assert {peer.schedule for peer in layouts} == set(peers.PLACEMENTS)
    layouts.append(peers.Pipelining("ZBVZeroBubble", (1, 2, 3), 4))  # T5's last piece then uses its embedding twice
    for group in ([*layouts, peers.Unsplit(2, 2), peers.Unsplit(2, 2, sorts=True)], [peers.Unsplit(1, 2)]):
        for peer, timing in zip(group, contenders.time_peers(group, work), strict=True):
            assert timing.losses == pytest.approx(plain.losses, rel=1e-6), peer
