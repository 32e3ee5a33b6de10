"""Chats with images, for a model that has a vision tower."""

from raypipe.tasks.builtin.causal_lm import CausalLMTask


class ImageTextTask(CausalLMTask):
    """Learns the answers of chats in which images stand among the text."""
