"""Showing what a run has changed in one generated answer."""

from raypipe.console.marked_text import TextSpan, format_spans, shorten_spans
from raypipe.results.predictions import read_first_prediction
from raypipe.results.tables import Result


def format_answers(result: Result) -> list[str]:
    """Return the first evaluation row's prompt, its answers before and after training, and its target.

    There are no lines unless the run has generated text both at its start and later.
    """
    if result.evals.empty or result.evals["step"].max() == 0:
        return []
    set_name = result.evals["set"].iloc[0]
    exported_step = int(result.metrics.get("best_step", result.evals["step"].max()))
    before, after = (read_first_prediction(result.path, step, set_name) for step in (0, exported_step))
    if before is None or after is None or "target" not in after:
        return []
    texts = {
        "Prompt": after["input"],
        "Answer before training": before["prediction"],
        "Answer after training": after["prediction"],
        "Answer in the data": after["target"],
    }
    return [f"{title}:\n{format_spans(shorten_spans([TextSpan(text.strip())]))}" for title, text in texts.items()]
