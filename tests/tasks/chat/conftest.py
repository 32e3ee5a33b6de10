import itertools

import pytest

from tests import zoo
from tests.harness import prepared_of


@pytest.fixture
def chat_settings(tiny, tmp_path):
    """From rows, a template's source and `data` settings to the settings of a tiny Llama with room for long chats."""
    numbers = itertools.count()

    def make(rows, template=None, **data):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        data = {"train": zoo.write_rows(folder / "rows.jsonl", rows), "shuffle": False} | data
        if template is not None:
            (folder / "template.jinja").write_text(template, encoding="utf-8")
            data["chat_template"] = str(folder / "template.jinja")
        model = tiny("causal_lm", "llama", max_position_embeddings=1 << 15, eos_token_id=2)
        return {"model": model, "task": "causal_lm", "data": data, "out": str(folder / "run")}

    return make


@pytest.fixture
def marked(chat_settings):
    """From the same to the text of each example, with its labels between « and »."""

    def prepare(rows, template=None, **data):
        prepared = prepared_of(chat_settings(rows, template, **data))
        examples = prepared.workload.train
        texts = []
        for index in range(len(examples)):
            columns = examples.read_example(index, ["input_ids", "labels"])
            pairs = zip(columns["input_ids"], columns.get("labels", columns["input_ids"]), strict=True)
            text = ""
            for is_learnt, run in itertools.groupby(pairs, key=lambda pair: pair[1] != -100):
                decoded = prepared.processor.decode([label if is_learnt else token for token, label in run])
                text += f"«{decoded}»" if is_learnt else decoded
            texts.append(text)
        return texts

    return prepare
