"""Tokenizing chats, and prompts with their completions, so that only the answers are labelled."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from raypipe.data.cells import as_text, parse_nested
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.roles import Row
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.tasks.common.token_task import require_offsets
from raypipe.tasks.hub_task import Columns

ChatMessage = dict[str, Any]
"""A message as a chat template takes it: a `role`, a `content`, and any other keys that the user gave."""
_SPEAKER_ALIASES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_PLACEHOLDER = "\ue000"
"""A private-use character that replaces an answer, to reveal where the template puts it."""


class EncodedDialogue(NamedTuple):
    """A tokenized chat, or a tokenized prompt with its completion."""

    columns: Columns
    """`input_ids`, and `labels` that are -100 outside the answers."""
    prompt: str
    """All text before the last answer."""
    answer: str
    """The last answer."""


def encode_dialogue(row: Row, tokenizer: Any) -> EncodedDialogue | None:
    """Tokenize a row that has `messages`, or a `prompt` and a `completion`. Return None if it has no answer."""
    where, values = row
    if "messages" in values:
        messages = _parse_messages(values["messages"], where)
        return _encode_chat(messages, _ChatTemplate(tokenizer, values.get("tools"), where))

    if _holds_messages(values["prompt"]):
        prompt_messages = _parse_messages(values["prompt"], where)
        reply = values["completion"]
        if not _holds_messages(reply):
            reply = [{"role": "assistant", "content": reply}]
        messages = prompt_messages + _parse_messages(reply, where)
        template = _ChatTemplate(tokenizer, tools=None, where=where)
        return _encode_chat(messages, template, num_prompt_messages=len(prompt_messages))

    prompt = as_text(values.get("prompt"), where, "prompt")
    completion = as_text(values.get("completion"), where, "completion")
    extra_input = as_text(values.get("input"), where, "input")
    if not completion.strip():
        return None
    if extra_input.strip():
        prompt = f"{prompt}\n\n{extra_input}"
    return _encode_completion(prompt, completion, tokenizer)


def append_eos(ids: list[int], tokenizer: Any) -> list[int]:
    """Return `ids` with the end token at their end, unless it is there already or the tokenizer has none."""
    eos_id = tokenizer.eos_token_id
    if eos_id is None or ids[-1:] == [eos_id]:
        return ids
    return [*ids, eos_id]


def _encode_completion(prompt: str, completion: str, tokenizer: Any) -> EncodedDialogue:
    """Tokenize plain text. The prompt keeps the tokens that it has alone, as it will when the model is used."""
    prompt_ids = tokenizer(prompt, verbose=False)["input_ids"]
    joint_ids = tokenizer(prompt + completion, verbose=False)["input_ids"]
    tokenizer_appends_eos = prompt_ids[-1:] == joint_ids[-1:] == [tokenizer.eos_token_id]
    if tokenizer_appends_eos and len(prompt_ids) > 1:
        prompt_ids = prompt_ids[:-1]
    if joint_ids[: len(prompt_ids)] != prompt_ids:  # A token spans the border between the two.
        joint_ids = prompt_ids + tokenizer(completion, add_special_tokens=False, verbose=False)["input_ids"]

    input_ids = np.array(append_eos(joint_ids, tokenizer))
    labels = np.where(np.arange(len(input_ids)) < len(prompt_ids), IGNORE_INDEX, input_ids)
    return EncodedDialogue({"input_ids": input_ids, "labels": labels}, prompt=prompt, answer=completion)


def _holds_messages(value: Any) -> bool:
    """Return whether a cell is a list, or the text of a list of messages."""
    if isinstance(value, list):
        return True
    parsed = parse_nested(value)
    if not isinstance(parsed, list) or not parsed:
        return False
    return all(isinstance(item, dict) and "role" in item for item in parsed)


def _parse_messages(value: Any, where: str) -> list[ChatMessage]:
    """Return a cell's messages, whether they are written with `role` and `content` or with `from` and `value`."""
    items = parse_nested(value) or []
    if not isinstance(items, list):
        raise _not_messages_error(items, where)
    messages = []
    for item in items:
        if not isinstance(item, dict):
            raise _not_messages_error(items, where)
        speaker = item.get("role") or item.get("from")
        if not isinstance(speaker, str):
            raise _not_messages_error(items, where)
        speaker = speaker.strip().lower()

        # Parquet fills in None for the keys that only other messages have.
        message = {key: field for key, field in item.items() if field is not None}
        message["role"] = _SPEAKER_ALIASES.get(speaker, speaker)
        message["content"] = _parse_content(item.get("content", item.get("value")), where)
        messages.append(message)
    return messages


def _parse_content(content: Any, where: str) -> str:
    """Return a message's text, which may be given as a list of pieces like {"type": "text", "text": ...}."""
    if isinstance(content, list) and all(isinstance(piece, dict) and "text" in piece for piece in content):
        content = "".join(str(piece["text"]) for piece in content)
    return as_text(content, where, "messages")


def _not_messages_error(value: Any, where: str) -> ConfigError:
    return ConfigError(
        f'{where}: messages should be a list like [{{"role": "user", "content": "Hello"}}], not {value!r:.60}.'
    )


@dataclass(frozen=True)
class _ChatTemplate:
    """A tokenizer's chat template, as it is applied to one row."""

    tokenizer: Any
    tools: Any
    """The row's cell that lists the tools which the assistant may call, if any."""
    where: str
    """The row's location, for errors."""

    def check_usable(self) -> None:
        """Raise a `ConfigError` if the tokenizer has no template, or cannot locate the answers."""
        if not self.tokenizer.chat_template:
            raise ConfigError(
                f"{self.where} holds messages, but this model's tokenizer has no chat template. Use a model that is "
                "made for chat, or give rows with a prompt and a completion."
            )
        require_offsets(self.tokenizer, self.where)

    def render(self, messages: list[ChatMessage], add_generation_prompt: bool = False) -> str:
        """Return the messages as one text."""
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                tools=parse_nested(self.tools) or None,
                add_generation_prompt=add_generation_prompt,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{self.where}: the chat template refuses it: {first_line(error)}. Correct the row."
            ) from None
        return str(text)

    def find_answer(self, messages: list[ChatMessage], index: int, text: str) -> tuple[int, int]:
        """Return where `messages[index]` starts in the rendered `text`, and where its turn ends, in characters."""
        before_answer = self.render(messages[:index], add_generation_prompt=True)
        through_answer = self.render(messages[: index + 1])
        if text.startswith(through_answer) and through_answer.startswith(before_answer):
            return len(before_answer), len(through_answer)
        return self._find_rewritten_answer(messages, index, text)

    def _find_rewritten_answer(self, messages: list[ChatMessage], index: int, text: str) -> tuple[int, int]:
        """Locate an answer under a template that writes a turn differently once others follow it.

        The chat is rendered again with a placeholder for the answer. The answer starts where the two texts first
        differ, and its turn ends with the first special token after their last difference.
        """
        marked_messages = list(messages)
        marked_messages[index] = messages[index] | {"content": _PLACEHOLDER}
        marked_text = self.render(marked_messages)
        start = _common_prefix_length(text, marked_text)
        end = len(text) - _common_prefix_length(text[::-1], marked_text[::-1])

        added_tokens = self.tokenizer.added_tokens_decoder.values()
        special_token = re.compile("|".join(re.escape(token.content) for token in added_tokens if token.special))
        end_of_turn = special_token.search(text, max(start, end))
        if _PLACEHOLDER not in marked_text or end_of_turn is None:
            raise ConfigError(
                f"{self.where}: the chat template rewrites a message, so its answers can't be told from the rest. "
                "Give rows with a prompt and a completion as text."
            )
        return start, end_of_turn.end()


def _common_prefix_length(first: str, second: str) -> int:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


def _encode_chat(
    messages: list[ChatMessage], template: _ChatTemplate, num_prompt_messages: int = 0
) -> EncodedDialogue | None:
    """Tokenize a chat, and label the assistant's messages, except in the prompt and at the very start."""
    template.check_usable()
    candidates = range(max(num_prompt_messages, 1), len(messages))
    answer_indices = [index for index in candidates if messages[index]["role"] == "assistant"]
    if not answer_indices:
        return None
    text = template.render(messages)
    answer_spans = [template.find_answer(messages, index, text) for index in answer_indices]

    encoded = template.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    input_ids = np.array(encoded["input_ids"])
    token_starts, token_ends = np.array(encoded["offset_mapping"]).T
    token_ends = np.maximum(token_ends, token_starts + 1)  # A token may be reported as covering no characters.
    is_answer = np.zeros(len(input_ids), bool)
    for start, end in answer_spans:
        is_answer |= (token_ends > start) & (token_starts < end)

    last_answer_start, _ = answer_spans[-1]
    return EncodedDialogue(
        {"input_ids": input_ids, "labels": np.where(is_answer, input_ids, IGNORE_INDEX)},
        prompt=text[:last_answer_start],
        answer=messages[answer_indices[-1]]["content"],
    )
