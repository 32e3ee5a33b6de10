"""Finding the spans of a rendered chat that the model would generate: from each generation prompt to a stop token."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from raypipe.errors import ConfigError
from raypipe.tasks.chat.conversation import ASSISTANT, IMAGE, SYSTEM, TOOL, Conversation, Turn
from raypipe.tasks.chat.pieces import NO_TURN, Piece, PieceKind
from raypipe.tasks.chat.stops import StopTokens, match_any
from raypipe.tasks.chat.template import PROBE_ANSWER, PROBE_QUESTION, ChatTemplate, TemplateRefusal, match_length

_STUB = "Zstub"


class RenderedAnswer(NamedTuple):
    """A span of a rendered chat that the assistant has written."""

    turn: int
    start: int
    end: int
    """It lies beyond the text if the template leaves the chat open, and the stop token has to be added."""
    stop: str | None
    """The token that ends it, or None if the assistant's next message goes on in the same turn."""
    stop_position: int
    """Where that token is due. If the template has something else there, the label is still the stop token."""


@dataclass
class AnswerFinder:
    """Finds the answers of one chat."""

    conversation: Conversation
    template: ChatTemplate
    stops: StopTokens
    text: str
    """The rendered chat."""
    where: str
    _bridges: dict[str, str] = field(default_factory=dict)

    def find(self, pieces: list[Piece]) -> list[RenderedAnswer]:
        """Return the answers that are learnt, in the order of the text."""
        present = sorted((p for p in pieces if p.is_present and p.turn != NO_TURN), key=lambda piece: piece.start)
        # A turn has several runs of pieces if the template puts the results of its calls before its text.
        runs = [list(run) for _, run in groupby(present, key=lambda piece: piece.turn)]
        answers = []
        previous_end = 0
        for index, run in enumerate(runs):
            turn = self.conversation.turns[run[0].turn]
            if turn.role != ASSISTANT:
                previous_end = run[-1].end
                continue
            start = self._find_start(previous_end, run[0], runs[index - 1][0].turn if index else None)
            answer = self._find_end(start, run, runs[index + 1][0] if index + 1 < len(runs) else None)
            previous_end = answer.end
            if turn.is_learnt:
                answers.append(answer)
        return answers

    def _find_start(self, previous_end: int, first: Piece, previous_turn: int | None) -> int:
        """Return where the text stops following the generation prompt that the previous message would get."""
        if previous_turn is None:  # nothing prompts this answer, so only its own text is learnt
            return first.start
        start = self._follow(self._find_bridge(previous_turn), previous_end, first.start)
        if match_any(self.stops.ids).search(self.text, start, first.start):
            raise ConfigError(
                f"{self.where}: the chat template opens an answer in another way than its generation prompt does, so "
                "the answer can't be told from the rest. Set data.chat_template to one that does not."
            )
        return start

    def _find_bridge(self, index: int) -> str:
        """Return what the template writes from the end of the turn `index` to the end of a generation prompt."""
        turns = self.conversation.turns
        if turns[index].role == ASSISTANT:
            return self.template.generation_prompt
        first = index
        while first > 0 and turns[first].role == TOOL:  # a result needs its call
            first -= 1
        window = [replace(turn, content=PROBE_ANSWER.content, reasoning="") for turn in turns[first:index]]
        window = [replace(turn, content="") if turn.calls else turn for turn in window]
        last = turns[index]
        window.append(Turn(last.role, self._make_stub(last), call_id=last.call_id, extras=last.extras))
        if window[0].role not in (SYSTEM, PROBE_QUESTION.role):
            window.insert(0, PROBE_QUESTION)

        key = repr(window)
        if key not in self._bridges:
            self._bridges[key] = self._render_bridge(window) or self._render_bridge([Turn(PROBE_QUESTION.role, _STUB)])
        return self._bridges[key]

    def _make_stub(self, turn: Turn) -> str:
        """Return what stands for a turn's content. Where that has images, it keeps their places among the text."""
        if self.template.dialect.image_token is None or IMAGE not in turn.content:
            return _STUB
        return IMAGE.join(_STUB if part.strip() else part for part in turn.content.split(IMAGE))

    def _render_bridge(self, window: list[Turn]) -> str:
        try:
            text = self.template.render(Conversation(tuple(window), self.conversation.tools), True)
        except TemplateRefusal:
            return ""
        if not self.template.dialect.image_token or IMAGE not in window[-1].content:
            return text.partition(_STUB)[2]
        return match_any([_STUB, self.template.dialect.image_token]).split(text)[-1]

    def _find_end(self, start: int, run: list[Piece], following: Piece | None) -> RenderedAnswer:
        """Return the answer that begins at `start` and has the pieces `run`."""
        last = run[-1]
        is_call = any(piece.kind is PieceKind.CALL for piece in run)
        ending = self.stops.after_call if is_call else self.stops.after_text
        limit = len(self.text) if following is None else following.start
        stop = match_any(self.stops.ids).search(self.text, last.end, limit)
        if stop is not None:
            space = ending.space if ending and self.text.startswith(ending.space, stop.end()) else ""
            return RenderedAnswer(last.turn, start, stop.end() + len(space), stop[0], stop.start())
        goes_on = following is not None and self.conversation.turns[following.turn].role == ASSISTANT
        if goes_on and self.template.generation_prompt.strip() not in self.text[last.end : limit]:
            return RenderedAnswer(last.turn, start, limit, None, limit)
        if ending is None or (is_call and following is not None):
            raise self._no_stop_error(is_call)
        if following is None:
            return RenderedAnswer(last.turn, start, limit + len(ending.stop), ending.stop, limit)
        # The template has another token here once a message follows, as gpt-oss's does, or none at all.
        position = self._follow(ending.lead, last.end, limit)
        return RenderedAnswer(last.turn, start, position, ending.stop, position)

    def _follow(self, expected: str, start: int, limit: int) -> int:
        """Return how far the text follows `expected` after a piece that ends at `start`, but for its white space."""
        gap = self.text[start:limit]
        spaces = len(gap) - len(gap.lstrip()) - (len(expected) - len(expected.lstrip()))
        return start + match_length(expected, gap, max(spaces, 0))

    def _no_stop_error(self, is_call: bool) -> ConfigError:
        fix = "Set data.chat_template to one that does"
        if self.stops.missing_tokens:
            tokens = ", ".join(f'"{token}"' for token in self.stops.missing_tokens)
            fix = f"Its markers are not tokens of this model, so add them: 'data.add_tokens=[{tokens}]'"
        return ConfigError(
            f"{self.where}: the chat template does not end {'a call' if is_call else 'an answer'} with a token at "
            f"which generation can stop. {fix}."
        )
