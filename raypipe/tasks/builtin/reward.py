"""`task=reward`: a reward model, which gives a text one score, by the Bradley-Terry loss on pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from raypipe.config import Config
from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.roles import Row
from raypipe.ops.cross_entropy import LossOutput, LossWeight
from raypipe.tasks.base import CollateOptions, EvalOutput, MicroBatch, Scores
from raypipe.tasks.chat.dialogues import DIALOGUE_SETTINGS, DialogueEncoder, load_chat_tokenizer
from raypipe.tasks.common.sequence_task import SequenceHeadTask
from raypipe.tasks.hub_task import Columns, EncodeOptions, TaskInputs
from raypipe.tasks.preference.pairs import PAIR_FORMATS, PairEncoder, fit_pair
from raypipe.tasks.preference.rewards import describe_rewards, make_loss_output, score_pairs, stack_outputs, sum_rewards
from raypipe.tasks.preference.sides import SIDE_COLUMNS, make_example, pad_sides, read_sides


class RewardTask(SequenceHeadTask):
    """Trains a head with a single output to score the chosen answer above the rejected one.

    In a `BatchShape`, a row stands for a pair.
    """

    row_formats = PAIR_FORMATS
    columns = SIDE_COLUMNS
    task_settings = DIALOGUE_SETTINGS
    load_processor = staticmethod(load_chat_tokenizer)

    _dialogues: DialogueEncoder | None = None

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        self.set_scoring_head(inputs, problem_type=None)

    def inspect_model(self, skeleton: Any, processor: Any | None) -> None:
        """Find out how the chat template renders an answer."""
        if processor is not None:
            self._dialogues = DialogueEncoder.probe(self.config, None, processor)

    def get_dialogues(self, options: EncodeOptions) -> DialogueEncoder:
        """Return the encoder of texts and chats, or raise `ConfigError` if the model has no tokenizer."""
        self.require_tokenizer(options.tokenizer)
        assert self._dialogues is not None
        return self._dialogues

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the row's pair, unless nothing can be learnt from it."""
        pair = PairEncoder(self.model.vocab_size, self.get_dialogues).encode(row, options)
        sides = None if pair is None else fit_pair(pair.sides, row.where, options)
        if pair is None or sides is None:
            return
        if self._needs_eos:
            for side, whole in zip(sides, pair.sides, strict=True):
                self._restore_eos(side.ids, whole.ids, row.where)
        example = make_example(sides, shares_prompt=False, metadata=None if options.is_training else {})
        full_length = max(len(side.ids) + side.omitted[0] for side in sides)
        yield example._replace(target_count=1, untruncated=(full_length, 1))

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return both sides, with their answers marked."""
        chosen, rejected = read_sides(examples, index)
        return [*chosen.show("Chosen", tokenizer), *rejected.show("\nRejected", tokenizer)]

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Return a row for each chosen side, and then one for each rejected side."""
        micro_batch, _ = pad_sides([read_sides(examples, index) for index in indices], self.pad_id)
        return replace(micro_batch, inputs=micro_batch.inputs | self.model_kwargs)

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return two rows of random tokens for each pair."""
        return self.collate_padded(self.dummy_sequences(shape._replace(rows=2 * shape.rows), padded), labelled=False)

    def dummy_labels(self, input_ids: Array, shape: BatchShape) -> Columns:
        """Return none: the order of the rows says which are chosen."""
        return {}

    def compute_loss(self, prediction: Any, labels: dict[Any, Tensor], loss_weight: LossWeight) -> LossOutput:
        """Return the summed loss and, in evaluation, each pair's two scores."""
        rewards = prediction.float().view(2, -1).T
        losses = -F.logsigmoid(rewards[:, 0] - rewards[:, 1])
        return make_loss_output(losses, rewards, sum_rewards(rewards), loss_weight)

    def compute_step_metrics(self, statistics: Sequence[float]) -> dict[str, Any]:
        """Return the accuracy, the margin and both rewards."""
        return describe_rewards(statistics)

    def compute_scores(self, examples: ExampleTable, eval_output: EvalOutput, tokenizer: Any) -> Scores:
        """Return the accuracy, the margin and both rewards."""
        return score_pairs(examples, stack_outputs(eval_output))
