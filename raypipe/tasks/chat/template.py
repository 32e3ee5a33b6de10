"""Rendering a `Conversation` with a chat template, in the dialect of messages that the template reads."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from raypipe.messages import first_line
from raypipe.tasks.chat.conversation import ASSISTANT, IMAGE, TOOL, USER, Conversation, ToolCall, Turn
from raypipe.tasks.chat.messages import REASONING_KEYS

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
"""What a template's markers look like, be they tokens or not."""
_UNIT = re.compile(rf"{TAG}|\d+|.", re.DOTALL)

# The texts of the small chats that show how a template behaves. No template has them by itself.
PROBE_QUESTION = Turn(USER, "Zquestion")
PROBE_ANSWER = Turn(ASSISTANT, "Zanswer")
PROBE_ARGUMENT = "Zargument"
PROBE_CALL = Turn(ASSISTANT, calls=(ToolCall("zfunction", {"zkey": PROBE_ARGUMENT}),))
PROBE_RESULT = Turn(TOOL, "Zresult")
PROBE_TOOL = {
    "name": "zfunction",
    "description": "Zdescription",
    "parameters": {
        "type": "object",
        "properties": {"zkey": {"type": "string", "description": "Zdescription"}},
        "required": ["zkey"],
    },
}


class TemplateRefusal(Exception):
    """The template has raised an error. The message is that error's."""


class Dialect(NamedTuple):
    """The ways in which templates differ in the messages that they take."""

    content_in_parts: bool = False
    """Whether a text must be a list of parts, as for most models that also take images."""
    arguments_as_text: bool = False
    """Whether the arguments of a call must be JSON text, and not an object."""
    null_content: bool = False
    """Whether a message that only calls a tool must have None as its content."""
    call_ids: str = "given"
    """Whether calls have only the ids that are "given", or missing ones are "added", or all are "replaced"."""
    has_calls: bool = False
    """Whether the template writes calls at all."""
    has_reasoning: bool = False
    """Whether it writes a message's reasoning, and so wants that apart from the content."""
    image_token: str | None = None
    """What stands for an image in the rendered chat, or None if the task reads no images."""
    has_image_parts: bool = False
    """Whether the template writes that token for a part of the type "image". If not, it goes into the text."""


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template."""

    tokenizer: Any
    dialect: Dialect

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        """Return the conversation as one text, or raise `TemplateRefusal`."""
        messages = list(self._write_messages(conversation))
        tools = [{"type": "function", "function": tool} for tool in conversation.tools]
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateRefusal(first_line(error)) from None
        return str(text)

    def try_render(self, *turns: Turn, add_generation_prompt: bool = False) -> str:
        """Return the text of a probe, or "" if the template refuses it."""
        tools = (PROBE_TOOL,) if any(turn.calls for turn in turns) else ()
        try:
            return self.render(Conversation(turns, tools), add_generation_prompt)
        except TemplateRefusal:
            return ""

    @cached_property
    def generation_prompt(self) -> str:
        """What the template adds to a question to have it answered."""
        with_prompt = self.try_render(PROBE_QUESTION, add_generation_prompt=True)
        return with_prompt[match_length(self.try_render(PROBE_QUESTION), with_prompt, 0) :]

    def _write_messages(self, conversation: Conversation) -> Iterator[dict[str, Any]]:
        unanswered: list[tuple[ToolCall, str | None]] = []
        num_calls = 0
        for turn in conversation.turns:
            message = turn.extras | {"role": turn.role, "content": self._write_content(turn)}
            if turn.reasoning:
                message |= dict.fromkeys(REASONING_KEYS, turn.reasoning)
            if turn.calls:
                ids = [self._choose_id(call, number) for number, call in enumerate(turn.calls, num_calls + 1)]
                num_calls += len(ids)
                unanswered = list(zip(turn.calls, ids, strict=True))
                message["tool_calls"] = [self._write_call(call, call_id) for call, call_id in unanswered]
            elif turn.role == TOOL:
                message = _link_to_call(turn, unanswered) | message
            yield message

    def _write_content(self, turn: Turn) -> Any:
        if self.dialect.null_content and turn.calls and not turn.content:
            return None
        content = turn.content
        if self.dialect.image_token is not None and IMAGE in content:
            if self.dialect.has_image_parts:
                return [_write_part(text) for text in re.split(f"({IMAGE})", content) if text]
            content = content.replace(IMAGE, self.dialect.image_token)
        if self.dialect.content_in_parts:
            return [{"type": "text", "text": content}]
        return content

    def _choose_id(self, call: ToolCall, number: int) -> str | None:
        if self.dialect.call_ids == "replaced" or (self.dialect.call_ids == "added" and call.id is None):
            return f"call{number:05}"  # Mistral's templates want nine letters or digits
        return call.id

    def _write_call(self, call: ToolCall, call_id: str | None) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.dialect.arguments_as_text else call.arguments
        written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return written if call_id is None else {"id": call_id} | written


def _write_part(text: str) -> dict[str, str]:
    return {"type": "image"} if text == IMAGE else {"type": "text", "text": text}


def match_length(expected: str, text: str, start: int) -> int:
    """Return how far `text` follows `expected` from `start` on. A tag matches only whole, and any number another."""
    position = start
    for expected_unit, unit in zip(_UNIT.finditer(expected), _UNIT.finditer(text, start), strict=False):
        if expected_unit[0] != unit[0] and not (expected_unit[0].isdigit() and unit[0].isdigit()):
            break
        position = unit.end()
    return position


def _link_to_call(result: Turn, unanswered: list[tuple[ToolCall, str | None]]) -> dict[str, Any]:
    """Take the call that `result` answers out of `unanswered`, and return the keys by which a result names it."""
    call_id = result.call_id
    keys = {}
    if unanswered:
        index = next((index for index, (call, _) in enumerate(unanswered) if call.id == result.call_id), 0)
        call, written_id = unanswered.pop(index)
        call_id = written_id or call_id
        keys["name"] = call.name
    return keys if call_id is None else keys | {"tool_call_id": call_id}


def find_dialect(tokenizer: Any, image_token: str | None = None) -> Dialect:
    """Return the plainest dialect in which the tokenizer's template writes a probe's text and its call properly."""
    plain = Dialect()
    if PROBE_ANSWER.content not in ChatTemplate(tokenizer, plain).try_render(PROBE_QUESTION, PROBE_ANSWER):
        in_parts = Dialect(content_in_parts=True)
        if PROBE_ANSWER.content in ChatTemplate(tokenizer, in_parts).try_render(PROBE_QUESTION, PROBE_ANSWER):
            plain = in_parts
    thinking = replace(PROBE_ANSWER, reasoning="Zreasoning")
    has_reasoning = thinking.reasoning in ChatTemplate(tokenizer, plain).try_render(PROBE_QUESTION, thinking)
    plain = plain._replace(has_reasoning=has_reasoning, image_token=image_token)
    if image_token is not None:
        question = replace(PROBE_QUESTION, content=IMAGE + PROBE_QUESTION.content)
        text = ChatTemplate(tokenizer, plain._replace(has_image_parts=True)).try_render(question)
        plain = plain._replace(has_image_parts=image_token in text and PROBE_QUESTION.content in text)

    call_with_id = replace(PROBE_CALL, calls=(PROBE_CALL.calls[0]._replace(id="call_1"),))
    for call_ids, null_content, as_text in product(("given", "added", "replaced"), (False, True), (False, True)):
        dialect = plain._replace(arguments_as_text=as_text, null_content=null_content, call_ids=call_ids)
        template = ChatTemplate(tokenizer, dialect)
        texts = [template.try_render(PROBE_QUESTION, call, PROBE_RESULT) for call in (PROBE_CALL, call_with_id)]
        if all(map(_has_proper_call, texts)):
            return dialect._replace(has_calls=True)
    return plain


def _has_proper_call(text: str) -> bool:
    """Return whether the probe's argument is in `text`, neither encoded twice nor as Python prints a dict."""
    improper = (f'\\"{PROBE_ARGUMENT}\\"', f"'zkey': '{PROBE_ARGUMENT}'")
    return PROBE_ARGUMENT in text and not any(form in text for form in improper)
