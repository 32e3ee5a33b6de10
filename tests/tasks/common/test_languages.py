"""Multilingual translation models get the codes of the chosen languages, in training, generating and the export."""

import functools
import json
import string

import pytest
import transformers

from raypipe.errors import ConfigError
from raypipe.results.run_folder import RunFolder
from tests import harness, reference, samples, shrink
from tests.harness import config_of, job_of

PIECES = ["<s>", "<pad>", "</s>", "<unk>", "▁", ".", *string.ascii_lowercase]
# Each family's model type, and its codes for German and French.
FAMILIES = {
    "nllb": ("m2m_100", "deu_Latn", "fra_Latn"),
    "mbart50": ("mbart", "de_DE", "fr_XX"),
    "mbart": ("mbart", "de_DE", "fr_XX"),
}


def make_tokenizer(family):
    if family == "nllb":
        return transformers.NllbTokenizer(vocab={piece: index for index, piece in enumerate(PIECES)})
    tokenizer_class = transformers.MBart50Tokenizer if family == "mbart50" else transformers.MBartTokenizer
    return tokenizer_class(vocab=[(piece, -1.0) for piece in [*PIECES, "en_XX", "de_DE", "fr_XX"]])


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """From a family to the folder of a tiny model. As on the hub, its tokenizer is saved with no language."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        model_type = FAMILIES[family][0]
        model_class = reference.AUTO["seq2seq"]._model_mapping[transformers.CONFIG_MAPPING[model_type]]
        ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
        next(shrink.tiny_models(model_class, model_type, **ids)).save_pretrained(folder)
        make_tokenizer(family).save_pretrained(folder)
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"src_lang": None, "tgt_lang": None}))
        return str(folder)

    return save


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_languages_reach_training_generating_and_the_export(family, model_of, tmp_path):
    _, german, french = FAMILIES[family]
    settings = samples.settings(tmp_path, model_of(family), "seq2seq", steps=2, generate={"max_new_tokens": 4})
    result = harness.run(settings | {"data.source_lang": german, "data.target_lang": french})

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_of(family), src_lang=german, tgt_lang=french)
    rows = [dict(tokenizer(row["source"], text_target=row["target"])) for row in samples.records("seq2seq", 31)]
    french_id = tokenizer.convert_tokens_to_ids(french)
    assert french_id in rows[0]["labels"]
    harness.assert_matches(result, reference.train(settings, rows))

    exported_tokenizer = transformers.AutoTokenizer.from_pretrained(result.path / "model")
    assert exported_tokenizer("a", text_target="b") == tokenizer("a", text_target="b")
    model = reference.AUTO["seq2seq"].from_pretrained(result.path / "model")
    for line in harness.predictions(result)[:3]:
        (tokens,) = model.generate(**exported_tokenizer(line["input"], return_tensors="pt"), max_new_tokens=4).tolist()
        assert tokens[0 if family == "mbart" else 1] == french_id
        assert line["tokens"] == tokens[1:]

    trained_on = job_of(settings | {"model": str(result.path / "model")}).train
    assert trained_on.take("labels", [0])[0].tolist() == rows[0]["labels"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "Set data.source_lang and data.target_lang"),
        ({"data.source_lang": "deu_Latn"}, "Set data.target_lang, to a code such as"),
        ({"data.target_lang": "fra_Latn"}, "Set data.source_lang, to a code such as"),
        ({"data.target_lang": "fr"}, "fr is not a language.*fra_Latn"),
        ({"data.target_lang": "fra_Latn", "generate.forced_bos_token_id": 5}, "not the code of the target language"),
    ],
)
def test_a_missing_or_mistaken_language_is_refused(changes, message, model_of, tmp_path):
    with pytest.raises(ConfigError, match=message):
        job_of(samples.settings(tmp_path, model_of("nllb"), "seq2seq") | changes)


def test_a_model_without_language_codes_refuses_a_language(tiny, tmp_path):
    with pytest.raises(ConfigError, match=r"no tokenizer with language codes.*data\.prefix"):
        job_of(samples.settings(tmp_path, tiny("seq2seq"), "seq2seq") | {"data.target_lang": "fra_Latn"})


def test_tokenized_rows_need_no_language(model_of):
    rows = [{"input_ids": [7, 8, 2], "labels": [9, 2]}]
    assert len(job_of({"model": model_of("nllb"), "task": "seq2seq", "data.train": rows}).train) == 1


def test_denoising_marks_its_text_with_the_source_language(model_of, tmp_path):
    task = job_of(samples.settings(tmp_path, model_of("mbart"), "denoising") | {"data.source_lang": "de_DE"}).task
    assert make_tokenizer("mbart").convert_ids_to_tokens(task.suffix_ids) == ["</s>", "de_DE"]


def test_only_a_run_that_was_stored_without_languages_may_be_given_others(model_of, tmp_path):
    settings = samples.settings(tmp_path, model_of("nllb"), "seq2seq", steps=1, generate=False)
    settings |= {"data.source_lang": "deu_Latn", "data.target_lang": "fra_Latn"}
    path = harness.run(settings).path
    config, _ = config_of(settings | {"data.target_lang": "spa_Latn"})
    with RunFolder(path) as folder:
        with pytest.raises(ConfigError, match=r"its data\.target_lang is fra_Latn"):
            folder.check_settings(config)
        del folder.record["config"]["data"]["source_lang"], folder.record["config"]["data"]["target_lang"]
        folder.check_settings(config)
