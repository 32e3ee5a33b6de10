"""A user's own task, with a dict of labels and rows of uneven length."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import raypipe
from tests import samples
from tests.harness import assert_same_weights, job_of, run


class Vowels(raypipe.Task):
    model_class = transformers.AutoModelForTokenClassification

    def encode(self, row, tokenizer):
        inputs = tokenizer(row["text"])
        tags = [int(tokenizer.decode(each)[-1] in "aeiou") for each in inputs["input_ids"]]
        return inputs, {"tags": tags, "weight": 1 + len(row["text"]) % 3 / 2}

    def count(self, labels):
        return len(labels["tags"])

    def loss(self, output, labels):
        losses = F.cross_entropy(output.logits.transpose(1, 2), labels["tags"], reduction="none")
        return (losses * labels["weight"][:, None]).sum()

    def predict(self, output):
        return output.logits.argmax(-1)

    def metrics(self, predictions, labels):
        pairs = zip(predictions, labels, strict=True)
        return {"right": sum((guess[: len(each["tags"])] == each["tags"]).sum() for guess, each in pairs)}


@pytest.fixture
def settings(tiny, tmp_path):
    made = samples.settings(tmp_path, tiny("masked_lm"), "masked_lm", **{"data.labels": ["other", "vowel"]})
    return made | {"task": Vowels()}


def test_it_gives_the_plain_loop_and_its_own_metrics(settings, tmp_path):
    start, result = run(settings | {"steps": 0, "out": tmp_path / "start"}), run(settings)
    model, task = Vowels.model_class.from_pretrained(start.path / "model"), Vowels()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def passes(rows):
        for inputs, labels in (task.encode(row, samples.tokenizer("bert")) for row in rows):
            output = model(**{name: torch.tensor([each]) for name, each in inputs.items()})
            tags = torch.tensor(labels["tags"])
            loss = F.cross_entropy(output.logits[0], tags, reduction="sum") * labels["weight"]
            yield torch.stack([loss, torch.tensor(len(tags)), (output.logits[0].argmax(-1) == tags).sum()])

    for at in range(0, 31, 10):
        total, count, _ = sum(passes(samples.records("masked_lm", 31)[at : at + 10]))
        (total / count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(result.path / "model", model.state_dict())
    total, count, right = sum(passes(samples.records("masked_lm", 13, 1))).tolist()
    assert (result.metrics["eval_loss"], result.metrics["right"]) == (pytest.approx(total / count, rel=1e-5), right)
    assert model.config.id2label == {0: "other", 1: "vowel"}


def test_a_failure_in_encode_names_the_row(settings):
    with pytest.raises(raypipe.ConfigError, match=r"row 2: Vowels\.encode failed: KeyError: 'text'"):
        job_of(settings | {"data.train": [{"text": "so"}, {"body": "so"}]})
