"""The settings that say how a file is read reach the reader, and no cache outlives a change to them."""

from tests import samples
from tests.harness import job_of


def test_plain_text_is_read_in_the_given_encoding(tiny, tmp_path):
    content = "Un café, s'il vous plaît.".encode("cp1252")
    path = tmp_path / "book.txt"
    path.write_bytes(content)
    settings = {"model": tiny("causal_lm"), "task": "causal_lm", "data.train": path}
    for encoding in ("cp1252", "cp1251"):
        examples = job_of(settings | {"data.encoding": encoding}).train
        input_ids = examples.read_example(0, ["input_ids"])["input_ids"]
        assert samples.tokenizer("gpt2").decode(input_ids) == content.decode(encoding)
