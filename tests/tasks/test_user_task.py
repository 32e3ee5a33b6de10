"""A user's own task, with a dict of labels and rows of uneven length."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import raypipe
from tests import samples
from tests.harness import assert_same_weights, job_of, run


class Vowels(raypipe.Task):
    """Tags each token by whether it ends in a vowel, and gives each row a weight."""

    model_class = transformers.AutoModelForTokenClassification

    def encode(self, row, tokenizer):
        inputs = tokenizer(row["text"])
        tags = [int(tokenizer.decode(token)[-1] in "aeiou") for token in inputs["input_ids"]]
        return inputs, {"tags": tags, "weight": 1 + len(row["text"]) % 3 / 2}

    def count(self, labels):
        return len(labels["tags"])

    def loss(self, output, labels):
        losses = F.cross_entropy(output.logits.transpose(1, 2), labels["tags"], reduction="none")
        return (losses * labels["weight"][:, None]).sum()

    def predict(self, output):
        return output.logits.argmax(-1)

    def metrics(self, predictions, labels):
        num_correct = 0
        for prediction, row_labels in zip(predictions, labels, strict=True):
            tags = row_labels["tags"]
            num_correct += (prediction[: len(tags)] == tags).sum()
        return {"right": num_correct}


@pytest.fixture
def settings(tiny, tmp_path):
    base = samples.settings(tmp_path, tiny("masked_lm"), "masked_lm")
    return base | {"task": Vowels(), "data.labels": ["other", "vowel"]}


def run_rows_one_by_one(model, rows):
    """Return the summed loss, the number of tokens, and how many of them were tagged correctly."""
    total = 0
    num_tokens = 0
    num_correct = 0
    for row in rows:
        inputs, labels = Vowels().encode(row, samples.tokenizer("bert"))
        logits = model(**{name: torch.tensor([values]) for name, values in inputs.items()}).logits[0]
        tags = torch.tensor(labels["tags"])
        total = total + F.cross_entropy(logits, tags, reduction="sum") * labels["weight"]
        num_tokens += len(tags)
        num_correct += int((logits.argmax(-1) == tags).sum())
    return total, num_tokens, num_correct


def test_a_user_task_gives_the_plain_loop_and_its_own_metrics(settings, tmp_path):
    untrained = run(settings | {"steps": 0, "out": tmp_path / "start"})
    result = run(settings)

    model = Vowels.model_class.from_pretrained(untrained.path / "model")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rows = samples.records("masked_lm", 31)
    for start in range(0, len(rows), 10):
        total, num_tokens, _ = run_rows_one_by_one(model, rows[start : start + 10])
        (total / num_tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(result.path / "model", model.state_dict())

    total, num_tokens, num_correct = run_rows_one_by_one(model, samples.records("masked_lm", 13, seed=1))
    assert result.metrics["eval_loss"] == pytest.approx(total.item() / num_tokens, rel=1e-5)
    assert result.metrics["right"] == num_correct
    assert model.config.id2label == {0: "other", 1: "vowel"}


def test_a_failure_in_encode_names_the_row(settings):
    with pytest.raises(raypipe.ConfigError, match=r"row 2: Vowels\.encode failed: KeyError: 'text'"):
        job_of(settings | {"data.train": [{"text": "so"}, {"body": "so"}]})
