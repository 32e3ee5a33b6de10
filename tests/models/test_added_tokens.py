"""`data.add_tokens` trains as a plain loop does on a model that transformers has resized, and with peft's rows."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from raypipe import ConfigError
from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.ops import cross_entropy
from tests import reference, zoo
from tests.engine.test_adapters import LORA, assert_follows_peft
from tests.harness import (
    TOLERANCE,
    assert_matches,
    assert_same_weights,
    evaluate_run,
    export_run,
    job_of,
    run,
    weights,
)
from tests.splitting import Case

OLD = zoo.VOCABULARY
TOKENS = ["<|note|>", "<end>", "<|call|>", "<|note|>"]
"""Two new tokens, one of them twice, and one that the tokenizer has."""
ADAMW = {"name": "adamw", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}


@pytest.fixture
def rows():
    return [{"input_ids": [OLD, *row["input_ids"], OLD + 1, zoo.END, 7]} for row in zoo.ragged_rows(20, longest=9)]


def with_tokens(settings, tokens=TOKENS):
    return settings | {"data": settings["data"] | {"add_tokens": tokens}}


def resize(model, size=OLD + 2):
    """Grow the vocabulary with transformers, and start the new tokens from the mean of the old."""
    model.resize_token_embeddings(size, mean_resizing=False)
    for weight in model.parameters():
        if len(weight) == size:
            weight.data[OLD:] = weight.data[:OLD].mean(0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["phi", "gpt2", "llama"])
def test_the_vocabulary_grows_and_is_trained_and_exported(settings_for, saved, rows, name):
    settings = with_tokens(settings_for(saved(name, with_tokenizer=True), rows, steps=3))
    result = run(settings)
    assert_matches(result, reference.train(settings, rows, prepare=resize))
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.path / "model")
    assert len(tokenizer) == OLD + 2
    assert tokenizer("<|call|><end><|note|>")["input_ids"] == [OLD + 1, zoo.END, OLD]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("name", "alg"),
    [
        ("gemma2", "zero_bubble"),
        ("llama", "1f1b"),
        ("gpt2", "ddp"),
        ("gpt2", "interleaved"),
        ("phi", "gpipe"),
        ("bert", "1f1b"),
    ],
)
def test_under_lora_only_those_rows_are_trained_as_peft_trains_them(settings_for, saved, rows, monkeypatch, name, alg):
    monkeypatch.setitem(cross_entropy.CHUNK_ELEMENTS, "cpu", 10 * OLD)
    settings = settings_for(saved(name, with_tokenizer=True), rows, steps=3, alg=alg, lora=LORA, optimizer=ADAMW)
    result, model = assert_follows_peft(with_tokens(settings), rows, resize)
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())

    checkpoint = {}
    for path in result.path.glob("checkpoints/*/*.safetensors"):
        checkpoint |= load_file(path)
    assert max(len(tensor) for tensor in checkpoint.values() if tensor.ndim) < OLD
    before = weights(settings["model"])
    for key, weight in weights(result.path / "model").items():
        if weight.ndim == 2 and len(weight) == OLD + 2:
            assert torch.equal(weight[1:OLD], before[key][1:])
            assert not torch.equal(weight[zoo.END], before[key][zoo.END])


@pytest.mark.extended
@pytest.mark.parametrize(("task", "model_type"), [("wrapped", "gemma4"), ("seq2seq", "bart"), ("seq2seq", "t5")])
def test_models_with_several_embeddings_grow_them_all(settings_for, tmp_path, task, model_type):
    case = Case.build(task, model_type, tmp_path)
    zoo.tokenizer().save_pretrained(tmp_path / "model")
    rows = zoo.task_rows(case.task, 20, longest=9)
    for row in rows:
        for ids in row.values():
            ids[:0] = [OLD, OLD + 1]
    # At a higher rate, the tiny Gemma 4 in the plain loop disagrees with itself when its batch is divided.
    settings = settings_for(tmp_path / "model", rows, optimizer={"lr": 0.02}, task=case.task, steps=2, lora=LORA)
    result, model = assert_follows_peft(with_tokens(settings), rows, resize)
    assert_same_weights(result.path / "model", model.merge_and_unload().state_dict())


def test_spare_rows_are_used_and_a_frozen_embedding_trains_just_them(settings_for, rows, tmp_path):
    model = zoo.build("llama", vocab_size=OLD + 20)
    model.save_pretrained(tmp_path / "model")
    zoo.tokenizer().save_pretrained(tmp_path / "model")
    settings = settings_for(tmp_path / "model", rows, steps=3, freeze="*")
    settings = with_tokens(settings, ["<|note|>", "<|call|>"])

    def train_two_rows(model):
        model.requires_grad_(False)
        is_new = torch.isin(torch.arange(OLD + 20), torch.tensor([OLD, OLD + 1]))[:, None]
        for weight in (model.model.embed_tokens.weight, model.lm_head.weight):
            weight.data[OLD : OLD + 2] = weight.data[:OLD].mean(0)
            weight.requires_grad_().register_hook(lambda grad: grad * is_new)

    assert_matches(run(settings), reference.train(settings, rows, prepare=train_two_rows))


@pytest.mark.extended
def test_a_run_with_added_tokens_resumes_and_is_evaluated_and_exported(settings_for, saved, rows, tmp_path):
    folder = saved("llama", with_tokenizer=True)
    settings = with_tokens(settings_for(folder, rows, rows, steps=4, lora=LORA, optimizer=ADAMW))
    unbroken = run(settings | {"out": str(tmp_path / "unbroken")})
    run(settings | {"steps": 2})
    resumed = run(settings | {"stages": 3})
    assert_same_weights(resumed.path / "model", weights(unbroken.path / "model"))
    assert_same_weights(export_run(resumed.path, tmp_path / "export"), weights(unbroken.path / "model"))

    expected_loss = reference.evaluation_loss(
        peft.AutoPeftModelForCausalLM.from_pretrained(resumed.path / "adapter"), rows
    )
    assert evaluate_run(resumed.path).metrics["eval_loss"] == pytest.approx(expected_loss, rel=TOLERANCE)


@pytest.mark.extended
def test_generation_reads_the_trained_rows(settings_for, saved):
    rows = [{"input_ids": [5, 6, OLD, OLD + 1], "labels": [-100, -100, OLD, OLD + 1]}] * 10
    optimizer = ADAMW | {"lr": 0.1, "clip": None}
    settings = settings_for(saved("llama", with_tokenizer=True), rows, rows[:2], optimizer, steps=10, lora=LORA)
    result = run(with_tokens(settings) | {"generate": {"max_new_tokens": 2}}, LocalPipeline())
    assert '"prediction": "<|note|><|call|>"' in (result.path / "predictions/step-10/eval.jsonl").read_text()


@pytest.mark.parametrize(
    ("with_tokenizer", "tokens", "changes", "message"),
    [
        (False, TOKENS, {}, "has no tokenizer that loads"),
        (True, [" "], {}, "only white space"),
        (True, TOKENS, {"lora": {"targets": ["embed_tokens"]}}, "Take it out of lora.targets"),
    ],
)
def test_tokens_that_cannot_be_added_are_refused(settings_for, saved, rows, with_tokenizer, tokens, changes, message):
    with pytest.raises(ConfigError, match=message):
        job_of(with_tokens(settings_for(saved("llama", with_tokenizer), rows, **changes), tokens))
