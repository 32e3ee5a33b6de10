"""Predicting the answers to questions about images."""

from raypipe.tasks.predict.generating import CausalPredictor


class ImageChatPredictor(CausalPredictor):
    """Answers a chat that has images."""
