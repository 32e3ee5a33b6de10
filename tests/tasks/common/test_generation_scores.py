"""Scoring generated text by the metrics of a preset."""

import numpy as np

from raypipe.config import load_config
from raypipe.data.examples import Example, ExampleTable, write_examples
from raypipe.tasks.base import EvalOutput
from raypipe.tasks.common.generation_scores import score_generations
from tests import samples


def test_generated_text_that_is_no_class_name_counts_as_wrong(tmp_path):
    targets = ["equivalent", "equivalent", "not_equivalent", "not_equivalent"]
    predictions = ["equivalent", "maybe", "maybe", "not_equivalent"]
    tokenizer = samples.tokenizer("t5")
    examples = []
    results = EvalOutput()
    for index, target in enumerate(targets):
        metadata = {"input": "", "references": [target]}
        examples.append(Example(columns={}, length=1, target_count=1, token_count=1, label_count=1, metadata=metadata))
        results.generated[index] = np.array(tokenizer(predictions[index]).input_ids)
    write_examples(tmp_path / "examples", {}, examples)
    table = ExampleTable.open(tmp_path / "examples")
    config = load_config({"model": "-", "task": "seq2seq", "data.preset": "glue/mrpc"}, required_data=None)

    scores = score_generations(config, table, results, tokenizer, prompts=[], targets=[])
    assert scores.metrics == {"acc": 50, "f1": 50, "mcc": 0}  # Each cell of the confusion matrix holds one row.
