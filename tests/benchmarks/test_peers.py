"""The benchmark is fair only if every contender does the same training."""

import random
from dataclasses import replace
from pathlib import Path
from typing import get_args

import peft
import pytest
import torch
import transformers

from benchmarks import contenders, large_model, peer_search, peers, workloads
from benchmarks.chat_peers import ChatPeer, Method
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


def make_examples(task):
    """Return one batch of random examples. Those of the language models have equal lengths."""
    rng = random.Random(0)

    def draw_tokens(min_length, max_length):
        return rng.choices(range(3, 50), k=rng.randint(min_length, max_length))

    min_length = 12 if task in ("causal_lm", "masked_lm") else 4
    examples = []
    for index in range(8):
        input_ids = draw_tokens(min_length, 12)
        target_ids = draw_tokens(2, 5)
        example = {"input_ids": input_ids}
        if task == "classification":
            example["label"] = index % 2
        elif task == "seq2seq":
            example["labels"] = target_ids
        elif task == "masked_lm":
            # Later examples have more labels, so that the micro-batches have different weights in the loss.
            example["labels"] = [-100] * len(input_ids)
            for position, token in enumerate(input_ids):
                if position % 3 == 0 or position < index:
                    example["labels"][position] = token
        examples.append(example)
    return examples


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_peer_has_the_losses_of_the_plain_loop(tmp_path, case):
    task, config = CASES[case]
    torch.manual_seed(0)
    reference.AUTO[task].from_config(config).save_pretrained(tmp_path)
    examples = make_examples(task) * 4  # on repeated examples, a wrong update shows in the next loss
    data_path = Path(zoo.write_rows(tmp_path / "rows.jsonl", examples))
    workload = workloads.BenchmarkWorkload(str(tmp_path), task, data_path, batch=8, steps=4)
    optimizer = {
        "name": "adamw",
        "lr": workloads.LEARNING_RATE,
        "clip": workloads.MAX_GRAD_NORM,
        "schedule": "constant",
    }
    settings = {"model": workload.model, "task": task, "batch": 8, "steps": 4, "optimizer": optimizer}
    expected = reference.train(settings, examples)

    layouts = peer_search.list_layouts(peer_search.measure_layer_seconds(workload))
    assert {peer.schedule for peer in layouts} == set(peers.PLACEMENTS)

    two_process_peers = [
        *layouts,
        # With these cuts, T5's last segment uses its embedding twice.
        peers.PipeliningPeer("ZBVZeroBubble", cuts=(1, 2, 3), micro_batches=4),
        peers.UnsplitPeer(processes=2, micro_batches=2),
        peers.UnsplitPeer(processes=2, micro_batches=2, sort_by_length=True),
    ]
    one_process_peers = [peers.UnsplitPeer(processes=1, micro_batches=2)]
    for group in (two_process_peers, one_process_peers):
        for peer, timing in zip(group, contenders.time_peers(group, workload), strict=True):
            assert timing.losses == pytest.approx(expected.losses, rel=1e-6), peer


@pytest.mark.slow
@pytest.mark.parametrize(("lora_rank", "is_quantized"), [(16, False), (16, True), (None, False)])
def test_the_chat_peers_have_the_losses_of_a_plain_loop(tmp_path, lora_rank, is_quantized):
    config = transformers.Qwen2Config(intermediate_size=32, num_key_value_heads=1, initializer_range=0.5, **SIZES)
    workload = replace(large_model.make_workload(tmp_path, config, steps=3, device="cpu"), precision="fp32")
    workload = replace(workload, lora_rank=lora_rank, is_quantized=is_quantized)
    model = peers.load_model(workload)
    if lora_rank:
        adapters = peft.LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    optimizer = torch.optim.AdamW(model.parameters(), workloads.LEARNING_RATE, weight_decay=0)
    examples = workload.read_examples()
    expected = []
    for start in range(0, len(examples), workload.batch):
        rows = examples[start : start + workload.batch]
        input_ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, padding)
            for name, padding in [("input_ids", 0), ("labels", -100)]
        )
        loss = model(input_ids=input_ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), workloads.MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    two_process_peers = [ChatPeer(method, 2, rows=2) for method in get_args(Method) if method != "One process"]
    for group in (two_process_peers, [ChatPeer("One process", processes=1, rows=4)]):
        for peer, timing in zip(group, contenders.time_peers(group, workload), strict=True):
            assert timing.losses == pytest.approx(expected, rel=1e-6), peer
