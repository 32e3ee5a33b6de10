"""What each metric is called in a plot, and which way is better."""

from collections.abc import Iterable

_LOWER = {
    "eval_loss": "Evaluation loss",
    "loss": "Training loss",
    "ppl": "Perplexity",
    "mse": "Mean squared error",
    "total_time": "Training time (s)",
}
_HIGHER = {
    "acc": "Accuracy (%)",
    "f1": "F1 (%)",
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
}
KNOWN = (*_HIGHER, *_LOWER)
_HEADLINES = ("acc", "f1", "rouge1", "pearson", "ppl", "eval_loss", "loss")


def known_form(metric: str) -> str | None:
    """`acc` for `acc`, and for `test_acc` too."""
    return max((each for each in KNOWN if f"_{metric}".endswith(f"_{each}")), key=len, default=None)


def is_higher_better(metric: str) -> bool:
    return known_form(metric) not in _LOWER


def axis_label(metric: str) -> str:
    return (_HIGHER | _LOWER).get(metric, metric)


def headline(metrics: Iterable[str], preset: str | None = None) -> str:
    """The score by which trials with these metrics are ranked."""
    names = set(metrics)
    if preset == "glue/cola" and "mcc" in names:
        return "mcc"
    return next((each for each in _HEADLINES if each in names), "total_time")
