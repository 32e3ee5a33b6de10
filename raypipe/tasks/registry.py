"""The built-in tasks, by the value of the `task` setting."""

from raypipe.tasks.builtin.causal_lm import CausalLMTask
from raypipe.tasks.builtin.classification import ClassificationTask
from raypipe.tasks.builtin.denoising import DenoisingTask
from raypipe.tasks.builtin.dpo import DPOTask
from raypipe.tasks.builtin.image_classification import ImageClassificationTask
from raypipe.tasks.builtin.image_text_to_text import ImageTextTask
from raypipe.tasks.builtin.kto import KTOTask
from raypipe.tasks.builtin.masked_lm import MaskedLMTask
from raypipe.tasks.builtin.multi_label import MultiLabelTask
from raypipe.tasks.builtin.orpo import ORPOTask
from raypipe.tasks.builtin.question_answering import QuestionAnsweringTask
from raypipe.tasks.builtin.regression import RegressionTask
from raypipe.tasks.builtin.reward import RewardTask
from raypipe.tasks.builtin.seq2seq import Seq2SeqTask
from raypipe.tasks.builtin.span_corruption import SpanCorruptionTask
from raypipe.tasks.builtin.token_classification import TokenClassificationTask
from raypipe.tasks.hub_task import HubTask

TASKS: dict[str, type[HubTask]] = {
    "causal_lm": CausalLMTask,
    "dpo": DPOTask,
    "orpo": ORPOTask,
    "kto": KTOTask,
    "reward": RewardTask,
    "masked_lm": MaskedLMTask,
    "span_corruption": SpanCorruptionTask,
    "denoising": DenoisingTask,
    "classification": ClassificationTask,
    "multi_label": MultiLabelTask,
    "token_classification": TokenClassificationTask,
    "regression": RegressionTask,
    "question_answering": QuestionAnsweringTask,
    "seq2seq": Seq2SeqTask,
    "image_classification": ImageClassificationTask,
    "image_text_to_text": ImageTextTask,
}
