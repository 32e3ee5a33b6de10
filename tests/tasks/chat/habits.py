"""Chat templates with the habits of real ones, and a plain reference for the text and the labels of each.

A chat is a dict with `system`, `tools` and `turns`. A turn has `role`, `text`, `thought`, `calls` and `learnt`.
"""

import json
from typing import NamedTuple

END = "</s>"
USER = "<extra_id_0>"
RESULT = "<extra_id_1>"
PAUSE = "<extra_id_2>"


class Habits(NamedTuple):
    arguments_as_text: bool = False  # DeepSeek-V3
    nine_character_ids: bool = False  # Mistral
    content_in_parts: bool = False  # Idefics3
    quotes_results: bool = False  # Llama 3.1, gpt-oss
    trims: bool = False  # Llama 3, Gemma
    thoughts: str = "unknown"  # or "all"; or "last", as Qwen3; or "stripped", as R1
    opens_thought: bool = False  # its generation prompt ends in <think>
    ending: str = "closed"  # or "open", as GLM; or "paused", as gpt-oss, which ends earlier answers in another token


HABITS = {
    "plain": Habits(),
    "arguments-as-text": Habits(arguments_as_text=True),
    "ids": Habits(nine_character_ids=True),
    "parts": Habits(content_in_parts=True, trims=True),
    "all-thoughts": Habits(thoughts="all"),
    "last-thought": Habits(thoughts="last", opens_thought=True),
    "stripped": Habits(thoughts="stripped"),
    "stripped-but-asked": Habits(thoughts="stripped", opens_thought=True),
    "open": Habits(ending="open", trims=True),
    "paused": Habits(ending="paused", quotes_results=True),
}


def template(habits):
    """Return the Jinja source. Like many real templates, it skips the roles that it does not know."""
    content = "m.content[0].text" if habits.content_in_parts else "m.content"
    if habits.thoughts == "stripped":
        content += ".split('</think>')[-1].lstrip('\\n')"
    if habits.trims:
        content += "|trim"
    thought = {
        "all": "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}",
        "last": "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}",
    }.get(habits.thoughts, "")
    arguments = "'' + c.function.arguments" if habits.arguments_as_text else "c.function.arguments|tojson"
    result = "{{ text|tojson }}" if habits.quotes_results else "{{ text }}"
    check_id = "{% if c.id|length != 9 %}{{ raise_exception('Bad id') }}{% endif %}" * habits.nine_character_ids
    ending = {
        "closed": END + "{{ '\\n' }}",
        "open": "",
        "paused": "{{ '" + END + "' if loop.last or m.tool_calls else '" + PAUSE + "' }}",
    }[habits.ending]
    return (
        "{% if tools %}Tools: {{ tools|map(attribute='function.name')|join(' ') }};{% endif %}"
        "{% for m in messages %}{% set text = " + content + " %}"
        "{% if m.role == 'system' %}<s>system {{ text }}"
        "{% elif m.role == 'user' %}" + USER + "{{ text }}"
        "{% elif m.role == 'tool' %}"
        + RESULT
        + result
        + "{% elif m.role == 'assistant' %}<s>{{ 'bot\\n' }}"
        + thought
        + "{{ text }}"
        "{% for c in m.tool_calls or [] %}"
        + check_id
        + "[{{ c.function.name }} {{ "
        + arguments
        + " }}]{% endfor %}"
        + ending
        + "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<s>{{ 'bot\\n' }}" + "<think>" * habits.opens_thought + "{% endif %}"
    )


def expected_parts(chat, habits):
    """Return the chat's text in parts, each with what is learnt there: None, True for itself, or another token."""
    clean = str.strip if habits.trims else str
    parts = []
    if chat["tools"]:
        parts.append((f"Tools: {' '.join(tool['name'] for tool in chat['tools'])};", None))
    if chat["system"]:
        parts.append((f"<s>system {clean(chat['system'])}", None))
    opener_label = None
    for index, turn in enumerate(chat["turns"]):
        if turn["role"] != "assistant":
            text = clean(turn["text"])
            if habits.quotes_results and turn["role"] == "tool":
                text = json.dumps(text, ensure_ascii=False)
            parts += [(USER if turn["role"] == "user" else RESULT, opener_label), (text, None)]
            opener_label = None
            continue
        is_last = index == len(chat["turns"]) - 1
        label = turn["learnt"] or None
        parts.append(("<s>bot\n", None))
        if (habits.thoughts == "all" and turn["thought"]) or (habits.thoughts == "last" and is_last):
            parts += [("<think>", None if habits.opens_thought else label), (f"{turn['thought']}</think>", label)]
        elif habits.opens_thought and is_last and turn["thought"]:
            parts += [("<think>", None), (f"{turn['thought']}\n</think>\n\n", label)]
        calls = "".join(f"[{name} {json.dumps(arguments, ensure_ascii=False)}]" for name, arguments in turn["calls"])
        parts.append((clean(turn["text"]) + calls, label))
        if habits.ending == "closed":
            parts.append((END + "\n", label))
        elif habits.ending == "paused":
            parts.append((END, label) if is_last or calls else (PAUSE, label and END))
        elif is_last:
            parts.append((RESULT if calls else USER, label))
        else:
            opener_label = label
    return parts


def expected_columns(chat, habits, tokenizer):
    """Return the ids and the labels. A token is learnt if any of its characters is."""
    parts = expected_parts(chat, habits)
    by_character = [label for text, label in parts for _ in text]
    encoded = tokenizer("".join(text for text, _ in parts), add_special_tokens=False, return_offsets_mapping=True)
    labels = []
    for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
        label = next(filter(None, by_character[start:end]), None)
        labels.append(-100 if label is None else token if label is True else tokenizer.convert_tokens_to_ids(label))
    return encoded["input_ids"], labels
