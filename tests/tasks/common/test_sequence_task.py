"""A decoder classifies at the last token that is not padding, so its export has to pad as it was trained."""

import json
from pathlib import Path

import pytest
import transformers

from tests import harness, reference, samples


@pytest.mark.parametrize(
    ("kind", "config", "tokenizer_config"),
    [
        ("llama", {"pad_token_id": None}, {}),
        ("llama", {"pad_token_id": -1}, {"pad_token": None}),
        ("gpt2", {"pad_token_id": 100}, {"padding_side": "left"}),
    ],
    ids=["no pad id", "no valid pad id and no pad token", "an ordinary token and left padding"],
)
def test_the_export_gives_the_runs_scores_at_any_batch_size(kind, config, tokenizer_config, tmp_path):
    model = samples.save_model(tmp_path / "model", "classification", kind)
    for name, changes in (("config.json", config), ("tokenizer_config.json", tokenizer_config)):
        path = Path(model, name)
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    result = harness.run(samples.settings(tmp_path, model, "classification", steps=1))

    lines = harness.predictions(result)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.path / "model")
    exported = reference.AUTO["classification"].from_pretrained(result.path / "model")
    for size in (1, len(lines)):
        texts = [[line[role] for line in lines[:size]] for role in ("text", "text_pair")]
        scores = exported(**tokenizer(*texts, padding=True, return_tensors="pt")).logits.softmax(1).amax(1)
        assert scores.tolist() == pytest.approx([line["probability"] for line in lines[:size]], abs=harness.TOLERANCE)
