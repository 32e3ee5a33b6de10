"""`task=kto`: Kahneman-Tversky Optimization (Ethayarajh et al., 2024), on single answers that are good or bad."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.roles import Row
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import CollateOptions, MicroBatch, Scores
from raypipe.tasks.builtin.causal_lm import CUT_ANSWER
from raypipe.tasks.chat.conversation import Conversation
from raypipe.tasks.chat.layouts import read_dialogue
from raypipe.tasks.hub_task import EncodeOptions
from raypipe.tasks.preference import feedback
from raypipe.tasks.preference.feedback import VERDICT_COLUMN
from raypipe.tasks.preference.pairs import parse_optional_ids
from raypipe.tasks.preference.policy_task import PolicyTask, sum_by_side
from raypipe.tasks.preference.rewards import make_loss_output
from raypipe.tasks.preference.sides import Side, locate_targets, read_sides

_MISMATCHED_LABELS = ("mismatched_positions", "mismatched_targets", "mismatched_spans")


class KTOTask(PolicyTask):
    """Moves a desirable answer's log-ratio above a reference point, and an undesirable one's below it.

    The reference point estimates the KL divergence from the reference model. It is the mean log-ratio of the second
    sides, which are prompts with other rows' answers, or zero if that is negative. In training the mean is over the
    micro-batch, and in an evaluation over the whole set.
    """

    row_formats = feedback.FEEDBACK_FORMATS
    columns = PolicyTask.columns | {VERDICT_COLUMN: np.int8}
    task_settings = (*PolicyTask.task_settings, "preference.desirable_weight", "preference.undesirable_weight")
    needs_reference = True

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the row's answer with its verdict, unless it lacks either."""
        is_desirable = feedback.read_verdict(row)
        if is_desirable is None:
            return
        texts = {}
        if "completion_ids" in row.values:
            prompt, answer = (
                parse_optional_ids(row, role, self.model.vocab_size) for role in ("prompt_ids", "completion_ids")
            )
            side = Side.join(prompt, answer)
        else:
            dialogues = self.get_dialogues(options)
            dialogue = read_dialogue(row, dialogues.reads_as_chat(row), options.notes)
            if isinstance(dialogue, Conversation):
                dialogue = feedback.keep_last_answer(dialogue)
            encoded = dialogues.encode(dialogue, row.where, options)
            if encoded is None:
                return
            side = Side.of(encoded)
            texts = {"input": encoded.prompt, "references": [encoded.answer.strip()]}

        side = side.through_last_label().truncated(options.max_length)
        if len(side.target_positions):
            options.notes.add(CUT_ANSWER, row.where, side.omitted[1] > 0)
            yield feedback.make_lone_example(side, is_desirable, None if options.is_training else texts)
        elif side.omitted[1]:
            options.notes.drop(feedback.NO_ANSWER_WHEN_CUT, row.where)

    def combine_examples(self, examples: Iterator[Example], options: EncodeOptions) -> Iterator[Example]:
        """Count the verdicts, and give each prompt another row's answer as its second side."""
        counted = feedback.count_verdicts(examples, options.notes)
        return feedback.add_mismatched_answers(counted, options.max_length, self.shares_prompts)

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return the verdict, and the text with its answer marked."""
        (is_desirable,) = _read_verdicts(examples, np.array([index]))
        return read_sides(examples, index)[0].show("Desirable" if is_desirable else "Undesirable", tokenizer)

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Add the verdicts to the labels."""
        micro_batch = super().collate(examples, indices, options)
        if options.labelled:
            micro_batch.labels[VERDICT_COLUMN] = _read_verdicts(examples, indices)
        return micro_batch

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return random examples, all of them desirable."""
        micro_batch = super().dummy_batch(shape, padded)
        micro_batch.labels[VERDICT_COLUMN] = torch.ones(shape.rows, dtype=torch.bool)
        return micro_batch

    def label_sides(self, sides: Sequence[Side], places: Sequence[Array]) -> dict[Any, Tensor]:
        """Locate the targets of the first sides and those of the second apart."""
        count = len(sides) // 2
        mismatched = dict(zip(_MISMATCHED_LABELS, locate_targets(sides[count:], places[count:]), strict=True))
        return super().label_sides(sides[:count], places[:count]) | mismatched

    def sum_log_probs(self, logits: Tensor, labels: dict[Any, Tensor]) -> Tensor:
        """Return both log-probabilities of each example. No gradient flows through the second."""
        own = sum_by_side(logits, labels["positions"], labels["targets"], labels["spans"])
        with torch.no_grad():
            mismatched = sum_by_side(logits, *(labels[name] for name in _MISMATCHED_LABELS))
        return torch.stack([own, mismatched], dim=1)

    def compute_loss_of_log_ratios(
        self, log_ratios: Tensor, labels: dict[Any, Tensor], loss_weight: LossWeight
    ) -> LossOutput:
        """Return the summed loss, with the reference point of this micro-batch."""
        losses, statistics = self._compute_losses(log_ratios, labels[VERDICT_COLUMN])
        return make_loss_output(losses, log_ratios, statistics, loss_weight)

    def compute_step_metrics(self, statistics: Sequence[float]) -> dict[str, Any]:
        """Return the means over the rows. Where there is no row of one kind, its reward and the margin are None."""
        count, desirable_count, desirable_sum, undesirable_sum, correct, reference_points = statistics
        chosen = desirable_sum / desirable_count if desirable_count else None
        rejected = undesirable_sum / (count - desirable_count) if desirable_count < count else None
        return {
            "acc": 100 * correct / count,
            "margin": None if chosen is None or rejected is None else chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "kl": reference_points / count,
        }

    def score_outputs(self, examples: ExampleTable, outputs: Tensor) -> Scores:
        """Return the metrics and `eval_loss` with one reference point for the whole set, so no batch affects them."""
        verdicts = _read_verdicts(examples, np.arange(len(examples)))
        losses, statistics = self._compute_losses(outputs, verdicts)
        metrics = {"eval_loss": float(losses.mean())} | self.compute_step_metrics(statistics.tolist())
        rewards = self.config.preference.beta * outputs[:, 0]
        lines = []
        for metadata, verdict, reward in zip(
            examples.read_metadata(), verdicts.tolist(), rewards.tolist(), strict=True
        ):
            lines.append({"where": metadata["where"], "label": verdict, "reward": reward})
        return Scores({name: value for name, value in metrics.items() if value is not None}, {".jsonl": lines})

    def _compute_losses(self, log_ratios: Tensor, is_desirable: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's loss, and the sums that `compute_step_metrics` reads."""
        settings = self.config.preference
        own, mismatched = log_ratios.unbind(1)
        reference_point = mismatched.detach().mean().clamp(min=0)
        gains = torch.where(is_desirable, own - reference_point, reference_point - own)
        shortfalls = torch.sigmoid(-settings.beta * gains)
        losses = torch.where(
            is_desirable, settings.desirable_weight * shortfalls, settings.undesirable_weight * shortfalls
        )

        rewards = settings.beta * own.detach()
        ones = torch.ones_like(rewards)
        terms = [ones, ones * is_desirable, rewards * is_desirable, rewards * ~is_desirable, ones * (gains > 0)]
        return losses, torch.stack([*terms, ones * reference_point]).sum(1)


def _read_verdicts(examples: ExampleTable, indices: Array) -> Tensor:
    return torch.tensor([bool(np.any(cell)) for cell in examples.take(VERDICT_COLUMN, indices)])
