"""Tokenizing a dialogue for one model: through its chat template, or as plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import AddedToken

from raypipe.config import Config
from raypipe.data.notes import Note
from raypipe.data.roles import Row
from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource
from raypipe.tasks.chat.conversation import Conversation
from raypipe.tasks.chat.encoding import ChatEncoder, EncodedDialogue
from raypipe.tasks.chat.layouts import CHAT_COLUMNS, PlainCompletion
from raypipe.tasks.chat.plain_text import PlainTextEncoder
from raypipe.tasks.chat.template_files import set_chat_template
from raypipe.tasks.common.token_task import require_offsets
from raypipe.tasks.hub_task import EncodeOptions

DIALOGUE_SETTINGS = ("data.chat_template", "data.as_chat")
_TEMPLATE_UNUSED = Note(
    "data.chat_template is not used for {count} of a prompt and a completion. Set data.as_chat=true to use it.",
    "row",
    is_warning=True,
)


def load_chat_tokenizer(model: HubSource, config: Config) -> Any | None:
    """Load the model's tokenizer, with the template of `data.chat_template`."""
    tokenizer = model.load_tokenizer()
    if config.data.chat_template is not None:
        if tokenizer is None:
            raise ConfigError(
                f"data.chat_template is set, but model={model.name} has no tokenizer that loads. Save its "
                "tokenizer beside it."
            )
        set_chat_template(tokenizer, config.data.chat_template)
    return tokenizer


@dataclass(frozen=True)
class DialogueEncoder:
    """The encoders of one model. It holds what was found out about its tokenizer, but not the tokenizer."""

    config: Config
    plain: PlainTextEncoder
    chat: ChatEncoder | None = None
    """None if the tokenizer has no chat template."""
    untrained_stops: Sequence[str] = ()
    """The template's stop tokens that the model did not stop at, and whose embeddings this run does not train."""

    @staticmethod
    def probe(
        config: Config, generation_config: Any | None, tokenizer: Any, image_token: str | None = None
    ) -> "DialogueEncoder":
        """Find out how the template ends an answer, and make `generation_config` stop there."""
        if not tokenizer.chat_template:
            return DialogueEncoder(config, PlainTextEncoder.probe(tokenizer, ()))
        known = getattr(generation_config, "eos_token_id", None)
        model_stop_ids = [known] if isinstance(known, int) else list(known or ())
        chat = ChatEncoder.probe(tokenizer, model_stop_ids, image_token)
        stops = chat.stops
        plain = PlainTextEncoder.probe(tokenizer, stops.ids)

        new_stops = [token for token in stops.written if token in config.data.add_tokens]
        if not all(tokenizer.added_tokens_decoder[stops.ids[token]].special for token in new_stops):
            # Decoding leaves a special token out of an answer.
            tokenizer.add_tokens([AddedToken(token, normalized=False, special=True) for token in new_stops])

        added = {token: stops.ids[token] for token in stops.written if stops.ids[token] not in model_stop_ids}
        if not added or generation_config is None:
            return DialogueEncoder(config, plain, chat)
        generation_config.eos_token_id = [*added.values(), *model_stop_ids]
        untrained_stops = []
        if config.lora and not config.lora.train:
            untrained_stops = sorted(added.keys() - {*config.data.add_tokens, tokenizer.eos_token})
        return DialogueEncoder(config, plain, chat, untrained_stops)

    def cache_key(self) -> Any:
        """Return what is known of the stop tokens."""
        return [self.chat and self.chat.stops.ids, self.untrained_stops]

    def reads_as_chat(self, row: Row) -> bool:
        """Return whether a prompt and a completion of plain text in this row become two turns of a chat."""
        if self.config.data.as_chat is None:
            return self.chat is not None and row.values.get("prompt_column") in CHAT_COLUMNS
        return self.config.data.as_chat

    def encode(
        self, dialogue: Conversation | PlainCompletion, where: str, options: EncodeOptions
    ) -> EncodedDialogue | None:
        """Tokenize a chat, or a prompt with its completion. Return None if it has no answer to learn."""
        context = (options.tokenizer, options.max_length, where, options.notes)
        if isinstance(dialogue, PlainCompletion):
            self.note_unused_template(where, options)
            return self.plain.encode_completion(dialogue, *context)
        chat = self.require_template(where)
        require_offsets(options.tokenizer, where)
        for token in self.untrained_stops:
            options.notes.add(_untrained_stop_note(token), where)
        return chat.encode(dialogue, *context)

    def note_unused_template(self, where: str, options: EncodeOptions) -> None:
        """Count a row of plain text, if the user has named a template and may think that it applies."""
        data = self.config.data
        options.notes.add(_TEMPLATE_UNUSED, where, data.chat_template is not None and data.as_chat is None)

    def require_template(self, where: str) -> ChatEncoder:
        """Return the encoder for the chat at `where`, or raise `ConfigError` if there is no template."""
        if self.chat is None:
            raise ConfigError(
                f"{where} is a chat, but this model's tokenizer has no chat template. Set data.chat_template to a "
                "Jinja file or to a model that has one, or use a model that is made for chat."
            )
        return self.chat


def _untrained_stop_note(token: str) -> Note:
    return Note(
        f"The answers of {{count}} end in {token}, at which this model has not learnt to stop, and LoRA leaves that "
        f"token's embedding as it is. To train it, set 'data.add_tokens=[\"{token}\"]'.",
        "chat",
        is_warning=True,
    )
