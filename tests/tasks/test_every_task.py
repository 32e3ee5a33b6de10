"""From a user's own files, each task gives the weights and the evaluation loss of a plain loop."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from PIL import Image

from raypipe import ConfigError
from raypipe.config import flatten
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS
from raypipe.tasks.base import CollateOptions
from raypipe.tasks.registry import TASKS
from raypipe.trainer.validation import PACKING_TASKS, TASK_NAMES
from tests import reference, samples
from tests.harness import assert_matches, assert_same_weights, job_of, predictions, run, weights

EXAMPLES = Path(__file__).parents[2] / "examples"


def plain_rows(settings, key, count, seed):
    """Tokenized here. Only what is drawn at random comes from raypipe; test_corruption.py checks that."""
    task, model = settings["task"], settings["model"]
    if task == "image_classification":
        processor, paths = transformers.AutoImageProcessor.from_pretrained(model), Path(settings[key]).glob("*/*")
        return [
            {"pixel_values": processor(Image.open(path), return_tensors="pt")["pixel_values"][0]}
            | {"labels": samples.CLASSES.index(path.parent.name)}
            for path in sorted(paths)
        ]
    if task in ("masked_lm", "span_corruption", "denoising"):
        job = job_of(settings)
        rows, request = (
            (job.train, CollateOptions(epoch=1)) if key == "data.train" else (job.evals["eval"], CollateOptions())
        )
        drawn = (job.task.sequence(rows, index, request) for index in range(count))
        return [{name: each[name].tolist() for name in ("input_ids", "labels")} for each in drawn]
    tokenize = transformers.AutoTokenizer.from_pretrained(model)

    def encode(row):
        if task == "causal_lm":
            prompt, answer = tokenize(row["prompt"]).input_ids, [*tokenize(row["completion"]).input_ids, samples.END]
            return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        if task == "question_answering":
            encoded, start = tokenize(row["question"], row["context"]), row["context"].index(row["answer"])
            ends = (encoded.char_to_token(at, sequence_index=1) for at in (start, start + len(row["answer"]) - 1))
            return dict(encoded) | dict(zip(("start_positions", "end_positions"), ends, strict=True))
        if task == "seq2seq":
            return dict(tokenize(row["source"], text_target=row["target"]))
        label = row["label"] if task == "regression" else samples.CLASSES.index(row["label"])
        return dict(tokenize(row["text"], row.get("text_pair"))) | {"label": label}

    return list(map(encode, samples.records(task, count, seed)))


def test_the_names_that_are_checked_early_are_those_of_the_tasks():
    assert set(TASK_NAMES) == set(TASKS) == set(samples.KINDS)
    assert set(PACKING_TASKS) == {name for name, kind in TASKS.items() if "data.pack" in kind.task_settings}


@pytest.mark.parametrize("task", TASKS)
def test_two_stages_give_the_plain_loop(tiny, tmp_path, task):
    settings = samples.settings(tmp_path, tiny(task), task, **{"data.augment": task != "image_classification"})
    expected, result = reference.train(settings, plain_rows(settings, "data.train", 31, 0)), run(settings)
    assert_matches(result, expected)
    rows = plain_rows(settings, "data.eval", 13, 1)
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected.model, rows, task), rel=1e-5)
    assert result.metrics.keys() - {"eval_loss", "loss", "total_time"} == {
        "causal_lm": {"ppl"},
        "classification": {"acc", "f1", "mcc"},
        "regression": {"pearson", "spearman", "mse"},
        "question_answering": {"em", "f1"},
        "seq2seq": {"ppl", "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "em"},
        "image_classification": {"acc", "top5"},
    }.get(task, {"ppl", "acc"})
    with torch.no_grad():
        each = ({key: torch.as_tensor(value)[None] for key, value in row.items() if key != "label"} for row in rows)
        outputs = [expected.model(**inputs).get("logits") for inputs in each]
    if "acc" in result.metrics:
        truths = [torch.tensor(row.get("labels", row.get("label"))) for row in rows]
        pairs = zip(outputs, truths, strict=True)
        hits = torch.cat([(logits[0].argmax(-1) == truth)[truth != -100].flatten() for logits, truth in pairs])
        assert result.metrics["acc"] == pytest.approx(100 * hits.float().mean().item())
    if task == "regression":
        guesses = [line["prediction"] for line in predictions(result)]
        assert guesses == pytest.approx([float(each) for each in outputs], abs=1e-5)
        correlation = np.corrcoef(guesses, [row["label"] for row in rows])[0, 1]
        assert result.metrics["pearson"] == pytest.approx(100 * correlation, abs=1e-3)


ALGS = ["seq", "gpipe", "interleaved", "ddp", *sorted({each: name for name, each in ASYNC_ALGORITHMS.items()}.values())]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("task", "alg"), [(list(TASKS)[at % len(TASKS)], alg) for at, alg in enumerate(ALGS)])
def test_every_alg_takes_the_plain_first_step(tiny, tmp_path, task, alg):
    """Nothing is stale yet, so the algorithms agree."""
    changes = {"alg": alg, "steps": 1, "data.augment": task != "image_classification", "data.eval": None}
    settings = samples.settings(tmp_path, tiny(task), task, **changes)
    settings["optimizer"] |= {"clip": None, "lr": 0.01}
    assert_matches(run(settings), reference.train(settings, plain_rows(settings, "data.train", 31, 0)))


@pytest.mark.parametrize("changes", [{"replicas": 2, "agg": 2}, {"alg": "stale"}])
def test_training_accuracy_is_that_of_each_steps_rows(tiny, tmp_path, changes):
    settings = samples.settings(tmp_path, tiny("classification"), "classification", **changes)
    settings["optimizer"]["lr"] = 0
    model, rows = reference.AUTO["classification"].from_pretrained(settings["model"]), plain_rows(settings, "", 31, 0)
    inputs = ({key: torch.tensor([value]) for key, value in row.items() if key != "label"} for row in rows)
    hits = [int(model(**each).logits.argmax()) == row["label"] for each, row in zip(inputs, rows, strict=True)]
    assert list(run(settings).steps["acc"]) == pytest.approx([100 * np.mean(hits[at:][:10]) for at in range(0, 31, 10)])


def test_label_smoothing_changes_training_and_not_the_evaluation_loss(tiny, tmp_path):
    settings = samples.settings(tmp_path, tiny("seq2seq"), "seq2seq", label_smoothing=0.2, generate=False)

    def smooth(model):
        def hook(_, arguments, named, output):
            logits, labels = output.logits.flatten(0, 1), named["labels"].flatten()
            output.loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.2 * model.training)

        model.register_forward_hook(hook, with_kwargs=True)

    expected, result = reference.train(settings, plain_rows(settings, "", 31, 0), prepare=smooth), run(settings)
    assert_matches(result, expected)
    loss = reference.evaluation_loss(expected.model, plain_rows(settings, "", 13, 1), "seq2seq")
    assert result.metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("task", "kind"),
    [
        *(("causal_lm", kind) for kind in ("gpt2", "llama", "gemma2")),
        *(("masked_lm", kind) for kind in ("bert", "roberta")),
        *((task, "t5") for task in ("seq2seq", "span_corruption")),
    ],
)
def test_packing_changes_neither_the_losses_nor_the_weights(tiny, tmp_path, task, kind):
    settings = samples.settings(tmp_path, tiny(task, kind), task, agg=2, generate=False, **{"data.max_length": 120})
    packed = settings | {"data.pack": True, "out": tmp_path / "packed"}
    job, plain, result = job_of(packed), run(settings), run(packed)
    assert 1 < len(job.task.collate(job.train, np.arange(10), CollateOptions()).inputs["input_ids"]) < 10
    assert list(result.steps["loss"]) == pytest.approx(list(plain.steps["loss"]), rel=1e-5)
    assert result.metrics["eval_loss"] == pytest.approx(plain.metrics["eval_loss"], rel=1e-5)
    assert_same_weights(result.path / "model", weights(plain.path / "model"))


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        *(("causal_lm", kind) for kind in ("mamba", "bloom")),
        *(("denoising", "bart"), ("masked_lm", "modernbert"), ("classification", "bert")),
    ],
)
def test_a_model_that_cannot_keep_packed_examples_apart_is_refused(tiny, tmp_path, task, kind):
    with pytest.raises(ConfigError, match=r"Leave data\.pack out"):
        job_of(samples.settings(tmp_path, tiny(task, kind), task, **{"data.pack": True}))


@pytest.mark.parametrize("task", TASKS)
def test_the_example_config_runs(tiny, tmp_path, task):
    example = flatten(yaml.safe_load((EXAMPLES / f"{task}.yaml").read_text()))
    pairs = [{"sentence1": row["source"], "sentence2": row["target"]} for row in samples.records("seq2seq", 6)]
    rows = {
        "classification": [each | {"label": index % 2} for index, each in enumerate(pairs)],
        "regression": [each | {"label": index / 2} for index, each in enumerate(pairs)],
        "seq2seq": [{"document": each["sentence1"], "summary": each["sentence2"]} for each in pairs],
        "question_answering": samples.records(task, 6),
        "image_classification": [{"img": Image.new("RGB", (9, 9), (index,) * 3), "label": index} for index in range(6)],
    }.get(task, samples.records("masked_lm", 20))
    result = run(
        example | {"model": tiny(task), "data.train": rows, "data.eval": rows, "steps": 1, "out": tmp_path / "a"}
    )
    assert np.isfinite(result.metrics["eval_loss"])
    kind = transformers.AutoImageProcessor if task == "image_classification" else transformers.AutoTokenizer
    assert type(kind.from_pretrained(result.path / "model")) is type(kind.from_pretrained(tiny(task)))
