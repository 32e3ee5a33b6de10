"""From a user's own files, each task gives the weights and the evaluation loss of a plain loop."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from PIL import Image

from raypipe import ConfigError
from raypipe.config import flatten
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS
from raypipe.tasks.base import CollateOptions
from raypipe.tasks.registry import TASKS
from raypipe.trainer.validation import PACKING_TASKS, TASK_NAMES
from tests import preference_losses, reference, samples
from tests.async_cases import assert_follows_replay
from tests.harness import assert_matches, assert_same_weights, job_of, predictions, run, weights

EXAMPLES = Path(__file__).parents[2] / "examples"
# The number of rows and the seed that `samples.settings` uses for each split.
SPLITS = {"data.train": (31, 0), "data.eval": (13, 1)}
METRIC_NAMES = {
    "causal_lm": {"ppl"},
    "masked_lm": {"ppl", "acc"},
    "span_corruption": {"ppl", "acc"},
    "denoising": {"ppl", "acc"},
    "classification": {"acc", "f1", "mcc"},
    "regression": {"pearson", "spearman", "mse"},
    "question_answering": {"em", "f1"},
    "seq2seq": {"ppl", "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "em"},
    "image_classification": {"acc", "top5"},
    "token_classification": {"entity_precision", "entity_recall", "f1", "acc"},
    "multi_label": {"f1", "f1_macro", "acc"},
}


def reference_rows(settings, split):
    """Return a split as the reference loop takes it, tokenized without raypipe.

    Only random corruption comes from raypipe, and test_corruption.py checks that.
    """
    task = settings["task"]
    count, seed = SPLITS[split]
    if task == "image_classification":
        return process_images(settings["model"], Path(settings[split]))
    if task in ("masked_lm", "span_corruption", "denoising"):
        return draw_corrupted_rows(settings, split, count)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    return [tokenize_record(task, record, tokenizer) for record in samples.records(task, count, seed)]


def process_images(model, folder):
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    rows = []
    for path in sorted(folder.glob("*/*")):
        pixel_values = processor(Image.open(path), return_tensors="pt")["pixel_values"][0]
        rows.append({"pixel_values": pixel_values, "labels": samples.CLASSES.index(path.parent.name)})
    return rows


def draw_corrupted_rows(settings, split, count):
    job = job_of(settings)
    if split == "data.train":
        examples = job.train
        options = CollateOptions(epoch=1)
    else:
        examples = job.evals["eval"]
        options = CollateOptions()
    rows = []
    for index in range(count):
        sequence = job.task.load_sequence(examples, index, options)
        rows.append({"input_ids": sequence["input_ids"].tolist(), "labels": sequence["labels"].tolist()})
    return rows


def tokenize_record(task, record, tokenizer):
    if task == "causal_lm":
        prompt = tokenizer(record["prompt"]).input_ids
        answer = [*tokenizer(record["completion"]).input_ids, samples.END]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
    if task == "question_answering":
        encoded = tokenizer(record["question"], record["context"])
        first_character = record["context"].index(record["answer"])
        last_character = first_character + len(record["answer"]) - 1
        return dict(encoded) | {
            "start_positions": encoded.char_to_token(first_character, sequence_index=1),
            "end_positions": encoded.char_to_token(last_character, sequence_index=1),
        }
    if task == "seq2seq":
        return dict(tokenizer(record["source"], text_target=record["target"]))
    if task == "token_classification":
        return tag_first_pieces(record["tokens"].split(), record["tags"].split(), tokenizer)
    if task == "multi_label":
        labels = [int(name in record["labels"].split(",")) for name in samples.CLASSES]
        return dict(tokenizer(record["text"])) | {"labels": labels}
    label = record["label"] if task == "regression" else samples.CLASSES.index(record["label"])
    return dict(tokenizer(record["text"], record.get("text_pair"))) | {"label": label}


def tag_first_pieces(words, tags, tokenizer, names=samples.TAGS):
    """The tokenizer is a byte-level one, which needs a space before each word."""
    encoded = tokenizer([f" {word}" for word in words], is_split_into_words=True)
    labels = [-100] * len(encoded.input_ids)
    for index, tag in enumerate(tags):
        labels[encoded.word_to_tokens(index).start] = names.index(tag)
    return dict(encoded) | {"labels": labels}


@torch.no_grad()
def compute_logits(model, row):
    inputs = {key: torch.as_tensor(value)[None] for key, value in row.items() if key != "label"}
    return model(**inputs).logits[0]


def test_the_names_that_are_checked_early_are_those_of_the_tasks():
    assert set(TASK_NAMES) == set(TASKS) == {*samples.KINDS, *preference_losses.TASKS, "image_text_to_text"}
    assert set(PACKING_TASKS) == {name for name, task in TASKS.items() if "data.pack" in task.task_settings}


@pytest.mark.parametrize("task", samples.KINDS)
def test_two_stages_give_the_plain_loop(tiny, tmp_path, task):
    settings = samples.settings(tmp_path, tiny(task), task, **{"data.augment": task != "image_classification"})
    expected = reference.train(settings, reference_rows(settings, "data.train"))
    result = run(settings)
    assert_matches(result, expected)

    rows = reference_rows(settings, "data.eval")
    assert result.metrics["eval_loss"] == pytest.approx(reference.evaluation_loss(expected.model, rows, task), rel=1e-5)
    assert result.metrics.keys() - {"eval_loss", "loss", "total_time"} == METRIC_NAMES[task]
    if "acc" in result.metrics and task != "multi_label":
        is_correct = []
        for row in rows:
            labels = torch.tensor(row.get("labels", row.get("label")))
            predicted = compute_logits(expected.model, row).argmax(-1)
            is_correct += (predicted == labels)[labels != -100].flatten().tolist()
        assert result.metrics["acc"] == pytest.approx(100 * np.mean(is_correct))
    if task == "regression":
        predicted = [line["prediction"] for line in predictions(result)]
        assert predicted == pytest.approx([float(compute_logits(expected.model, row)) for row in rows], abs=1e-5)
        correlation = np.corrcoef(predicted, [row["label"] for row in rows])[0, 1]
        assert result.metrics["pearson"] == pytest.approx(100 * correlation, abs=1e-3)


# Several names may stand for the same asynchronous algorithm, and one of them is enough.
ASYNC_NAMES = {algorithm: name for name, algorithm in ASYNC_ALGORITHMS.items()}
ALGS = ["seq", "gpipe", "interleaved", "ddp", *sorted(ASYNC_NAMES.values())]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("task", "alg"), list(zip(itertools.cycle(samples.KINDS), ALGS)))
def test_every_alg_takes_the_plain_first_step(tiny, tmp_path, task, alg):
    """Nothing is stale yet, so the algorithms agree."""
    changes = {"alg": alg, "steps": 1, "data.augment": task != "image_classification", "data.eval": None}
    settings = samples.settings(tmp_path, tiny(task), task, **changes)
    settings["optimizer"] |= {"clip": None, "lr": 0.01}
    assert_matches(run(settings), reference.train(settings, reference_rows(settings, "data.train")))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("task", "cut"),
    [("token_classification", "bert.encoder.layer.1"), ("multi_label", "distilbert.transformer.layer.1")],
)
def test_an_asynchronous_alg_follows_its_definition_with_several_labels_in_a_row(tiny, tmp_path, task, cut):
    changes = {"alg": "stale_ws", "stages": 2, "cuts": [cut], "placement": [0, 1], "checkpoint": {"every": 9}}
    settings = samples.settings(tmp_path, tiny(task), task, **changes)
    result = run(settings)
    expected = assert_follows_replay(result, settings, reference_rows(settings, "data.train"))
    loss = reference.evaluation_loss(expected.model, reference_rows(settings, "data.eval"), task)
    assert result.metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("changes", [{"replicas": 2, "agg": 2}, {"alg": "stale"}])
def test_training_accuracy_covers_the_rows_of_its_step(tiny, tmp_path, changes):
    settings = samples.settings(tmp_path, tiny("classification"), "classification", **changes)
    settings["optimizer"]["lr"] = 0
    model = reference.AUTO["classification"].from_pretrained(settings["model"])
    rows = reference_rows(settings, "data.train")
    is_correct = [int(compute_logits(model, row).argmax()) == row["label"] for row in rows]
    expected = [100 * np.mean(is_correct[start : start + 10]) for start in range(0, len(rows), 10)]
    assert list(run(settings).steps["acc"]) == pytest.approx(expected)


def test_label_smoothing_changes_training_and_not_the_evaluation_loss(tiny, tmp_path):
    settings = samples.settings(tmp_path, tiny("seq2seq"), "seq2seq", label_smoothing=0.2, generate=False)

    def smooth(model):
        def hook(module, args, kwargs, output):
            logits = output.logits.flatten(0, 1)
            smoothing = 0.2 if model.training else 0.0
            output.loss = F.cross_entropy(logits, kwargs["labels"].flatten(), label_smoothing=smoothing)

        model.register_forward_hook(hook, with_kwargs=True)

    expected = reference.train(settings, reference_rows(settings, "data.train"), prepare=smooth)
    result = run(settings)
    assert_matches(result, expected)
    loss = reference.evaluation_loss(expected.model, reference_rows(settings, "data.eval"), "seq2seq")
    assert result.metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("task", "model_type"),
    [
        ("causal_lm", "gpt2"),
        ("causal_lm", "llama"),
        ("causal_lm", "gemma2"),
        ("masked_lm", "bert"),
        ("masked_lm", "roberta"),
        ("seq2seq", "t5"),
        ("span_corruption", "t5"),
    ],
)
def test_packing_changes_neither_the_losses_nor_the_weights(tiny, tmp_path, task, model_type):
    settings = samples.settings(
        tmp_path, tiny(task, model_type), task, agg=2, generate=False, **{"data.max_length": 120}
    )
    packed = settings | {"data.pack": True, "out": tmp_path / "packed"}
    job = job_of(packed)
    plain = run(settings)
    result = run(packed)
    assert 1 < len(job.task.collate(job.train, np.arange(10), CollateOptions()).inputs["input_ids"]) < 10
    assert list(result.steps["loss"]) == pytest.approx(list(plain.steps["loss"]), rel=1e-5)
    assert result.metrics["eval_loss"] == pytest.approx(plain.metrics["eval_loss"], rel=1e-5)
    assert_same_weights(result.path / "model", weights(plain.path / "model"))


@pytest.mark.parametrize(
    ("task", "model_type"),
    [
        ("causal_lm", "mamba"),
        ("causal_lm", "bloom"),
        ("denoising", "bart"),
        ("masked_lm", "modernbert"),
        ("classification", "bert"),
    ],
)
def test_a_model_that_cannot_keep_packed_examples_apart_is_refused(tiny, tmp_path, task, model_type):
    with pytest.raises(ConfigError, match=r"Leave data\.pack out"):
        job_of(samples.settings(tmp_path, tiny(task, model_type), task, **{"data.pack": True}))


def rows_for_example_config(task):
    """Return a few rows with the columns of the data set that the task's example config names."""
    if task in ("question_answering", "token_classification", "multi_label"):
        return samples.records(task, 6)
    if task in preference_losses.TASKS:
        rows = []
        for index, record in enumerate(samples.records("seq2seq", 6)):
            chosen, rejected = (
                [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": text}]
                for text in record.values()
            )
            rows.append(
                {"messages": chosen, "label": index > 2} if task == "kto" else {"chosen": chosen, "rejected": rejected}
            )
        return rows
    if task == "image_classification":
        return [{"img": Image.new("RGB", (9, 9), (index,) * 3), "label": index} for index in range(6)]
    if task == "image_text_to_text":
        return [{"image": Image.new("RGB", (9, 9), "red"), "question": "what color?", "answer": "red"}] * 6
    if task not in ("seq2seq", "classification", "regression"):
        return samples.records("masked_lm", 20)
    rows = []
    for index, record in enumerate(samples.records("seq2seq", 6)):
        if task == "seq2seq":
            rows.append({"document": record["source"], "summary": record["target"]})
        else:
            label = index % 2 if task == "classification" else index / 2
            rows.append({"sentence1": record["source"], "sentence2": record["target"], "label": label})
    return rows


@pytest.mark.extended
@pytest.mark.parametrize("task", TASKS)
def test_the_example_config_runs(tiny, image_model, tmp_path, task):
    example = flatten(yaml.safe_load((EXAMPLES / f"{task}.yaml").read_text()))
    rows = rows_for_example_config(task)
    model = image_model("idefics3") if task == "image_text_to_text" else tiny(task, samples.KINDS.get(task, "llama"))
    changes = {"model": model, "data.train": rows, "data.eval": rows, "steps": 1, "out": tmp_path / "a"}
    result = run(example | changes)
    assert np.isfinite(result.metrics["eval_loss"])
    auto_class = transformers.AutoImageProcessor if task == "image_classification" else transformers.AutoTokenizer
    assert type(auto_class.from_pretrained(result.path / "model")) is type(auto_class.from_pretrained(model))
