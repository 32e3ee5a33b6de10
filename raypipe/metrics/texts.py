"""The metrics of generated text: ROUGE from `rouge-score`, with stemming, and BLEU from `sacrebleu`."""

import re
import statistics
from collections.abc import Sequence

_ROUGE_TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_SENTENCE_END = re.compile(r"(?<=[.!?\u3002])\s+")
_CJK_CHARACTERS = "\u3040-\u30ff\u3400-\u9fff"
"""The ranges of Chinese and Japanese, which are written without spaces. Each character counts as a word."""
_ASCII_PUNCTUATION = r"!-/:-@\[-`{-~"
_WORD = re.compile(rf"[{_CJK_CHARACTERS}]|[^\s{_CJK_CHARACTERS}{_ASCII_PUNCTUATION}]+")
_SCRIPT_SAMPLE_SIZE = 1000
"""How many references are read to tell which script they are written in."""


class _AnyScriptTokenizer:
    """A replacement for ROUGE's default tokenizer, which drops every letter that is not ASCII."""

    def tokenize(self, text: str) -> list[str]:
        """Return the words of `text` in lower case."""
        return _WORD.findall(text.lower())


def compute_text_metrics(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Return the mean F-measure of four kinds of ROUGE, corpus `bleu`, and exact match (`em`) apart from spacing."""
    # These two are slow to import.
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics import BLEU

    letters = "".join(filter(str.isalpha, "".join(references[:_SCRIPT_SAMPLE_SIZE])))
    is_mostly_ascii = 2 * len(letters.encode("ascii", "ignore")) >= len(letters)
    rouge_tokenizer = None
    bleu_tokenizer = None
    if not is_mostly_ascii:
        rouge_tokenizer = _AnyScriptTokenizer()
        if re.search(f"[{_CJK_CHARACTERS}]", letters):
            bleu_tokenizer = "zh"

    scorer = RougeScorer(_ROUGE_TYPES, use_stemmer=True, tokenizer=rouge_tokenizer)
    rouge_scores = []
    exact_matches = []
    for reference, prediction in zip(references, predictions, strict=True):
        # rougeLsum expects one sentence on each line.
        rouge_scores.append(scorer.score(_SENTENCE_END.sub("\n", reference), _SENTENCE_END.sub("\n", prediction)))
        exact_matches.append(reference.split() == prediction.split())

    metrics = {}
    for name in _ROUGE_TYPES:
        metrics[name] = 100 * statistics.fmean(scores[name].fmeasure for scores in rouge_scores)
    metrics["bleu"] = BLEU(force=True, tokenize=bleu_tokenizer).corpus_score(predictions, [references]).score
    metrics["em"] = 100 * statistics.fmean(exact_matches)
    return metrics
