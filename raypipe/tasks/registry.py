"""The built-in tasks, by the value of the `task` setting."""

from raypipe.tasks.causal_lm import CausalLM
from raypipe.tasks.classification import Classification
from raypipe.tasks.denoising import Denoising
from raypipe.tasks.hub_task import HubTask
from raypipe.tasks.image_classification import ImageClassification
from raypipe.tasks.masked_lm import MaskedLM
from raypipe.tasks.question_answering import QuestionAnswering
from raypipe.tasks.regression import Regression
from raypipe.tasks.seq2seq import Seq2Seq
from raypipe.tasks.span_corruption import SpanCorruption

TASKS: dict[str, type[HubTask]] = {
    "causal_lm": CausalLM,
    "masked_lm": MaskedLM,
    "span_corruption": SpanCorruption,
    "denoising": Denoising,
    "classification": Classification,
    "regression": Regression,
    "question_answering": QuestionAnswering,
    "seq2seq": Seq2Seq,
    "image_classification": ImageClassification,
}
