"""Generating through the pipeline gives the tokens of `generate`."""

import pytest
import torch

from raypipe.generation.segment_decoder import SegmentDecoder
from tests import reference, samples
from tests.harness import evaluate, job_of, predictions

GREEDY = {"max_new_tokens": 12}
BEAMS = {"max_new_tokens": 12, "num_beams": 3, "length_penalty": 0.7, "no_repeat_ngram_size": 2, "min_new_tokens": 2}


def lively(folder, task, kind):
    """Larger weights make a tiny model's text vary with its prompt, and end at different lengths."""
    path = samples.save_model(folder / "model", task, kind, tie_word_embeddings=False)
    model = reference.AUTO[task].from_pretrained(path, use_kernels=False)
    with torch.no_grad():
        for each in model.parameters():
            each.add_(torch.randn_like(each) * 0.3 * (each.ndim > 1))
    model.generation_config.eos_token_id = [samples.END, *range(100, 120)]
    model.generation_config.forced_eos_token_id = None
    model.save_pretrained(path)
    return path


def expected_tokens(settings):
    task = settings["task"]
    model = reference.AUTO[task].from_pretrained(settings["model"], use_kernels=False)
    tokenizer, found = samples.tokenizer(model.config.model_type), []
    for row in samples.records(task, 13, seed=1):
        ids = torch.tensor([tokenizer(row.get("source") or row["prompt"]).input_ids])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings["generate"])
        found.append(output[0, 1 if task == "seq2seq" else ids.shape[1] :].tolist())
    return found


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("task", "kind", "search", "layout"),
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
def test_the_tokens_are_those_of_generate(tmp_path, monkeypatch, task, kind, search, layout):
    settings = samples.settings(tmp_path, lively(tmp_path, task, kind), task, generate=search, agg=3, **layout)
    if layout.get("cuts"):
        graph = job_of(settings | {"cuts": None}).graph
        settings["cuts"] = [graph.units[index].name for index in graph.cut_points]
    widths, inputs = [], SegmentDecoder._model_inputs
    key = "decoder_input_ids" if task == "seq2seq" else "input_ids"
    monkeypatch.setattr(
        SegmentDecoder, "_model_inputs", lambda self: widths.append(inputs(self)[key].shape[1]) or inputs(self)
    )
    lines, expected = predictions(evaluate(settings)), expected_tokens(settings)
    assert [line["tokens"] for line in lines] == expected
    assert len(set(map(len, expected))) > 1 and len(set(map(tuple, expected))) > 6
    assert widths.count(1) > 0.7 * len(widths), "the caches were not used"
    assert [line["target"] for line in lines] == [[*row.values()][1].strip() for row in samples.records(task, 13, 1)]


def test_a_prompt_that_fills_the_positions_does_not_cut_the_others_short(tiny, tmp_path):
    rows = [{"input_ids": [9] * 38}, {"input_ids": [9, 8]}]
    changes = {"data.eval": rows, "agg": 1, "generate": {"min_new_tokens": 6, "max_new_tokens": 6}}
    result = evaluate(samples.settings(tmp_path, tiny("causal_lm", n_positions=40), "causal_lm", **changes))
    assert [len(line["tokens"]) for line in predictions(result)] == [2, 6]


def test_a_model_with_no_plain_cache_generates_without_one(tmp_path, capsys):
    settings = samples.settings(
        tmp_path, lively(tmp_path, "causal_lm", "mamba"), "causal_lm", generate={"max_new_tokens": 4}
    )
    assert [line["tokens"] for line in predictions(evaluate(settings | {"eval_batch": 1}))] == expected_tokens(settings)
    assert "cache can't be divided" in capsys.readouterr().err


def test_ignored_labels_are_left_out_of_the_decoded_target(tiny, tmp_path):
    tokenizer = samples.tokenizer("t5")
    rows = [{"input_ids": [50, 60, 2], "labels": [*tokenizer("so").input_ids, -100, *tokenizer(" be").input_ids, -100]}]
    result = evaluate(samples.settings(tmp_path, tiny("seq2seq"), "seq2seq", generate=True, **{"data.eval": rows}))
    assert predictions(result)[0]["target"] == "so be"
