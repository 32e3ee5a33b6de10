"""Finding the tokens with which a chat template ends an answer, and at which generation must therefore stop."""

import os
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from raypipe.tasks.chat.conversation import Turn
from raypipe.tasks.chat.template import (
    PROBE_ANSWER,
    PROBE_ARGUMENT,
    PROBE_CALL,
    PROBE_QUESTION,
    PROBE_RESULT,
    TAG,
    ChatTemplate,
)


class Ending(NamedTuple):
    """How a template ends one kind of the assistant's turns."""

    stop: str
    """The token at which generation stops."""
    space: str = ""
    """The white space that the template puts after that token. It is labelled too, as in other trainers."""
    lead: str = ""
    """What comes between a text and the place of the stop token, for a template that does not always write one."""


class StopTokens(NamedTuple):
    """What stops generation under one template."""

    ids: dict[str, int]
    """The id of every token that stops generation, by its text."""
    after_text: Ending | None
    """None if the template has no token to end an answer with."""
    after_call: Ending | None
    missing_tokens: list[str]
    """The template's markers that are not tokens of the tokenizer."""
    only_appends: bool
    """Whether each answer continues its generation prompt, ends at its stop token, and stays as it is later on."""

    @property
    def written(self) -> list[str]:
        """The stop tokens with which answers and calls end."""
        return list(dict.fromkeys(ending.stop for ending in (self.after_text, self.after_call) if ending))


class _Gaps(NamedTuple):
    """What a template writes after one of the assistant's turns."""

    when_last: str
    before_next: str
    """Up to the text of the next message."""

    @property
    def common(self) -> str:
        return os.path.commonprefix(self)  # noqa: RUF071


def find_stop_tokens(template: ChatTemplate, model_stop_ids: Collection[int]) -> StopTokens:
    """Return the model's stop tokens, with those that the template ends its answers with."""
    tokenizer = template.tokenizer
    markers = {token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    stops = {text: index for text, index in markers.items() if index in model_stop_ids or text == tokenizer.eos_token}

    follow_up = Turn(PROBE_QUESTION.role, "Zfollow")
    text_gaps = _find_gaps(template, PROBE_ANSWER, PROBE_ANSWER.content, follow_up)
    after_text = _choose_ending(text_gaps, markers, stops, has_closing_marker=True)
    if after_text is None and tokenizer.eos_token in stops and not re.search(TAG, "".join(text_gaps)):
        after_text = Ending(tokenizer.eos_token, lead=text_gaps.common)  # a template of plain words
    after_call = None
    if after_text is not None:
        stops[after_text.stop] = markers[after_text.stop]
        call_gaps = _find_gaps(template, PROBE_CALL, PROBE_ARGUMENT, PROBE_RESULT)
        after_call = _choose_ending(call_gaps, markers, stops, after_text.stop in text_gaps.when_last)
    if after_call is not None:
        stops[after_call.stop] = markers[after_call.stop]

    short = template.try_render(PROBE_QUESTION, PROBE_ANSWER)
    longer = template.try_render(PROBE_QUESTION, PROBE_ANSWER, follow_up, PROBE_ANSWER)
    missing = [tag for tag in dict.fromkeys(re.findall(TAG, longer)) if tag not in markers]
    prompt = template.try_render(PROBE_QUESTION, add_generation_prompt=True)
    ends_at_stop = after_text is not None and short.endswith(after_text.stop + after_text.space)
    only_appends = longer.startswith(short) and short.startswith(prompt) and ends_at_stop
    return StopTokens(stops, after_text, after_call, missing, only_appends)


def match_any(texts: Collection[str]) -> re.Pattern[str]:
    """Return the pattern that matches the longest of `texts` that it can."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or r"(?!)")


def _find_gaps(template: ChatTemplate, answer: Turn, last_word: str, following: Turn) -> _Gaps:
    when_last = template.try_render(PROBE_QUESTION, answer).partition(last_word)[2]
    rest = template.try_render(PROBE_QUESTION, answer, following).partition(last_word)[2]
    return _Gaps(when_last, rest.partition(following.content)[0])


def _choose_ending(
    gaps: _Gaps, markers: Mapping[str, int], stops: Mapping[str, int], has_closing_marker: bool
) -> Ending | None:
    """Return the ending that the gaps show, with one of the known `stops` if they have any."""
    find_stops = match_any(stops).findall
    find_markers = match_any(markers).findall
    candidates = []
    if has_closing_marker and not find_stops(gaps.before_next):
        # As when a base model is given a template. Some always add a generation prompt, whose markers, such as
        # <|start_header_id|>, then follow the closing one in both gaps.
        closing = find_markers(gaps.common)
        candidates += [marker for marker in closing if "start" not in marker.lower()][-1:]
    candidates += find_stops(gaps.when_last)[:1]
    # In GLM's templates nothing closes an answer, and generation stops at the marker that opens the next message.
    candidates += find_stops(gaps.before_next)[:1]
    if has_closing_marker:
        candidates += find_markers(gaps.when_last)[-1:]
    if not has_closing_marker or not gaps.when_last.strip():
        candidates += find_markers(gaps.before_next[len(gaps.common) :])[:1]
    if not candidates:
        return None
    lead, _, rest = gaps.when_last.partition(candidates[0])
    return Ending(candidates[0], space=rest[: len(rest) - len(rest.lstrip())], lead=lead)
