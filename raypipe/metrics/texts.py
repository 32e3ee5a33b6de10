"""Scores of generated text: ROUGE from `rouge-score`, with stemming, and BLEU from `sacrebleu`."""

import re
import statistics
from collections.abc import Sequence

_ROUGES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_SENTENCE_END = re.compile(r"(?<=[.!?\u3002])\s+")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character counts as a word


class _AnyScript:
    """ROUGE's own tokenizer drops every letter that is not ASCII."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}!-/:-@\[-`{{-~]+", text.lower())


def text_scores(guesses: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer  # these two are slow to import
    from sacrebleu.metrics import BLEU

    letters = "".join(filter(str.isalpha, "".join(references[:1000])))
    is_latin = 2 * len(letters.encode("ascii", "ignore")) >= len(letters)
    scorer = RougeScorer(_ROUGES, use_stemmer=True, tokenizer=None if is_latin else _AnyScript())
    pairs = list(zip(references, guesses, strict=True))
    marks = [scorer.score(*(_SENTENCE_END.sub("\n", text) for text in pair)) for pair in pairs]
    splitting = "zh" if not is_latin and re.search(f"[{_UNSPACED}]", letters) else None
    return {name: 100 * statistics.fmean(each[name].fmeasure for each in marks) for name in _ROUGES} | {
        "bleu": BLEU(force=True, tokenize=splitting).corpus_score(guesses, [references]).score,
        "em": 100 * statistics.fmean(truth.split() == guess.split() for truth, guess in pairs),
    }
