"""The metrics that raypipe knows: what each is called in a plot, which way is better, and which ranks trials."""

from collections.abc import Iterable

_LOWER_IS_BETTER = {
    "eval_loss": "Evaluation loss",
    "loss": "Training loss",
    "ppl": "Perplexity",
    "mse": "Mean squared error",
    "rejected_reward": "Reward of the rejected answers",
    "kl": "KL divergence from the reference",
    "total_time": "Training time (s)",
}
_HIGHER_IS_BETTER = {
    "acc": "Accuracy (%)",
    "f1": "F1 (%)",
    "f1_macro": "Macro F1 (%)",
    "entity_precision": "Entity precision (%)",
    "entity_recall": "Entity recall (%)",
    "rouge1": "ROUGE-1 (%)",
    "pearson": "Pearson correlation (%)",
    "em": "Exact match (%)",
    "mcc": "Matthews correlation (%)",
    "spearman": "Spearman correlation (%)",
    "rouge2": "ROUGE-2 (%)",
    "rougeL": "ROUGE-L (%)",
    "rougeLsum": "ROUGE-Lsum (%)",
    "bleu": "BLEU",
    "top5": "Top-5 accuracy (%)",
    "margin": "Reward margin",
    "chosen_reward": "Reward of the chosen answers",
}
_AXIS_LABELS = _HIGHER_IS_BETTER | _LOWER_IS_BETTER
KNOWN_METRICS = tuple(_AXIS_LABELS)
_PRIMARY_METRICS = ("acc", "f1", "rouge1", "pearson", "ppl", "eval_loss", "loss")
"""The metrics that may rank trials by default, in order of preference."""


def find_base_metric(metric: str) -> str | None:
    """Return the known metric that `metric` ends with, such as `acc` for `acc` or `test_acc`, or else None."""
    matches = [known for known in KNOWN_METRICS if metric == known or metric.endswith(f"_{known}")]
    return max(matches, key=len, default=None)


def is_higher_better(metric: str) -> bool:
    """Return whether a higher value is better. That is assumed of a metric that is not known."""
    return find_base_metric(metric) not in _LOWER_IS_BETTER


def get_axis_label(metric: str) -> str:
    """Return the metric's name in a plot, with its unit."""
    return _AXIS_LABELS.get(metric, metric)


def choose_primary_metric(metrics: Iterable[str], preset: str | None = None) -> str:
    """Return the metric by which trials that have these `metrics` are ranked, unless the user names another."""
    available = set(metrics)
    if preset == "glue/cola" and "mcc" in available:
        return "mcc"
    if "f1" in available and available & {"f1_macro", "entity_recall"}:  # Accuracy says little where most are absent.
        return "f1"
    for metric in _PRIMARY_METRICS:
        if metric in available:
            return metric
    return "total_time"
