"""Generating through the pipeline gives the tokens of `generate`."""

import pytest
import torch

from raypipe.generation.segment_decoder import SegmentDecoder
from tests import reference, samples
from tests.harness import evaluate, job_of, predictions

GREEDY = {"max_new_tokens": 12}
BEAMS = {"max_new_tokens": 12, "num_beams": 3, "length_penalty": 0.7, "no_repeat_ngram_size": 2, "min_new_tokens": 2}


def save_varied_model(folder, task, model_type):
    """Save a tiny model whose larger weights make its text vary with the prompt and in length. Return its path."""
    path = samples.save_model(folder / "model", task, model_type, tie_word_embeddings=False)
    model = reference.AUTO[task].from_pretrained(path, use_kernels=False)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn_like(weight) * 0.3
            if weight.ndim > 1:
                weight.add_(noise)
    model.generation_config.eos_token_id = [samples.END, *range(100, 120)]
    model.generation_config.forced_eos_token_id = None
    model.save_pretrained(path)
    return path


def expected_tokens(settings):
    """Return the new tokens that the model's own `generate` gives for each evaluation row, one row at a time."""
    task = settings["task"]
    model = reference.AUTO[task].from_pretrained(settings["model"], use_kernels=False)
    tokenizer = samples.tokenizer(model.config.model_type)
    new_tokens = []
    for row in samples.records(task, 13, seed=1):
        ids = torch.tensor([tokenizer(row.get("source") or row["prompt"]).input_ids])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings["generate"])
        start_length = 1 if task == "seq2seq" else ids.shape[1]
        new_tokens.append(output[0, start_length:].tolist())
    return new_tokens


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("task", "model_type", "search", "layout"),
    [
        ("seq2seq", "t5", GREEDY, {"stages": 2}),
        ("seq2seq", "t5", BEAMS, {"stages": 3, "cuts": "all"}),
        ("seq2seq", "bart", GREEDY, {"stages": 2, "cuts": "all"}),
        ("seq2seq", "bart", BEAMS, {"stages": 2, "replicas": 2}),
        ("causal_lm", "gpt2", GREEDY, {"stages": 3, "cuts": "all"}),
        ("causal_lm", "gpt2", BEAMS, {"stages": 2}),
        ("causal_lm", "gpt2", BEAMS, {"stages": 1}),
        ("causal_lm", "gemma2", BEAMS, {"stages": 2, "cuts": "all"}),
        ("causal_lm", "llama", GREEDY | {"repetition_penalty": 1.5}, {"stages": 2, "eval_batch": 64}),
    ],
)
def test_the_tokens_are_those_of_generate(tmp_path, monkeypatch, task, model_type, search, layout):
    settings = samples.settings(
        tmp_path, save_varied_model(tmp_path, task, model_type), task, generate=search, agg=3, **layout
    )
    if layout.get("cuts"):
        graph = job_of(settings | {"cuts": None}).graph
        settings["cuts"] = [graph.units[index].name for index in graph.cut_points]
    input_name = "decoder_input_ids" if task == "seq2seq" else "input_ids"
    input_lengths = []
    build_model_inputs = SegmentDecoder._build_model_inputs

    def build_and_record(decoder):
        inputs = build_model_inputs(decoder)
        input_lengths.append(inputs[input_name].shape[1])
        return inputs

    monkeypatch.setattr(SegmentDecoder, "_build_model_inputs", build_and_record)
    lines = predictions(evaluate(settings))
    expected = expected_tokens(settings)
    assert [line["tokens"] for line in lines] == expected
    assert len(set(map(len, expected))) > 1
    assert len(set(map(tuple, expected))) > 6
    assert input_lengths.count(1) > 0.7 * len(input_lengths), "the caches were not used"
    assert [line["target"] for line in lines] == [[*row.values()][1].strip() for row in samples.records(task, 13, 1)]


def test_a_prompt_that_fills_the_positions_does_not_cut_the_others_short(tiny, tmp_path):
    rows = [{"input_ids": [9] * 38}, {"input_ids": [9, 8]}]
    changes = {"data.eval": rows, "agg": 1, "generate": {"min_new_tokens": 6, "max_new_tokens": 6}}
    result = evaluate(samples.settings(tmp_path, tiny("causal_lm", n_positions=40), "causal_lm", **changes))
    assert [len(line["tokens"]) for line in predictions(result)] == [2, 6]  # 38 of the 40 positions are taken


def test_a_model_with_no_plain_cache_generates_without_one(tmp_path, capsys):
    settings = samples.settings(
        tmp_path, save_varied_model(tmp_path, "causal_lm", "mamba"), "causal_lm", generate={"max_new_tokens": 4}
    )
    assert [line["tokens"] for line in predictions(evaluate(settings | {"eval_batch": 1}))] == expected_tokens(settings)
    assert "cache can't be divided" in capsys.readouterr().err


def test_ignored_labels_are_left_out_of_the_decoded_target(tiny, tmp_path):
    tokenizer = samples.tokenizer("t5")
    rows = [{"input_ids": [50, 60, 2], "labels": [*tokenizer("so").input_ids, -100, *tokenizer(" be").input_ids, -100]}]
    result = evaluate(samples.settings(tmp_path, tiny("seq2seq"), "seq2seq", generate=True, **{"data.eval": rows}))
    assert predictions(result)[0]["target"] == "so be"
