"""Every export has a model card that the hub's own reader takes, with nothing private in it."""

import re
from dataclasses import replace

import yaml
from huggingface_hub import ModelCard as HubCard

from raypipe.checkpoint.model_card import ModelCard
from raypipe.config import load_config
from raypipe.results.tables import RunTables
from tests.harness import export_run, run


def settings_in(text):
    return yaml.safe_load(re.search(r"(`{3,})yaml\n(.*?)\n\1\n", text, re.DOTALL)[2])


def test_the_model_the_adapter_and_a_later_export_have_cards(settings_for, rows, tmp_path):
    settings = settings_for("llama", rows, rows, lora={"r": 2})
    result = run(settings)
    model, adapter = (HubCard.load(result.path / name / "README.md") for name in ("model", "adapter"))
    assert (model.data.library_name, adapter.data.library_name) == ("transformers", "peft")
    assert (export_run(result.path, tmp_path / "later") / "README.md").read_text() == model.content
    for card in (model, adapter):
        assert f"| `eval` | `ppl` | {result.metrics['ppl']:.5g} |" in card.text
        assert str(tmp_path.parent) not in card.content and card.data.base_model is None
        shown = settings_in(card.text)
        assert (shown["lora"]["r"], shown["optimizer"]["lr"], shown["data"]["train"]) == (2, 0.5, "train.jsonl")


def test_a_hub_id_is_the_base_model_and_a_users_text_stays_text():
    prefix = "```\n# <b>Title</b>\n---\n"
    data = {"train": {"s3://key:secret@bucket/a.csv?token=secret": 2}, "prefix": prefix}
    card = ModelCard(load_config({"model": "owner/name", "task": "seq2seq", "data": data}), RunTables(None), 3)
    text = card.render("owner/name", is_adapter=False)
    assert HubCard(text).data.base_model == "owner/name" and "secret" not in text and "not evaluated" in text
    assert settings_in(text)["data"] == {"train": [{"a.csv": 2}], "prefix": prefix}
    assert "`` a`b ``, fine-tuned" in replace(card, step=4).render("/models/a`b", is_adapter=False)
