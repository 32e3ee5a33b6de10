"""A long text is shortened before it is tokenized, and its example stays what the whole text gives."""

import numpy as np
import pytest

from raypipe.data.long_texts import shorten_text, shorten_texts
from tests import samples, zoo
from tests.harness import job_of

LONG = zoo.TEXT[:20_000]


class Measured:
    """A tokenizer that notes the longest text that it is given."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.longest = 0

    def __call__(self, texts, **options):
        self.longest = max(self.longest, *map(len, [texts] if isinstance(texts, str) else texts))
        return self.tokenizer(texts, **options)


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("prefix_space", [False, True])
def test_the_kept_tokens_and_the_count_are_those_of_the_whole_text(prefix_space, side):
    tokenizer = zoo.tokenizer(prefix_space)
    rng = np.random.default_rng([prefix_space, len(side)])
    text = zoo.TEXT[rng.integers(1000) :][: rng.integers(70_000, 90_000)]
    limit = int(rng.integers(1, 600))
    whole = ids_of(tokenizer, text)
    part, omitted = shorten_text(text, tokenizer, limit, side)
    kept = ids_of(tokenizer, part)
    assert len(part) < len(text)
    assert len(kept) + omitted == len(whole)
    assert (kept[:limit] == whole[:limit]) if side == "right" else (kept[-limit:] == whole[-limit:])


@pytest.mark.parametrize("text", [zoo.TEXT[:300_000], "x" * 300_000], ids=["words", "one word"])
def test_the_tokenizer_never_sees_much_more_than_is_kept(text):
    tokenizer = Measured(samples.tokenizer("gpt2"))
    assert shorten_text(text, tokenizer, 512).omitted_tokens
    assert tokenizer.longest < 70_000


@pytest.mark.parametrize("length", [9000, 9001])
def test_the_end_of_one_long_word_depends_on_its_start(length):
    tokenizer = zoo.tokenizer()
    text = "*" * length
    assert len(ids_of(tokenizer, "**")) == 1
    assert ids_of(tokenizer, shorten_text(text, tokenizer, 9, "left").text)[-9:] == ids_of(tokenizer, text)[-9:]


def test_a_start_that_gives_no_tokens_is_read_past():
    tokenizer = zoo.tokenizer(prefix_space=True)  # it drops the characters that it does not know
    text = "\u4e00" * 70_000 + zoo.TEXT[:200_000]
    part, omitted = shorten_text(text, tokenizer, 50)
    assert omitted
    assert ids_of(tokenizer, part)[:50] == ids_of(tokenizer, text)[:50]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("lengths", [(20_000, 5000), (5000, 20_000), (5000, 5000), (20, 5000)])
def test_a_pair_is_truncated_as_the_whole_pair_is(lengths, side):
    tokenizer = zoo.tokenizer()
    tokenizer.truncation_side = side
    # The shorter text has more tokens in each character, so cutting both alike would make it the longer one.
    texts = [zoo.TEXT[:length] if length > 5000 else zoo.TEXT[:length].upper() for length in lengths]
    parts = [part.text for part in shorten_texts(texts, tokenizer, 129)]
    assert parts != texts
    assert tokenizer(*parts, truncation=True, max_length=129) == tokenizer(*texts, truncation=True, max_length=129)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("seq2seq", {"source": LONG, "target": LONG[7:]}),
        ("masked_lm", {"text": LONG}),
        ("span_corruption", {"text": LONG}),
        ("denoising", {"text": "</s>" * 2000 + LONG}),
        ("regression", {"text": LONG, "text_pair": "short", "label": 1}),
        ("question_answering", {"question": LONG, "context": "It is here.", "answer": "here"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_task_makes_the_same_example_without_the_shortcut(task, row, tiny, tmp_path, monkeypatch):
    settings = {"model": tiny(task), "task": task, "data.train": [row], "data.max_length": 33}
    settings["data.max_target_length"] = 9
    shortened = job_of(settings).train
    monkeypatch.setenv("RAYPIPE_CACHE", str(tmp_path))
    monkeypatch.setattr("raypipe.data.long_texts._MIN_CHARACTERS", 10**9)
    assert shortened.table.to_pylist() == job_of(settings).train.table.to_pylist()
    assert shortened.truncated_count == 1
