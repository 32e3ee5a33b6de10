"""Predicting the answers to questions about images."""

from collections.abc import Iterator

from raypipe.data.examples import Example
from raypipe.data.roles import Row
from raypipe.tasks.builtin.image_text_to_text import ImageTextTask
from raypipe.tasks.chat.conversation import Conversation
from raypipe.tasks.chat.layouts import read_prompt
from raypipe.tasks.hub_task import EncodeOptions
from raypipe.tasks.images.examples import to_columns
from raypipe.tasks.images.rows import PROMPT_FORMATS, separate_images
from raypipe.tasks.predict.base import make_input_example
from raypipe.tasks.predict.generating import TOO_LONG, CausalPredictor


class ImageChatPredictor(CausalPredictor, ImageTextTask):
    """Answers a chat that has images. A prompt is never truncated."""

    row_formats = PROMPT_FORMATS

    def encode_input(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the tokens after which the answer is generated, with their images."""
        chat = separate_images(row, self.image_token)
        conversation = read_prompt(chat.row, as_chat=True, notes=options.notes)
        assert isinstance(conversation, Conversation)
        encoder = self.get_dialogues(options).require_template(row.where)
        text = encoder.render_prompt(conversation, options.tokenizer, row.where, options.notes)
        if not text:
            return
        files = self.read_files(chat, options.notes)
        processed = self.process(text, files, row.where)
        length = len(processed.input_ids)
        if length > (self._max_prompt_length or length):
            options.notes.drop(TOO_LONG, row.where)
            return
        yield make_input_example(processed.input_ids)._replace(columns=to_columns(processed, files))
