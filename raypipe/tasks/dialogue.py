"""Prompts with their completions, and chats: tokens in which only the answers are labelled."""

import re
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
from jinja2 import TemplateError

from raypipe.data.cells import as_nested, as_text
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.roles import Row
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.tasks.hub_task import Columns
from raypipe.tasks.tokenized import require_offsets

Message = dict[str, Any]
_MARK = "\ue000"
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def dialogue(row: Row, tokenizer: Any) -> tuple[Columns, str, str] | None:
    """The tokens and their labels; then the last answer, and what it follows. None if there is no answer."""
    values, where = row.values, row.where
    if "messages" in values:
        return _chat(_messages(values["messages"], where), 0, values.get("tools"), tokenizer, where)
    if isinstance(values["prompt"], list) or _are_messages(as_nested(values["prompt"])):
        before, answer = _messages(values["prompt"], where), values["completion"]
        is_listed = isinstance(answer, list) or _are_messages(as_nested(answer))
        after = _messages(answer if is_listed else [{"role": "assistant", "content": answer}], where)
        return _chat(before + after, len(before), None, tokenizer, where)
    prompt, completion, more = (as_text(values.get(role), where, role) for role in ("prompt", "completion", "input"))
    return (
        _completed(f"{prompt}\n\n{more}" if more.strip() else prompt, completion, tokenizer)
        if completion.strip()
        else None
    )


def with_end(ids: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def _completed(prompt: str, completion: str, tokenizer: Any) -> tuple[Columns, str, str]:
    """The prompt keeps the tokens that it has on its own, as it will when the model is used."""
    before, both = (tokenizer(text, verbose=False)["input_ids"] for text in (prompt, prompt + completion))
    if before[-1:] == both[-1:] == [tokenizer.eos_token_id] and len(before) > 1:  # the tokenizer added it
        before = before[:-1]
    if both[: len(before)] != before:
        both = before + tokenizer(completion, add_special_tokens=False, verbose=False)["input_ids"]
    ids = np.array(with_end(both, tokenizer))
    return (
        {"input_ids": ids, "labels": np.where(np.arange(len(ids)) < len(before), IGNORE_INDEX, ids)},
        prompt,
        completion,
    )


def _messages(value: Any, where: str) -> list[Message]:
    found = []
    for each in value if isinstance(value := as_nested(value) or [], list) else [None]:
        if not isinstance(each, dict) or not isinstance(speaker := each.get("role") or each.get("from"), str):
            raise ConfigError(
                f'{where}: messages should be a list like [{{"role": "user", "content": "Hello"}}], not {value!r:.60}.'
            )
        content, speaker = each.get("content", each.get("value")), speaker.strip().lower()
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        others = {key: part for key, part in each.items() if part is not None}  # Parquet fills in what a message lacks
        found.append(others | {"role": _SPEAKERS.get(speaker, speaker), "content": as_text(content, where, "messages")})
    return found


def _chat(
    messages: list[Message], first: int, tools: Any, tokenizer: Any, where: str
) -> tuple[Columns, str, str] | None:
    """The assistant's messages from number `first` on are the answers."""
    if not tokenizer.chat_template:
        raise ConfigError(
            f"{where} holds messages, but this model's tokenizer has no chat template. Use a model that is made for "
            "chat, or give rows with a prompt and a completion."
        )

    require_offsets(tokenizer, where)

    def render(turns: list[Message], prompting: bool = False) -> str:
        try:
            options = {"tools": as_nested(tools) or None, "add_generation_prompt": prompting}
            return str(tokenizer.apply_chat_template(turns, tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise ConfigError(f"{where}: the chat template refuses it: {first_line(error)}. Correct the row.") from None

    answers = [at for at, each in enumerate(messages) if each["role"] == "assistant" and at >= max(first, 1)]
    if not answers:
        return None
    text, spans = render(messages), list[tuple[int, int]]()
    for at in answers:
        before, through = render(messages[:at], prompting=True), render(messages[: at + 1])
        if text.startswith(through) and through.startswith(before):
            spans.append((len(before), len(through)))
        else:
            marked = render([each | {"content": _MARK} if each is messages[at] else each for each in messages])
            spans.append(_differing(text, marked, tokenizer, where))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (starts, ends) = np.array(encoded["input_ids"]), np.array(encoded["offset_mapping"]).T
    labelled = np.any([(np.maximum(ends, starts + 1) > start) & (starts < end) for start, end in spans], axis=0)
    columns = {"input_ids": ids, "labels": np.where(labelled, ids, IGNORE_INDEX)}
    return columns, text[: spans[-1][0]], messages[answers[-1]]["content"]


def _differing(text: str, marked: str, tokenizer: Any, where: str) -> tuple[int, int]:
    """For templates that rewrite earlier turns: from where a mark in the answer's place shows, to the turn's end."""
    specials = "|".join(re.escape(each.content) for each in tokenizer.added_tokens_decoder.values() if each.special)
    start, tail = (sum(takewhile(bool, map(eq, text[::way], marked[::way]))) for way in (1, -1))
    if _MARK not in marked or not (closing := re.compile(specials).search(text, max(start, len(text) - tail))):
        raise ConfigError(
            f"{where}: the chat template rewrites a message, so its answers can't be told from the rest. Give rows "
            "with a prompt and a completion as text."
        )
    return start, closing.end()


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "role" in each for each in value)
