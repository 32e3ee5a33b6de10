"""Tokenizing a conversation, with labels on the answers that are learnt."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raypipe.data.examples import Array
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.long_texts import shorten_text
from raypipe.data.notes import Note, NoteCounts
from raypipe.data.text import count_tokens
from raypipe.errors import ConfigError
from raypipe.tasks.chat.answers import AnswerFinder, RenderedAnswer
from raypipe.tasks.chat.conversation import Conversation
from raypipe.tasks.chat.guard import check_arguments, check_pieces, note_ignored_keys
from raypipe.tasks.chat.pieces import Piece, PieceKind, locate_pieces
from raypipe.tasks.chat.reasoning import restore_last_reasoning, separate_reasoning
from raypipe.tasks.chat.stops import StopTokens, find_stop_tokens, match_any
from raypipe.tasks.chat.template import ChatTemplate, Dialect, TemplateRefusal, find_dialect

_CALLS = Note("Learning {count}.", "tool call", is_correction=True)
_REASONING = Note("Learning the reasoning of {count}.", "answer", is_correction=True)
_ADDED_STOP = Note("Added a stop token to {count} that the chat template leaves open.", "answer", is_correction=True)
_MOVED_BOUNDS = Note(
    "Learning {count} from the generation prompt through the stop token.", "answer", is_correction=True, is_shown=False
)
_NO_ANSWER = Note("Dropped {count} with no answer of the assistant to learn, first {where}.", "chat", is_warning=True)
_OPENING_ANSWER = Note("Gave no labels to {count} at the very start of a chat, first in {where}.", "answer")
_STOP_IN_TEXT = Note(
    "Found a stop token inside the text of {count}, first in {where}. It is read as that token.", "message", True
)


class EncodedDialogue(NamedTuple):
    """A tokenized chat, or a tokenized prompt with its completion."""

    input_ids: Array
    labels: Array
    """-100 outside the answers."""
    prompt: str
    """All text before the last answer."""
    answer: str
    """The last answer."""
    omitted: tuple[int, int] = (0, 0)
    """How many more tokens and labels a very long row has, far beyond the maximum length."""
    text: str = ""
    """The whole of a chat, as the template has rendered it."""


@dataclass(frozen=True)
class ChatEncoder:
    """Encodes conversations with one chat template. It holds what was found out about it, but not its tokenizer."""

    dialect: Dialect
    stops: StopTokens

    @staticmethod
    def probe(tokenizer: Any, model_stop_ids: Collection[int], image_token: str | None = None) -> "ChatEncoder":
        """Return the encoder for the tokenizer's template. `model_stop_ids` are those of the generation config."""
        dialect = find_dialect(tokenizer, image_token)
        return ChatEncoder(dialect, find_stop_tokens(ChatTemplate(tokenizer, dialect), model_stop_ids))

    def encode(
        self, conversation: Conversation, tokenizer: Any, max_length: int | None, where: str, notes: NoteCounts
    ) -> EncodedDialogue | None:
        """Render, check and tokenize a conversation. Return None if it has no answer to learn."""
        turns = conversation.turns
        if turns and turns[0].is_learnt:  # no prompt leads to it
            notes.add(_OPENING_ANSWER, where)
            conversation = replace(conversation, turns=(replace(turns[0], is_learnt=False), *turns[1:]))
        if not any(turn.is_learnt for turn in conversation.turns):
            notes.drop(_NO_ANSWER, where)
            return None
        if self.dialect.has_reasoning:
            conversation = separate_reasoning(conversation)

        template = ChatTemplate(tokenizer, self.dialect)
        with _explaining_refusal(where):
            text = template.render(conversation)
            pieces = locate_pieces(conversation, template, text)
        note_ignored_keys(conversation, template, text, where, notes)
        text, pieces = restore_last_reasoning(text, pieces, len(conversation.turns) - 1, template)
        check_pieces(conversation, pieces, self.dialect, where, notes)
        answers = AnswerFinder(conversation, template, self.stops, text, where).find(pieces)
        check_arguments(conversation, answers, text, where)
        self._count(conversation, pieces, answers, text, where, notes)

        last = answers[-1]
        if last.stop is not None and last.end > len(text):
            text += last.stop
        last_turn = conversation.turns[last.turn]
        reference = text[last.start : last.stop_position] if last_turn.calls else last_turn.content
        input_ids, labels, omitted = self._tokenize(text, answers, tokenizer, max_length, where)
        return EncodedDialogue(input_ids, labels, text[: last.start], reference, omitted, text)

    def render_prompt(self, conversation: Conversation, tokenizer: Any, where: str, notes: NoteCounts) -> str:
        """Return the text after which the model answers a conversation, or "" if that has no message."""
        if not conversation.turns:
            return ""
        template = ChatTemplate(tokenizer, self.dialect)
        with _explaining_refusal(where):
            pieces = locate_pieces(conversation, template, template.render(conversation))
            # A template that leaves out earlier reasoning does so by design.
            check_pieces(
                conversation,
                [piece for piece in pieces if piece.kind is not PieceKind.REASONING],
                self.dialect,
                where,
                notes,
            )
            return template.render(conversation, add_generation_prompt=True)

    def _count(
        self,
        conversation: Conversation,
        pieces: list[Piece],
        answers: list[RenderedAnswer],
        rendered: str,
        where: str,
        notes: NoteCounts,
    ) -> None:
        learnt = [piece for piece in pieces if piece.turn >= 0 and conversation.turns[piece.turn].is_learnt]
        kinds = [piece.kind for piece in learnt if piece.is_present]
        notes.add(_CALLS, where, kinds.count(PieceKind.CALL))
        notes.add(_REASONING, where, kinds.count(PieceKind.REASONING))
        notes.add(_ADDED_STOP, where, sum(not rendered.startswith(a.stop or "", a.stop_position) for a in answers))
        notes.add(_MOVED_BOUNDS, where, 0 if self.stops.only_appends else len(answers))
        find_stop = match_any(self.stops.ids).search
        notes.add(_STOP_IN_TEXT, where, sum(find_stop(piece.text) is not None for piece in pieces))

    def _tokenize(
        self, text: str, answers: list[RenderedAnswer], tokenizer: Any, max_length: int | None, where: str
    ) -> tuple[Array, Array, tuple[int, int]]:
        """Return the ids, the labels, and how many of each were left out of a very long text."""
        kept, omitted_tokens = shorten_text(text, tokenizer, max_length)
        encoded = tokenizer(kept, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        input_ids = np.array(encoded["input_ids"])
        token_starts, token_ends = np.array(encoded["offset_mapping"]).T
        token_ends = np.maximum(token_ends, token_starts + 1)  # A token may be reported as covering no characters.

        labels = np.full_like(input_ids, IGNORE_INDEX)
        omitted_labels = 0
        for answer in answers:
            span = slice(np.searchsorted(token_ends, answer.start, "right"), np.searchsorted(token_starts, answer.end))
            labels[span] = input_ids[span]
            if answer.end > len(kept):
                omitted_labels += count_tokens(text[max(answer.start, len(kept)) : answer.end], tokenizer)
            elif answer.stop is not None and answer.stop_position == answer.end:
                labels[span.stop : span.stop + 1] = self.stops.ids[answer.stop]
            elif answer.stop is not None and self.stops.ids[answer.stop] not in labels[span]:
                raise ConfigError(
                    f"{where}: the tokenizer does not read {answer.stop} after an answer as one token, so the model "
                    "would not learn to stop. Set normalized to false for that token in its tokenizer.json."
                )
        return input_ids, labels, (omitted_tokens, omitted_labels)


@contextmanager
def _explaining_refusal(where: str) -> Iterator[None]:
    try:
        yield
    except TemplateRefusal as error:
        raise ConfigError(
            f"{where}: the chat template refuses it: {error}. Correct the row, or set data.chat_template."
        ) from None
