"""The base classes of the tasks that train a language model by the log-probabilities of whole answers."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.files import DataKind
from raypipe.data.roles import Row
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.ops.log_probs import token_log_probs
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores
from raypipe.tasks.builtin.causal_lm import CausalLMTask
from raypipe.tasks.chat.dialogues import DIALOGUE_SETTINGS
from raypipe.tasks.hub_task import EncodeOptions
from raypipe.tasks.preference.pairs import PAIR_FORMATS, PairEncoder, fit_pair
from raypipe.tasks.preference.rewards import describe_rewards, make_loss_output, score_pairs, stack_outputs, sum_rewards
from raypipe.tasks.preference.sides import (
    SIDE_COLUMNS,
    Side,
    Sides,
    list_by_side,
    locate_targets,
    make_example,
    pad_sides,
    read_sides,
    share_prompts,
)


class PolicyTask(CausalLMTask):
    """A task whose loss is a function of the summed log-probabilities of each example's two answers.

    In a `BatchShape`, a row stands for an example, and so for both its sides.
    """

    columns: ClassVar[Any] = SIDE_COLUMNS
    data_kinds = (DataKind.ROWS,)
    task_settings: ClassVar[Any] = (*DIALOGUE_SETTINGS, "generate", "preference.beta")
    shares_prompts = False
    """Whether a micro-batch is one row, in which each example's sides share their prompt. It is set from outside."""

    def cache_key(self) -> Any:
        """Add whether prompts are shared, which decides an example's length."""
        return [super().cache_key(), self.shares_prompts]

    def assumed_targets(self, length: int) -> int:
        """Take the answers to be as long as the example."""
        return length

    # From examples to a micro-batch.

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Return both sides of the examples at `indices`, with the reference's log-probabilities if they are known."""
        micro_batch = self.collate_sides([read_sides(examples, index) for index in indices], options.labelled)
        if examples.reference is not None and options.labelled:
            micro_batch.labels["reference"] = torch.from_numpy(examples.reference[indices])
        elif self.needs_reference and options.labelled and options.epoch:
            raise RuntimeError("Training began before the reference pass")
        return micro_batch

    def collate_sides(self, pairs: Sequence[Sides], labelled: bool) -> MicroBatch:
        """Return a micro-batch of these examples, in which the reference's log-probabilities are zero."""
        micro_batch, places = share_prompts(pairs) if self.shares_prompts else pad_sides(pairs, self.pad_id)
        labels = {}
        if labelled:
            labels = self.label_sides(list_by_side(pairs), places)
            labels["reference"] = torch.zeros(len(pairs), 2, dtype=torch.float64)
        return replace(
            micro_batch, inputs=micro_batch.inputs | self.model_kwargs, labels=labels, padding_is_unread=True
        )

    def label_sides(self, sides: Sequence[Side], places: Sequence[Array]) -> dict[Any, Tensor]:
        """Return what `sum_log_probs` reads, given the places of each side's tokens in the micro-batch."""
        return dict(zip(("positions", "targets", "spans"), locate_targets(sides, places), strict=True))

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return random examples, whose targets are divided between their two answers."""
        answers_in_length = 2 if self.shares_prompts else 1
        answer_length = max(1, min(shape.targets // 2, (shape.length - 1) // answers_in_length))
        prompt_length = max(1, shape.length - answers_in_length * answer_length)
        pairs = []
        for ids in self.dummy_ids(shape.rows, prompt_length + answer_length):
            prompt, answer = ids[:prompt_length], ids[prompt_length:]
            pairs.append((Side.join(prompt, answer), Side.join(prompt, answer + 1)))
        if padded and answer_length > 1:
            pairs[-1] = (pairs[-1][0], pairs[-1][1].truncated(prompt_length + answer_length - 1))
        return self.collate_sides(pairs, labelled=True)

    def dummy_packed_batch(self, shape: BatchShape) -> MicroBatch:
        """Return `dummy_batch`, which is one row already if prompts are shared."""
        return self.dummy_batch(shape, padded=False)

    # The loss.

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return the summed loss. An evaluation keeps each example's two log-probabilities, less the reference's."""
        logits, router_loss = prediction
        loss = self.compute_loss_of_log_ratios(
            self.sum_log_probs(logits, labels) - labels["reference"], labels, loss_weight
        )
        if loss.objective is None or router_loss is None:
            return loss
        # The router loss is a mean, so it counts once for each example.
        return loss._replace(objective=loss.objective + router_loss * len(labels["reference"]) * loss_weight)

    def sum_log_probs(self, logits: Tensor, labels: dict[Any, Tensor]) -> Tensor:
        """Return a row for each example, with the log-probability of each of its two answers."""
        return sum_by_side(logits, labels["positions"], labels["targets"], labels["spans"]).view(2, -1).T

    @abstractmethod
    def compute_loss_of_log_ratios(
        self, log_ratios: Tensor, labels: dict[Any, Tensor], loss_weight: LossWeight
    ) -> LossOutput:
        """Return what `compute_loss` does, given the two log-probabilities of each example, less any reference's."""

    # Evaluation.

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return the metrics of the rewards and, if text was generated, how well it matches the first answers."""
        scores = self.score_outputs(examples, stack_outputs(eval_output))
        if not eval_output.generated:
            return scores
        generated = self.score_generated(examples, eval_output, tokenizer)
        lines = [own | other for own, other in zip(scores.files[".jsonl"], generated.files[".jsonl"], strict=True)]
        return Scores(scores.metrics | generated.metrics, {".jsonl": lines})

    @abstractmethod
    def score_outputs(self, examples: ExampleTable, outputs: Tensor) -> Scores:
        """Return the metrics, and a line for each example, given what the evaluation kept of each."""


def sum_by_side(logits: Tensor, positions: Tensor, targets: Tensor, spans: Tensor) -> Tensor:
    """Return each side's log-probability, given the results of `locate_targets`.

    The sums have 64 bits, since the loss takes the small difference of two large ones.
    """
    return F.pad(token_log_probs(logits, positions, targets).double(), (0, 1))[spans].sum(1)


class PairedPolicyTask(PolicyTask):
    """A task whose examples are a chosen and a rejected answer to one prompt."""

    row_formats = PAIR_FORMATS

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the row's pair, unless nothing can be learnt from it."""
        pair = PairEncoder(self.model.vocab_size, self.get_dialogues).encode(row, options)
        if pair is None:
            return
        chosen, rejected = (side.through_last_label() for side in pair.sides)
        sides = fit_pair((chosen, rejected), row.where, options)
        if sides is None:
            return
        texts = {} if pair.prompt is None else {"input": pair.prompt, "references": [pair.chosen]}
        yield make_example(sides, self.shares_prompts, None if options.is_training else texts)

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return both sides, with their answers marked."""
        chosen, rejected = read_sides(examples, index)
        return [*chosen.show("Chosen", tokenizer), *rejected.show("\nRejected", tokenizer)]

    def compute_loss_of_log_ratios(
        self, log_ratios: Tensor, labels: dict[Any, Tensor], loss_weight: LossWeight
    ) -> LossOutput:
        """Return the summed loss of the pairs. Their rewards are `beta` times the scores that it keeps."""
        lengths = (labels["spans"] < len(labels["targets"])).sum(1).view(2, -1).T
        losses, scores = self.compute_pair_losses(log_ratios, lengths, is_training=loss_weight is not None)
        return make_loss_output(losses, scores, sum_rewards(self.config.preference.beta * scores), loss_weight)

    @abstractmethod
    def compute_pair_losses(self, log_ratios: Tensor, lengths: Tensor, is_training: bool) -> tuple[Tensor, Tensor]:
        """Return each pair's loss, and the scores of its two answers. `lengths` counts the answers' tokens."""

    def compute_step_metrics(self, statistics: Sequence[float]) -> dict[str, Any]:
        """Return the accuracy, the margin and both rewards."""
        return describe_rewards(statistics)

    def score_outputs(self, examples: ExampleTable, outputs: Tensor) -> Scores:
        """Return the accuracy, the margin and both rewards."""
        return score_pairs(examples, self.config.preference.beta * outputs)
