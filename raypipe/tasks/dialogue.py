"""Prompts with their completions, and chats: tokens in which only the answers are labelled."""

from typing import Any

import numpy as np
from jinja2 import TemplateError

from raypipe.data.cells import as_nested, as_text
from raypipe.data.labels import IGNORED
from raypipe.data.roles import Row
from raypipe.errors import ConfigError, first_line
from raypipe.tasks.hub_task import Columns

Message = dict[str, Any]
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def dialogue(row: Row, tokenizer: Any) -> tuple[Columns, str, str] | None:
    """The tokens and their labels; then the last answer, and what it follows. None if there is no answer."""
    values, where = row.values, row.where
    if "messages" in values:
        return _chat(_messages(values["messages"], where), 0, values.get("tools"), tokenizer, where)
    if isinstance(values["prompt"], list):
        before = _messages(values["prompt"], where)
        answer = values["completion"]
        after = _messages(answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}], where)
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
    return {"input_ids": ids, "labels": np.where(np.arange(len(ids)) < len(before), IGNORED, ids)}, prompt, completion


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

    def render(count: int, prompting: bool = False) -> str:
        try:
            options = {"tools": as_nested(tools) or None, "add_generation_prompt": prompting}
            return str(tokenizer.apply_chat_template(messages[:count], tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise ConfigError(f"{where}: the chat template refuses it: {first_line(error)}. Correct the row.") from None

    answers = [at for at, each in enumerate(messages) if each["role"] == "assistant" and at >= max(first, 1)]
    if not answers:
        return None
    text, spans = render(len(messages)), list[tuple[int, int]]()
    for at in answers:
        before, through = render(at, prompting=True), render(at + 1)
        if text.startswith(through) and through.startswith(before):
            spans.append((len(before), len(through)))
        else:
            spans.append(_searched(text, messages[: at + 1], tokenizer, where))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (starts, ends) = np.array(encoded["input_ids"]), np.array(encoded["offset_mapping"]).T
    labelled = np.any([(np.maximum(ends, starts + 1) > start) & (starts < end) for start, end in spans], axis=0)
    columns = {"input_ids": ids, "labels": np.where(labelled, ids, IGNORED)}
    return columns, text[: spans[-1][0]], messages[answers[-1]]["content"]


def _searched(text: str, messages: list[Message], tokenizer: Any, where: str) -> tuple[int, int]:
    """Some templates rewrite earlier turns. Then the last message is found by its content, with its end token."""
    start = end = 0
    for message in messages:
        content = message["content"].rpartition("</think>")[2].strip()
        if (start := text.find(content, end)) < 0:
            raise ConfigError(
                f"{where}: the chat template rewrites a message, so its answers can't be told from the rest. Give rows "
                "with a prompt and a completion as text."
            )
        end = start + len(content)
    closing = (len(token) for token in tokenizer.get_added_vocab() if text.startswith(token, end))
    return start, end + max(closing, default=0)
