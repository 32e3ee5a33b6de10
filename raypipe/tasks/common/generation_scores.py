"""Scoring the text that a model has generated, for `causal_lm` and `seq2seq`."""

import math
from collections.abc import Sequence
from typing import Any

from raypipe.config import Config
from raypipe.data.examples import Array, ExampleTable
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.preset_rows import UNANSWERABLE
from raypipe.data.presets import PRESETS, Preset
from raypipe.metrics.answers import compute_answer_metrics
from raypipe.metrics.labels import NO_CLASS, compute_class_metrics, compute_group_match, compute_regression_metrics
from raypipe.metrics.texts import compute_text_metrics
from raypipe.tasks.base import EvalOutput, Scores

_NOT_A_NUMBER = -1.0
"""What generated text counts as if it should be a number and is none, as in T5's own evaluation."""


def score_generations(
    config: Config,
    examples: ExampleTable,
    eval_output: EvalOutput,
    tokenizer: Any,
    *,
    prompts: Sequence[Array],
    targets: Sequence[Array],
) -> Scores:
    """Return the metrics of `eval_output.generated`, and a line of predictions for each example.

    An example's input and reference texts come from its metadata. One that has no metadata, such as a row that the user
    tokenized, gets them by decoding its token ids in `prompts` and `targets`.
    """
    metadata_list = []
    predictions = []
    lines = []
    for index, metadata in enumerate(examples.read_metadata()):
        if "references" not in (metadata or {}):
            metadata = {"input": _decode(prompts[index], tokenizer), "references": [_decode(targets[index], tokenizer)]}
        generated = eval_output.generated[index]
        prediction = _decode(generated, tokenizer)
        line = {key: metadata[key] for key in ("where", "input") if key in metadata}
        line |= {"target": metadata["references"][0], "prediction": prediction, "tokens": generated.tolist()}
        metadata_list.append(metadata)
        predictions.append(prediction)
        lines.append(line)
    preset = PRESETS.get(config.data.preset or "", Preset(config.task))
    return Scores(_compute_metrics(preset, predictions, metadata_list), {".jsonl": lines})


def _decode(tokens: Array, tokenizer: Any) -> str:
    """Return the tokens as text or, if there is no tokenizer, as their ids with spaces between them."""
    ids = tokens[tokens != IGNORE_INDEX].tolist()
    if tokenizer is None:
        return " ".join(map(str, ids))
    return tokenizer.decode(ids, skip_special_tokens=True).strip()


def _compute_metrics(preset: Preset, predictions: list[str], metadata_list: list[Any]) -> dict[str, float]:
    """Use the metrics of the benchmark that a preset has cast as text, and otherwise ROUGE and BLEU."""
    if preset.task == "question_answering" or preset.subset == "record":
        return _score_answers(predictions, metadata_list)
    if preset.task == "regression":
        return compute_regression_metrics(
            list(map(_parse_number, predictions)), [metadata["label"] for metadata in metadata_list]
        )
    if preset.task == "classification":
        return _score_class_names(predictions, metadata_list, preset.labels)
    references = [metadata["references"][0] for metadata in metadata_list]
    if not any(references):
        return {}
    return compute_text_metrics(predictions, references)


def _score_answers(predictions: list[str], metadata_list: list[Any]) -> dict[str, float]:
    """Compute SQuAD's metrics, with the word for "unanswerable" standing for no answer."""
    answers = []
    references = []
    for prediction, metadata in zip(predictions, metadata_list, strict=True):
        answers.append("" if prediction == UNANSWERABLE else prediction)
        references.append([] if metadata["references"] == [UNANSWERABLE] else metadata["references"])
    return compute_answer_metrics(answers, references)


def _score_class_names(
    predictions: list[str], metadata_list: list[Any], class_names: Sequence[str]
) -> dict[str, float]:
    """Compute classification metrics. A prediction that is no class name counts as wrong."""
    predicted = []
    labels = []
    for prediction, metadata in zip(predictions, metadata_list, strict=True):
        predicted.append(class_names.index(prediction) if prediction in class_names else NO_CLASS)
        labels.append(class_names.index(metadata["references"][0]))
    metrics = compute_class_metrics(predicted, labels, len(class_names))
    if "group" in metadata_list[0]:
        metrics["em"] = compute_group_match(predicted, labels, [metadata["group"] for metadata in metadata_list])
    return metrics


def _parse_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        return _NOT_A_NUMBER
    return number if math.isfinite(number) else _NOT_A_NUMBER
