"""The predictor of each built-in task, by the value of the `task` setting."""

from raypipe.tasks.predict.base import RowPredictor
from raypipe.tasks.predict.generating import CausalPredictor, CorruptionPredictor, Seq2SeqPredictor
from raypipe.tasks.predict.heads import (
    ClassPredictor,
    ImagePredictor,
    LabelSetPredictor,
    NumberPredictor,
    RewardPredictor,
)
from raypipe.tasks.predict.image_chats import ImageChatPredictor
from raypipe.tasks.predict.spans import AnswerPredictor, MaskPredictor
from raypipe.tasks.predict.tags import TagPredictor

PREDICTORS: dict[str, type[RowPredictor]] = {
    "causal_lm": CausalPredictor,
    "dpo": CausalPredictor,
    "orpo": CausalPredictor,
    "kto": CausalPredictor,
    "reward": RewardPredictor,
    "masked_lm": MaskPredictor,
    "span_corruption": CorruptionPredictor,
    "denoising": CorruptionPredictor,
    "classification": ClassPredictor,
    "multi_label": LabelSetPredictor,
    "token_classification": TagPredictor,
    "regression": NumberPredictor,
    "question_answering": AnswerPredictor,
    "seq2seq": Seq2SeqPredictor,
    "image_classification": ImagePredictor,
    "image_text_to_text": ImageChatPredictor,
}
