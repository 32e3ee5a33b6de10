"""`task=question_answering`: finding the span of a context that answers a question, as in SQuAD.

A long context is cut into overlapping windows, and each window with the question is one example. Scoring gathers the
windows of each question again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MODEL_FOR_QUESTION_ANSWERING_MAPPING

from raypipe.config import Config
from raypipe.console.marked_text import TextSpan
from raypipe.data.answers import QUESTION_FORMAT, find_answer_span, make_ids_unique, parse_answers
from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_number, as_text
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.long_texts import shorten_text
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError
from raypipe.metrics.answers import compute_answer_metrics, compute_best_threshold_metrics
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import EvalOutput, Scores
from raypipe.tasks.common.decoding import decode_spans
from raypipe.tasks.common.token_task import OPTIONAL_INPUTS, TOKEN_INPUTS, TokenTask, require_offsets, trim_sequence
from raypipe.tasks.hub_task import Columns, EncodeOptions, TaskInputs

_DEFAULT_MAX_LENGTH = 384
_DEFAULT_OVERLAP_TOKENS = 128
_DEFAULT_MAX_QUESTION_TOKENS = 64
_POSITION_ROLES = ("start_positions", "end_positions")


class _TokenizedQuestion(NamedTuple):
    """A question and its whole context, tokenized as a pair."""

    columns: Columns
    """The model's inputs, without an attention mask."""
    offsets: Array
    """Each token's start and end in its text, in characters."""
    question_positions: Array
    """The positions of the question's tokens."""
    context_positions: Array
    """The positions of the context's tokens."""

    def find_tokens(self, characters: tuple[int, int]) -> tuple[int, int] | None:
        """Return the positions of the first and last token that overlap a span of the context, if any does."""
        start, end = characters
        token_starts, token_ends = self.offsets[self.context_positions].T
        overlapping = self.context_positions[(token_ends > start) & (token_starts < end)]
        if not len(overlapping):
            return None
        return overlapping[0], overlapping[-1]


class QuestionAnsweringTask(TokenTask):
    """Predicts the positions of the answer's first and last token.

    In a window that does not hold the answer, both labels point at the null position, which is the CLS token's.
    """

    model_classes = MODEL_FOR_QUESTION_ANSWERING_MAPPING
    row_formats = (RowFormat.parse("input_ids", *_POSITION_ROLES, optional=OPTIONAL_INPUTS), QUESTION_FORMAT)
    columns = dict.fromkeys((*TOKEN_INPUTS, "labels"), np.int32)
    task_settings = ("doc_stride", "max_query_length", "n_best", "max_answer_length", "null_threshold")
    peft_type = "QUESTION_ANS"

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        self.model = replace(self.model, has_task_head=True)
        if self.model.config.num_labels != 2:  # The head has a start logit and an end logit.
            self.model = self.model.with_model_config(num_labels=2)

    def default_max_length(self, max_positions: int | None, is_running_text: bool) -> int | None:
        """Return 384, or the model's number of positions if that is smaller."""
        return min(max_positions or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)

    def cache_key(self) -> Any:
        """Add the settings that shape the windows."""
        return [super().cache_key(), self.config.doc_stride, self.config.max_query_length]

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield one example for a row of token ids, or one for each window of a row of text."""
        if "input_ids" in row.values:
            yield self._encode_tokenized_row(row, options.max_length)
            return
        question = as_text(row.values["question"], row.where, "question")
        context = as_text(row.values["context"], row.where, "context")
        if question.strip() and context.strip():
            yield from self._encode_windows(row, question, context, options)

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return one window, with the tokens from the answer's start to its end marked."""
        columns = examples.read_example(index, self.columns)
        input_ids, (start, end) = columns["input_ids"], columns["labels"]
        labels = np.full_like(input_ids, IGNORE_INDEX)
        labels[start : end + 1] = input_ids[start : end + 1]
        return decode_spans(input_ids, labels, tokenizer)

    def label_tensors(self, arrays: dict[str, Array]) -> dict[Any, Tensor]:
        """Return each row's start and end as `targets`, and which tokens are not padding as `is_real`."""
        is_real = arrays["attention_mask"] == 1
        return {"targets": torch.from_numpy(arrays["labels"]), "is_real": torch.from_numpy(is_real)}

    def dummy_labels(self, input_ids: Array, shape: BatchShape) -> Columns:
        """Point every start and end at position 0."""
        return {"labels": np.zeros((shape.rows, 2), np.int64)}

    def select_prediction(self, output: Any) -> Any:
        """Return the start logits and the end logits."""
        return output["start_logits"], output["end_logits"]

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return the mean of the start's and the end's cross-entropy, summed over the rows.

        Padding is masked out, or the loss would depend on how much of it there is. In evaluation, `outputs` holds the
        logits, with the shape (rows, 2, length).
        """
        logits = torch.stack(prediction, dim=1).float().masked_fill(~labels["is_real"][:, None], -torch.inf)
        total = F.cross_entropy(logits.flatten(0, 1), labels["targets"].flatten(), reduction="sum") / 2
        if loss_weight is None:
            return LossOutput(total=total, objective=None, outputs=logits)
        return LossOutput(total=total.detach(), objective=total * loss_weight)

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return SQuAD's metrics and prediction files. Tokenized rows have no text, so they get neither."""
        if not examples.has_metadata:
            return Scores({}, {})
        return _score_questions(self.config, examples.read_metadata(), eval_output.outputs)

    def _encode_tokenized_row(self, row: Row, max_length: int | None) -> Example:
        sequence = trim_sequence(self.parse_token_columns(row), max_length)
        labels: list[Any] = [as_number(row.values[role], row.where, role) for role in _POSITION_ROLES]
        for position in labels:
            if position % 1 or not 0 <= position < sequence.full_length:
                raise ConfigError(
                    f"{row.where}: start_positions and end_positions should be places from 0 to "
                    f"{sequence.full_length - 1}."
                )
        if max(labels) >= sequence.length:  # Truncation removed the answer, so point at the first real token.
            labels = [sequence.is_real.argmax()] * 2
        return Example(
            columns=sequence.columns | {"labels": np.array(labels)},
            length=sequence.length,
            target_count=1,
            token_count=sequence.num_real_tokens,
            label_count=1,
            truncated=sequence.was_truncated,
            untruncated=(sequence.full_length, 1),
        )

    def _encode_windows(self, row: Row, question: str, context: str, options: EncodeOptions) -> Iterator[Example]:
        """Yield an example for each window. Only the first one's metadata holds the question's texts."""
        tokenizer = self.require_tokenizer(options.tokenizer)
        require_offsets(tokenizer, row.where)
        answers = parse_answers(row)
        max_length = options.max_length or _DEFAULT_MAX_LENGTH
        max_question_length = self.config.max_query_length or min(_DEFAULT_MAX_QUESTION_TOKENS, max_length // 3)
        question_start, omitted_tokens = shorten_text(question.strip(), tokenizer, max_question_length)
        pair = self._tokenize_pair(question_start, context, tokenizer, row.where)
        if not len(pair.context_positions):
            return
        answer_tokens = None
        if answers:
            answer_tokens = pair.find_tokens(find_answer_span(answers[0], context, row.where))
        question_metadata = {
            "id": as_text(row.values.get("id"), row.where, "id"),
            "question": question,
            "context": context,
            "answers": [answer.text for answer in answers],
        }

        # Every window repeats the special tokens and the start of the question.
        full_length = len(pair.offsets)
        cut_positions = pair.question_positions[max_question_length:]
        shared_positions = np.setdiff1d(np.arange(full_length), np.concatenate([pair.context_positions, cut_positions]))
        windows = self._split_into_windows(pair.context_positions, max_length - len(shared_positions), max_length)

        for number, window in enumerate(windows):
            positions = np.union1d(shared_positions, window)
            columns = {name: array[positions] for name, array in pair.columns.items()}
            null_position = int(np.argmax(columns["input_ids"] == getattr(tokenizer, "cls_token_id", None)))
            if answer_tokens is not None and window[0] <= answer_tokens[0] and answer_tokens[1] <= window[-1]:
                columns["labels"] = np.searchsorted(positions, answer_tokens)
            else:
                columns["labels"] = np.array([null_position, null_position])

            metadata: dict[str, Any] = {
                "null": null_position,
                "first": int(np.searchsorted(positions, window[0])),
                "offsets": pair.offsets[window].tolist(),
            }
            if number == 0:
                metadata |= question_metadata
            yield Example(
                columns=columns,
                length=len(positions),
                target_count=1,
                token_count=len(positions),
                label_count=1,
                truncated=number == 0 and len(cut_positions) > 0,
                untruncated=(full_length + omitted_tokens, 1),
                metadata=None if options.is_training else metadata,
            )

    def _tokenize_pair(self, question: str, context: str, tokenizer: Any, where: str) -> _TokenizedQuestion:
        encoded = tokenizer(question, context, return_offsets_mapping=True, verbose=False)
        arrays = {name: np.array(encoded[name]) for name in TOKEN_INPUTS if name in encoded}
        columns = self.parse_token_columns(Row(where, arrays))
        columns.pop("attention_mask", None)
        text_numbers = np.array(encoded.sequence_ids(), float)  # A special token's None becomes NaN.
        return _TokenizedQuestion(
            columns=columns,
            offsets=np.array(encoded["offset_mapping"]),
            question_positions=np.flatnonzero(text_numbers == 0),
            context_positions=np.flatnonzero(text_numbers == 1),
        )

    def _split_into_windows(self, positions: Array, window_length: int, max_length: int) -> list[Array]:
        """Cut the context's `positions` into windows that overlap by `doc_stride` tokens."""
        if len(positions) <= window_length:
            return [positions]
        overlap = self.config.doc_stride
        if overlap is None:
            overlap = min(_DEFAULT_OVERLAP_TOKENS, max_length // 3)
        if window_length <= overlap:
            raise ConfigError(
                f"Beside a question, a row of {max_length} tokens has room for {max(window_length, 0)} of the context, "
                f"and windows overlap by {overlap}. Raise data.max_length, or lower doc_stride or max_query_length."
            )
        starts = range(0, len(positions) - overlap, window_length - overlap)
        return [positions[start : start + window_length] for start in starts]


class _AnswerSpan(NamedTuple):
    """A possible answer. An empty text means "no answer". The field names are keys in the `.nbest.json` file."""

    text: str
    start_logit: float
    end_logit: float

    def score(self) -> float:
        """Return the sum of the two logits, by which answers are ranked."""
        return self.start_logit + self.end_logit


def _score_questions(config: Config, metadata_list: list[Any], logits: Mapping[int, Array]) -> Scores:
    """Choose each question's answer from the logits of its windows, and score the answers."""
    first_windows = [index for index, metadata in enumerate(metadata_list) if "question" in metadata]
    references = [metadata_list[index]["answers"] for index in first_windows]
    may_abstain = config.data.preset == "squad_v2" or not all(references)

    answers = []
    for first, end in pairwise([*first_windows, len(metadata_list)]):
        windows = [(metadata_list[index], logits[index]) for index in range(first, end)]
        answers.append(choose_answer(config, windows, may_abstain))
    predictions, best_texts, null_odds, nbest_lists = map(list, zip(*answers, strict=True))

    metrics = compute_answer_metrics(predictions, references)
    if may_abstain:
        metrics |= compute_best_threshold_metrics(best_texts, null_odds, references)
    ids = make_ids_unique([metadata_list[index]["id"] for index in first_windows])
    files = {
        ".json": dict(zip(ids, predictions, strict=True)),
        ".nbest.json": dict(zip(ids, nbest_lists, strict=True)),
        ".null_odds.json": dict(zip(ids, null_odds, strict=True)),
    }
    return Scores(metrics, files)


class ChosenAnswer(NamedTuple):
    """What the model answers to one question."""

    text: str
    """Empty if it abstains."""
    best_text: str
    """The best span, even if it abstains."""
    null_odds: float
    """By how much "no answer" outscores that span."""
    nbest: list[dict[str, Any]]


def choose_answer(config: Config, windows: Sequence[tuple[Any, Array]], may_abstain: bool) -> ChosenAnswer:
    """Return the answer to a question, given the metadata and the logits of each of its windows."""
    spans = []
    null_spans = []
    for metadata, logits in windows:
        spans += _find_best_spans(config, windows[0][0]["context"], metadata, logits)
        start_logit, end_logit = logits[:, metadata["null"]].tolist()
        null_spans.append(_AnswerSpan("", start_logit, end_logit))
    nbest = _rank_spans(spans)[: config.n_best] or [_AnswerSpan("", start_logit=-1e9, end_logit=0.0)]
    best = nbest[0]
    # The window that is surest of having an answer speaks for the question.
    null_span = min(null_spans, key=_AnswerSpan.score)
    odds = null_span.score() - best.score()
    is_answered = not may_abstain or odds <= config.null_threshold
    if may_abstain:
        nbest = _rank_spans([*nbest, null_span])
    return ChosenAnswer(best.text if is_answered else "", best.text, odds, _format_nbest(nbest))


def _find_best_spans(config: Config, context: str, metadata: Any, logits: Array) -> list[_AnswerSpan]:
    """Return the spans of one window that join one of the `n_best` starts to one of the `n_best` ends.

    The metadata gives the position of the window's `first` context token, and the `offsets` of its context tokens.
    """
    offsets = metadata["offsets"]
    context_logits = logits[:, metadata["first"] : metadata["first"] + len(offsets)]
    starts, ends = np.argsort(-context_logits, axis=1, kind="stable")[:, : config.n_best]
    lengths = ends[None, :] - starts[:, None] + 1
    start_ranks, end_ranks = np.nonzero((lengths > 0) & (lengths <= config.max_answer_length))
    spans = []
    for start, end in zip(starts[start_ranks].tolist(), ends[end_ranks].tolist(), strict=True):
        text = context[offsets[start][0] : offsets[end][1]].strip()
        if text:
            spans.append(_AnswerSpan(text, float(context_logits[0, start]), float(context_logits[1, end])))
    return spans


def _rank_spans(spans: list[_AnswerSpan]) -> list[_AnswerSpan]:
    """Sort the spans with the best first, and keep only the best one of each text."""
    by_text: dict[str, _AnswerSpan] = {}
    for span in sorted(spans, key=_AnswerSpan.score, reverse=True):
        by_text.setdefault(span.text, span)
    return list(by_text.values())


def _format_nbest(ranked_spans: list[_AnswerSpan]) -> list[dict[str, Any]]:
    """Return the spans as dicts, each with its `probability` under a softmax over their scores."""
    best_score = ranked_spans[0].score()
    weights = np.exp([span.score() - best_score for span in ranked_spans])
    probabilities = (weights / weights.sum()).tolist()
    entries = []
    for span, probability in zip(ranked_spans, probabilities, strict=True):
        entries.append(span._asdict() | {"probability": probability})
    return entries
