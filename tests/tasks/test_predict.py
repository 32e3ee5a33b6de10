"""`raypipe predict` gives what transformers gives, a line for each row and in order, and survives an interruption."""

import json

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers

import raypipe
from raypipe import ConfigError, RunError
from raypipe.commands import predict as predict_command
from raypipe.errors import StageLostError
from raypipe.results.prediction_folder import PredictionFolder
from raypipe.tasks.predict.registry import PREDICTORS
from raypipe.tasks.registry import TASKS
from tests import reference, samples, zoo
from tests.generation.test_generation import BEAMS, GREEDY, expected_tokens, save_varied_model
from tests.harness import LOCAL, launcher_of, predictions, run, snapshot

SAMPLING = {"do_sample": True, "max_new_tokens": 8, "temperature": 1.5, "top_k": 40, "top_p": 0.95}


@pytest.fixture(autouse=True)
def local_stages(monkeypatch, tmp_path):
    """The public function runs all stages in this thread, in an empty working directory."""
    original = predict_command.open_launcher
    monkeypatch.setattr(predict_command, "open_launcher", lambda _, display: original(launcher_of(), display))
    monkeypatch.chdir(tmp_path)


def predict(model, task, rows, **changes):
    return list(raypipe.predict(LOCAL | {"model": str(model), "task": task} | changes, data=rows, quiet=True))


def answers(lines):
    return [line["prediction"] for line in lines]


def without(rows, *columns):
    return [{key: value for key, value in row.items() if key not in columns} for row in rows]


def generate_alone(model, ids, **options):
    ids = torch.tensor([ids])
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()


def test_every_task_has_a_predictor():
    assert PREDICTORS.keys() == TASKS.keys()


@pytest.mark.parametrize(
    ("task", "model_type", "search"),
    [("causal_lm", "llama", GREEDY), ("dpo", "gpt2", BEAMS), ("seq2seq", "t5", GREEDY)],
)
def test_generated_tokens_are_those_of_generate(tmp_path, task, model_type, search):
    kind = "seq2seq" if task == "seq2seq" else "causal_lm"
    model = save_varied_model(tmp_path, kind, model_type)
    rows = without(samples.records(kind, 13, seed=1), "completion", "target")
    lines = predict(model, task, rows, generate=search, batch=2)
    expected = expected_tokens({"task": kind, "model": model, "generate": search})
    assert [line["tokens"] for line in lines] == expected
    tokenizer = samples.tokenizer(model_type)
    assert answers(lines) == [tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in expected]
    stopped = [tokens[-1] in (samples.END, *range(100, 120)) for tokens in expected]
    assert [line["finish_reason"] for line in lines] == ["stop" if each else "length" for each in stopped]


def test_every_layout_of_a_prompt_and_a_line_for_each_row_that_can_not_be_run(tmp_path, capsys):
    folder = save_varied_model(tmp_path, "causal_lm", "llama")
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it late?"}]
    ids = samples.tokenizer("llama").apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    rows = [
        {"messages": chat},
        {"messages": []},
        {"messages": [*chat, {"role": "assistant", "content": "An old answer."}]},
        {"instruction": "Is it late?", "system": "Be brief.", "output": "An old answer."},
        {"instruction": "word " * 5000},
        {"input": {"messages": chat}},
        {"input_ids": ids},
    ]
    lines = predict(folder, "causal_lm", zoo.write_rows(tmp_path / "a.jsonl", rows), generate=GREEDY)
    expected = generate_alone(reference.load(folder), ids, **GREEDY)
    assert [line.get("tokens") for line in lines] == [expected, None, expected, expected, None, expected, expected]
    assert [line["where"] for line in lines] == [f"row {number}" for number in range(1, 8)]
    assert answers(lines)[1] is None
    warnings = capsys.readouterr().err
    assert "null for 1 row with no input" in warnings and "null for 1 prompt too long" in warnings


def test_a_sampled_row_depends_on_the_seed_and_not_on_the_cuts_the_batch_or_other_rows(tmp_path):
    model = save_varied_model(tmp_path, "causal_lm", "llama")
    rows = without(samples.records("causal_lm", 11), "completion")
    first = answers(predict(model, "causal_lm", rows, generate=SAMPLING, out="a"))
    assert answers(predict(model, "causal_lm", rows, generate=SAMPLING, out="b", batch=1, stages=3)) == first
    changed = [{"prompt": "Something else, and longer than the others are."}, *rows[1:7]]
    assert answers(predict(model, "causal_lm", changed, generate=SAMPLING, replicas=2, batch=6))[1:] == first[1:7]
    other_seed = answers(predict(model, "causal_lm", rows, generate=SAMPLING, seed=1))
    assert sum(a != b for a, b in zip(first, other_seed, strict=True)) > 8


@pytest.mark.extended
def test_draws_have_the_distribution_that_generate_samples_from(tmp_path):
    folder = save_varied_model(tmp_path, "causal_lm", "llama")
    settings = {"do_sample": True, "max_new_tokens": 1, "temperature": 0.6, "top_k": 9, "top_p": 0.8}
    ids = [1, 50, 60, 70]
    output = reference.load(folder).generate(
        torch.tensor([ids]), output_scores=True, return_dict_in_generate=True, **settings
    )
    expected = output.scores[0][0].softmax(0).numpy()
    lines = predict(folder, "causal_lm", [{"input_ids": ids}] * 3000, generate=settings, batch=500)
    shares = np.bincount([line["tokens"][0] for line in lines], minlength=len(expected)) / 3000
    assert 1 < np.count_nonzero(expected) < 9 and np.array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.03)


def test_a_classifier_gives_the_labels_and_scores_of_pipeline(tiny, tmp_path):
    model = tiny("classification")
    texts = [row["text"] for row in samples.records("classification", 40)]
    expected = transformers.pipeline("text-classification", model)(texts)
    (tmp_path / "a.txt").write_text("".join(f"{text}\n" for text in texts))
    one_column = samples.write_csv(tmp_path / "a.csv", [{"body": text} for text in texts])
    for rows in (str(tmp_path / "a.txt"), one_column, pd.DataFrame({"body": texts, "label": "unheard of"})):
        lines = predict(model, "classification", rows, batch=4)
        assert answers(lines) == [each["label"] for each in expected]
        assert [line["probability"] for line in lines] == pytest.approx([each["score"] for each in expected], abs=1e-5)


@pytest.mark.extended
def test_images_numbers_and_masks_are_those_of_pipeline(tiny, tmp_path):
    samples.write_images(tmp_path / "images", 6, size=(32, 32))
    paths = sorted(map(str, (tmp_path / "images").glob("*/*")))
    expected = transformers.pipeline("image-classification", tiny("image_classification"))(paths)
    lines = predict(tiny("image_classification"), "image_classification", str(tmp_path / "images"))
    for line, classes in zip(lines, expected, strict=True):
        assert line["top5"] == pytest.approx({each["label"]: each["score"] for each in classes}, abs=1e-5)

    texts = ["one <mask> three", "<mask> and much more <mask>"]
    expected = transformers.pipeline("text-classification", tiny("regression"), function_to_apply="none")(texts)
    lines = predict(tiny("regression"), "regression", [{"text": text} for text in texts])
    assert answers(lines) == pytest.approx([each["score"] for each in expected], abs=1e-5)

    ((first,), second) = transformers.pipeline("fill-mask", tiny("masked_lm"), top_k=1)(texts)
    lines = predict(tiny("masked_lm"), "masked_lm", [{"text": text} for text in [*texts, "no mask"]])
    assert answers(lines)[::2] == [first["sequence"], None]
    assert lines[1]["fills"] == [each["token_str"] for (each,) in second]
    assert lines[1]["probabilities"] == pytest.approx([each["score"] for (each,) in second], abs=1e-6)


@pytest.mark.parametrize(("task", "text"), [("span_corruption", "one <extra_id_0> three"), ("denoising", "a <mask> c")])
@pytest.mark.extended
def test_corrupted_text_is_restored_as_generate_does(tmp_path, task, text):
    folder = save_varied_model(tmp_path, task, samples.KINDS[task])
    ids = samples.tokenizer(samples.KINDS[task])(text, return_tensors="pt").input_ids
    expected = reference.load(folder, task).generate(ids, **GREEDY)[0, 1:].tolist()
    assert predict(folder, task, [{"text": text}], generate=GREEDY)[0]["tokens"] == expected


def test_a_reward_model_scores_chats_and_pairs(tiny, tmp_path):
    folder = tiny("reward", "llama")
    chats = [[{"role": "user", "content": "Late?"}, {"role": "assistant", "content": text}] for text in ("Yes", "No.")]
    model = reference.load(folder, "reward")
    with torch.no_grad():
        inputs = [samples.tokenizer("llama").apply_chat_template(chat, return_tensors="pt") for chat in chats]
        good, bad = (float(model(**each).logits) for each in inputs)
    rows = [
        {"messages": chats[1]},
        {"chosen": chats[0], "rejected": chats[1]},
        {"instruction": "Late?", "output": "Yes"},
    ]
    first, pair, last = answers(predict(folder, "reward", zoo.write_rows(tmp_path / "a.jsonl", rows)))
    assert [first, last] == pytest.approx([bad, good], abs=1e-5)
    assert pair == pytest.approx({"chosen": good, "rejected": bad}, abs=1e-5)


@pytest.mark.parametrize("task", ["question_answering", "classification", "regression"])
@pytest.mark.extended
def test_a_run_predicts_for_rows_without_labels_what_its_evaluation_did(tiny, tmp_path, task):
    columns = (
        {"data.max_length": 24, "doc_stride": 4} if task == "question_answering" else {"data.columns.label": "label"}
    )
    result = run(samples.settings(tmp_path, tiny(task), task, **columns))
    rows = without(samples.records(task, 13, seed=1), "label", "answer")
    before = snapshot(result.path)
    lines = list(raypipe.predict(result.path, data=rows, quiet=True))
    if task == "question_answering":
        assert {line["id"]: line["prediction"] for line in lines} == predictions(result, ".json")
    else:
        assert answers(lines) == pytest.approx(answers(predictions(result)), abs=1e-5)
    assert snapshot(result.path) == before


@pytest.mark.extended
def test_a_preset_needs_no_labels(tiny):
    rows = [{"sentence1": "One thing.", "sentence2": "Another.", "idx": 0}]
    (line,) = predict(tiny("regression"), "regression", rows, **{"data.preset": "glue/stsb"})
    assert line["prediction"] == pytest.approx(predict(tiny("regression"), "regression", rows)[0]["prediction"])
    passage = {"text": "Al met Bo.", "entities": [{"start": 0, "end": 1}, {"start": 7, "end": 8}]}
    rows = [{"passage": passage, "qas": [{"query": "@placeholder came."}, {"query": "Hi @placeholder"}]}]
    model = tiny("classification", id2label=("False", "True"))
    chosen = answers(predict(model, "classification", rows, **{"data.preset": "superglue/record"}))
    assert len(chosen) == 2 and set(chosen) <= {"Al", "Bo"}


def test_a_run_its_earlier_step_and_its_adapter(tmp_path):
    folder = save_varied_model(tmp_path, "causal_lm", "llama")
    changes = {"lora": {"r": 2}, "checkpoint": {"every": 2}, "optimizer": {"lr": 0.05}}
    result = run(samples.settings(tmp_path, folder, "causal_lm", **changes))
    rows = [{"input_ids": [1, 50 + index, 60]} for index in range(5)]
    model = peft.PeftModel.from_pretrained(reference.load(folder), result.path / "adapter")
    expected = [generate_alone(model, row["input_ids"], **GREEDY) for row in rows]

    def tokens(lines):
        return [line["tokens"] for line in lines]

    assert tokens(raypipe.predict(result.path, ["generate.max_new_tokens=12", "stages=3"], data=rows)) == expected
    assert tokens(predict(result.path / "adapter", "causal_lm", rows, generate=GREEDY)) == expected
    assert tokens(raypipe.predict(result.path, ["generate.max_new_tokens=12"], data=rows, step=2)) != expected
    with pytest.raises(ConfigError, match=r"holds a run\. To predict with its weights"):
        raypipe.predict(result.path / "config.yaml", data=rows)


@pytest.fixture
def failing_chunks(monkeypatch):
    """Maps the number of a chunk, counted over all commands, to the error that it raises. Also lists their sizes."""
    errors, sizes = {}, []
    append = PredictionFolder.append

    def append_or_fail(folder, lines):
        sizes.append(len(lines))
        if len(sizes) in errors:
            raise errors[len(sizes)]
        append(folder, lines)

    monkeypatch.setattr(PredictionFolder, "append", append_or_fail)
    return errors, sizes


def test_an_interrupted_command_goes_on_where_it_stopped(tmp_path, failing_chunks):
    errors, sizes = failing_chunks
    model = save_varied_model(tmp_path, "causal_lm", "llama")
    rows = without(samples.records("causal_lm", 30), "completion")
    errors[3] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt) as interrupt:
        predict(model, "causal_lm", rows, generate=SAMPLING, batch=2)
    assert "goes on after row 16" in interrupt.value.__notes__[0]
    (path,) = tmp_path.glob("runs/predictions-*/predictions.jsonl")
    path.write_bytes(path.read_bytes()[:-9])  # as a crash leaves the last line

    resumed = predict(model, "causal_lm", rows, generate=SAMPLING, batch=3)
    assert predict(model, "causal_lm", rows, generate=SAMPLING) == resumed
    assert sizes == [8, 8, 8, 12, 3]
    assert [json.loads(line) for line in path.read_bytes().splitlines()] == resumed
    assert resumed == predict(model, "causal_lm", rows, generate=SAMPLING, out="whole")

    for changes, name in (({"rows": rows[1:]}, "data"), ({"seed": 1}, "seed"), ({"generate": GREEDY}, "generate")):
        with pytest.raises(ConfigError, match=f"holds other predictions: their {name} differs"):
            predict(model, "causal_lm", **{"rows": rows, "generate": SAMPLING, "out": path.parent} | changes)


@pytest.mark.extended
def test_a_lost_stage_is_replaced_as_often_as_retries_allows(tiny, failing_chunks):
    errors, _ = failing_chunks
    errors |= dict.fromkeys([2, 5, 6], StageLostError("Stage 1 died."))
    rows = without(samples.records("regression", 8), "label")
    assert len(predict(tiny("regression"), "regression", rows, batch=1, retries=1)) == 8
    with pytest.raises(RunError, match=r"Stage 1 died\. The same command goes on after row 4"):
        predict(tiny("regression"), "regression", rows, batch=1, retries=1, out="other")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"generate.temperature": 0.5}, "Set generate.do_sample=true"),
        ({"generate": {"do_sample": True, "num_beams": 2}}, "can't be used with beams"),
        ({"generate": {"do_sample": True, "top_p": 1.5}}, "top_p"),
        ({"rows": None}, "data.predict is not set"),
        ({"rows": "missing.jsonl"}, "data.predict: there is no file"),
        ({"rows": [{"a": "x", "b": "y"}]}, "has no prompt"),
        ({"rows": [{"prompt": " "}]}, "no row that the model can be run on"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(tiny, tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        predict(tiny("causal_lm"), "causal_lm", **{"rows": [{"prompt": "a"}]} | changes)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("file", "fix"), [("adapter_config.json", "write model=given, and set task"), ("sweep.json", "one of its trials")]
)
def test_a_folder_that_is_no_run_is_refused_with_what_to_write(tmp_path, file, fix):
    (tmp_path / "given").mkdir()
    (tmp_path / "given" / file).write_text("{}")
    with pytest.raises(ConfigError, match=fix):
        raypipe.predict("given", data=[{"prompt": "a"}])


def test_a_file_without_its_key_is_refused_with_the_key(tmp_path):
    (tmp_path / "rows.txt").write_text("a")
    with pytest.raises(ConfigError, match=r"rows\.txt is a file, not a setting.*data\.predict"):
        raypipe.predict(None, ["model=gpt2", "rows.txt"])
