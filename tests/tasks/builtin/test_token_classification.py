"""A tagger gives the tags of transformers' own classes, and every word of the data counts in its scores."""

import shutil
import string

import datasets
import peft
import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache

import raypipe
from raypipe import ConfigError
from raypipe.api import describe_data
from raypipe.metrics.entities import compute_entity_metrics
from tests import reference, samples
from tests.data.test_benchmarks import DATA
from tests.data.test_tagged_rows import conll
from tests.harness import (
    RecordingDisplay,
    assert_matches,
    assert_same_weights,
    evaluate,
    evaluate_run,
    job_of,
    predictions,
    prepared_of,
    run,
    weights,
)
from tests.tasks.test_every_task import reference_rows
from tests.tasks.test_predict import answers, local_stages, predict  # noqa: F401

TASK = "token_classification"
ANN = {"tokens": ["Ann", "Lee", "left"], "tags": ["B-PER", "I-PER", "O"]}


def sentences(count, seed=0):
    return [{key: text.split() for key, text in record.items()} for record in samples.records(TASK, count, seed)]


@torch.no_grad()
def tag_plainly(model, tokenizer, words):
    """Return the likeliest tag at the first piece of each word, and O for a word that has none."""
    encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    best = model.eval()(**encoded).logits[0].argmax(-1).tolist()
    spans = [encoded.word_to_tokens(index) for index in range(len(words))]
    return ["O" if span is None else model.config.id2label[best[span.start]] for span in spans]


def load(folder):
    return reference.load(folder, TASK), transformers.AutoTokenizer.from_pretrained(folder)


def tags_and_labels(settings):
    """Return the model's tags, and the labels of the training examples."""
    job = job_of(settings)
    labels = [row[row != -100].tolist() for row in job.train.take("labels", range(len(job.train)))]
    return list(job.model.config.id2label.values()), labels


@pytest.fixture(scope="module")
def word_pieces(tiny, tmp_path_factory):
    """A tagger with BERT's own kind of tokenizer, which splits words into letters and drops control characters."""
    folder = tmp_path_factory.mktemp("word_pieces")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(f"{tiny(TASK, initializer_range=0.5)}/{name}", folder)
    letters = string.ascii_lowercase + string.punctuation
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    return str(folder)


def test_words_with_no_tokens_and_tags_that_the_model_lacks_count_in_the_scores(word_pieces, tmp_path, monkeypatch):
    rows = [*sentences(5), ANN | {"tokens": ["Ann", "\u200b", "left"]}, {"tokens": ["\u200b"], "tags": ["B-LOC"]}]
    rows.append(ANN | {"tags": ["B-animal", "I-animal", "O"]})
    path = tmp_path / "dev.conll"
    path.write_text(conll(sentences=rows), encoding="utf-8")
    warnings = []
    monkeypatch.setattr("raypipe.console.display.Display.warn", lambda _, text: warnings.append(text))
    result = evaluate({"model": word_pieces, "task": TASK, "data.eval": str(path), "out": tmp_path / "out"})

    model, tokenizer = load(word_pieces)
    expected = [tag_plainly(model, tokenizer, row["tokens"]) for row in rows]
    lines = predictions(result)
    assert answers(lines) == expected
    assert [{key: line[key] for key in ("tokens", "tags")} for line in lines] == rows
    assert result.metrics["f1"] > 0
    assert compute_entity_metrics(expected, [row["tags"] for row in rows]).items() <= result.metrics.items()
    assert "makes nothing of 2 words" in warnings[0] and "B-animal" in warnings[1]
    assert answers(predict(word_pieces, TASK, str(path))) == expected


@pytest.mark.extended
def test_windows_give_each_word_the_tag_of_a_plain_pass_over_its_window(word_pieces, tmp_path):
    words = list("abcdefghij")
    row = {"tokens": words, "tags": samples.TAGS * 2}
    settings = {"model": word_pieces, "task": TASK, "data.max_length": 8, "doc_stride": 4}
    assert tags_and_labels(settings | {"data.train": [row]})[1] == [[0, 1, 2, 3], [4, 0], [1, 2, 3, 4]]

    first, second, third = (tag_plainly(*load(word_pieces), words[start : start + 6]) for start in (0, 2, 4))
    expected = first[:4] + second[2:4] + third[2:]
    result = evaluate(settings | {"data.eval": [row, row], "out": tmp_path / "out"})
    assert answers(predictions(result)) == [expected] * 2
    assert answers(predict(rows=[{"tokens": words}], **settings)) == [expected]


@pytest.mark.extended
def test_plain_text_is_tagged_as_the_pipeline_of_transformers_does(word_pieces, tmp_path):
    texts = ["Ann met Bob, in (New) York.", "", "so it goes"]
    (tmp_path / "new.txt").write_text("\n".join(texts))
    lines = predict(word_pieces, TASK, str(tmp_path / "new.txt"))
    assert lines[0]["tokens"] == ["Ann", "met", "Bob", ",", "in", "(", "New", ")", "York", "."]
    assert lines[1]["prediction"] is None
    tagger = transformers.pipeline("token-classification", word_pieces, aggregation_strategy="first")
    for text, line in zip(texts[::2], lines[::2], strict=True):
        assert line["prediction"] == tag_plainly(*load(word_pieces), line["tokens"])
        expected = [(entity["entity_group"], text[entity["start"] : entity["end"]]) for entity in tagger(text)]
        assert [(entity["type"], entity["text"]) for entity in line["entities"]] == expected != []


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["roberta", "gpt2", "llama"])
def test_other_models_train_as_a_plain_loop_and_export_a_tokenizer_for_words(tiny, tmp_path, kind):
    settings = samples.settings(tmp_path, tiny(TASK, kind, classifier_dropout=0.0), TASK, steps=2)
    result = run(settings)
    assert_matches(result, reference.train(settings, reference_rows(settings, "data.train")))
    model, tokenizer = load(result.path / "model")
    assert answers(predictions(result)) == [tag_plainly(model, tokenizer, row["tokens"]) for row in sentences(13, 1)]


@pytest.mark.extended
def test_tokenized_rows_train_and_score_as_their_words_do(tiny, tmp_path):
    settings = samples.settings(tmp_path, tiny(TASK), TASK, steps=2)
    expected = run(settings)
    tokenized = {split: reference_rows(settings, split) for split in ("data.train", "data.eval")}
    result = run(settings | tokenized | {"out": tmp_path / "tokenized"})
    assert_same_weights(result.path / "model", weights(expected.path / "model"))
    assert answers(predictions(result)) == answers(predictions(expected))
    assert result.metrics["f1"] == expected.metrics["f1"]
    row = tokenized["data.eval"][0]
    (tags,) = answers(predict(result.path / "model", TASK, [row]))
    labelled = [tag for tag, label in zip(tags, row["labels"], strict=True) if label != -100]
    assert labelled == predictions(result)[0]["prediction"]


@pytest.mark.extended
def test_an_adapter_for_a_new_head_resumes_evaluates_and_predicts(tiny, tmp_path):
    path = tmp_path / "train.conll"
    path.write_text(conll(sentences=sentences(20)))
    data = {"data.train": [str(path), samples.write_split(tmp_path, TASK, "c", 10, seed=2)], "data.eval": None}
    changes = data | {"data.eval_split": 0.2, "lora": True, "best": "f1", "eval_every": 2}
    settings = samples.settings(tmp_path, tiny("masked_lm"), TASK, **changes)
    whole = run(settings | {"out": tmp_path / "whole"})
    run(settings | {"steps": 2})
    result = run(settings)
    assert_same_weights(result.path / "model", weights(whole.path / "model"))
    assert result.metrics["f1"] == result.evals["f1"].max()
    assert evaluate_run(result.path).metrics["f1"] == result.metrics["f1"]
    assert "pipeline_tag: token-classification" in (result.path / "model/README.md").read_text()

    model, tokenizer = load(result.path / "model")
    assert list(model.config.id2label.values()) == sorted(samples.TAGS)
    base = reference.AUTO[TASK].from_pretrained(settings["model"], id2label=model.config.id2label)
    adapted = peft.PeftModel.from_pretrained(base, result.path / "adapter")
    expected = [tag_plainly(adapted, tokenizer, row["tokens"]) for row in sentences(20)]
    assert [tag_plainly(model, tokenizer, row["tokens"]) for row in sentences(20)] == expected
    assert answers(raypipe.predict(result.path, data=str(path), quiet=True)) == expected
    assert answers(predict(result.path / "adapter", TASK, str(path))) == expected


@pytest.mark.extended
def test_tags_that_mark_no_entities_are_scored_by_word(tiny, tmp_path):
    model = tiny(TASK, id2label=("NOUN", "VERB", "ADP"))
    row = {"tokens": ["cats", "sit", "on", "mats", "too"], "tags": ["NOUN", "VERB", "ADP", "NOUN", -100]}
    result = evaluate({"model": model, "task": TASK, "data.eval": [row], "out": tmp_path / "out"})
    (line,) = predictions(result)
    assert line["tags"] == row["tags"][:4] and "entity_recall" not in result.metrics
    assert result.metrics["acc"] == 25 * sum(map(str.__eq__, line["prediction"], line["tags"]))


@pytest.mark.extended
def test_numbered_tags_take_their_names_from_the_data_set_or_the_settings(tiny, tmp_path):
    def with_names(names):
        tags = datasets.List(datasets.ClassLabel(names=names))
        features = datasets.Features(tokens=datasets.List(datasets.Value("string")), pos_tags=tags, ner_tags=tags)
        columns = {"tokens": [ANN["tokens"]], "pos_tags": [[0, 0, 0]], "ner_tags": [[1, 2, 0]]}
        return datasets.Dataset.from_dict(columns, features)

    settings = {"model": tiny("masked_lm"), "task": TASK}
    with_names(samples.TAGS).to_parquet(tmp_path / "a.parquet")
    for data in (
        {"data.train": with_names(samples.TAGS)},
        {"data.train": str(tmp_path / "a.parquet")},
        {"data.train": [ANN | {"tags": [1, 2, 0]}], "data.labels": samples.TAGS},
    ):
        assert tags_and_labels(settings | data) == (samples.TAGS, [[1, 2, 0]])
    assert tags_and_labels(settings | {"data.train": with_names(list("Oxyzw"))})[0] == list("Oxyzw")
    reordered = {"model": tiny(TASK), "data.train": with_names(["I-PER", "O", "B-PER"])}
    assert tags_and_labels(settings | reordered) == (samples.TAGS, [[0, 1, 2]])


def test_a_tag_that_training_never_saw_and_one_that_looks_mistaken_are_named(tiny):
    display = RecordingDisplay()
    data = {
        "data.train": [ANN, ANN | {"tags": ["O", "0", "O"]}],
        "data.eval": [ANN, ANN | {"tags": ["B-LOC", "O", "O"]}],
    }
    prepared_of({"model": tiny("masked_lm"), "task": TASK} | data, display)
    mistaken, unseen = display.warnings
    assert "The tag '0' of 1 word" in mistaken and "row 2" in mistaken
    assert "no tag B-LOC" in unseen and "row 2" in unseen


@pytest.mark.extended
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.labels": ["O", "B-PER"]}, "row 1: the label 'I-PER' is not one of the classes"),
        ({"data.train": [ANN | {"tags": [0, 1, 7]}]}, "row 1: the label '7' is not one of the classes"),
        ({"data.train": [{"input_ids": [5, 6], "labels": [0]}]}, "row 1 has 2 input_ids but 1 label"),
        ({"data.train": [{"input_ids": [5, 6], "labels": 1}]}, "row 1: labels should be a list"),
        ({"data.pack": True}, r"Leave data\.pack out"),
    ],
)
def test_a_mistake_is_refused(tiny, changes, message):
    with pytest.raises(ConfigError, match=message):
        job_of({"model": tiny(TASK), "task": TASK, "data.train": [ANN]} | changes)


def test_each_tag_is_shown_at_its_words_first_piece(word_pieces, tmp_path):
    (tmp_path / "a.conll").write_text(conll(sentences=[ANN]))
    shown = describe_data({"model": word_pieces, "task": TASK, "data.train": str(tmp_path / "a.conll")}, show=1)
    assert shown.endswith("[CLS] a⟦B-PER⟧nn l⟦I-PER⟧ee l⟦O⟧eft [SEP]")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_published_tagger_gives_the_tags_of_a_plain_loop_and_the_scores_of_seqeval(tmp_path):
    name, path = "dslim/bert-base-NER", DATA / "wnut17/emerging.dev.conll"
    seqeval = pytest.importorskip("seqeval.metrics")
    if not path.exists() or not try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip(f"needs {path}, and {name} in the cache")
    types = ("MISC", "person", "corporation", "location")
    names = ["O", *(f"{prefix}-{entity_type}" for entity_type in types for prefix in "BI")]
    result = evaluate(
        {"model": name, "task": TASK, "data.eval": str(path), "data.labels": names, "out": tmp_path / "a"}
    )

    model, tokenizer = load(name)
    model.config.id2label = dict(enumerate(names))
    blocks = path.read_text(encoding="utf-8").strip("\n").split("\n\n")
    words, actual = zip(*(zip(*(line.split("\t") for line in block.split("\n"))) for block in blocks))  # noqa: B905
    expected = [tag_plainly(model, tokenizer, list(sentence)) for sentence in words]
    assert answers(predictions(result)) == expected
    scores = {
        "entity_precision": seqeval.precision_score,
        "entity_recall": seqeval.recall_score,
        "f1": seqeval.f1_score,
    }
    for metric, score in scores.items():
        assert result.metrics[metric] == pytest.approx(100 * score(list(map(list, actual)), expected))
