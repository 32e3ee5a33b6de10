"""Random chats have the tokens and the labels of a plain reference, in every layout and type of file."""

import json
import random

import pandas as pd
import pytest

from tests import samples
from tests.harness import prepared_of
from tests.tasks.chat.habits import HABITS, expected_columns, template

# Some of these are also in the templates, in the marks by which texts are found, or escaped in JSON.
WORDS = ["a", "bot", "system", "Tools:", "tide", "zqx0s", '"so"', "é雪", "7", "{{ x }}", "a\nb", "\\", "None", "[x]"]
TOOLS = [
    {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}},
    {"name": "add", "parameters": {"type": "object", "properties": {"terms": {"type": "array"}}}},
]


def random_chat(rng):
    def text():
        return (
            rng.choice(["", "", " "]) + " ".join(rng.choices(WORDS, k=rng.randint(1, 4))) + rng.choice(["", "", "\n"])
        )

    def turn(role, text, calls=()):
        thought = rng.choice(["", rng.choice(WORDS)]) if role == "assistant" and not calls else ""
        return {"role": role, "text": text, "thought": thought, "calls": calls, "learnt": rng.random() < 0.8}

    def call():
        return rng.choice([("tide", {"port": text()}), ("add", {"terms": [rng.randint(0, 9), 2]})])

    tools = rng.choice([[], TOOLS])
    turns = []
    for _ in range(rng.randint(1, 3)):
        turns.append(turn("user", text()))
        for _ in range(rng.randint(0, 2) if tools else 0):
            calls = [call() for _ in range(rng.randint(1, 2))]
            turns += [turn("assistant", "", calls), *(turn("tool", text()) for _ in calls)]
        turns.append(turn("assistant", text().lstrip()))
    last = rng.choice([index for index, turn in enumerate(turns) if turn["role"] == "assistant"])
    turns[last]["learnt"] = True
    return {"system": rng.choice(["", text()]), "tools": tools, "turns": turns[: last + 1]}


def as_messages(chat, system_role="system", write_content=str, write_arguments=dict):
    messages = [{"role": system_role, "content": write_content(chat["system"])}] * bool(chat["system"])
    for turn in chat["turns"]:
        message = {"role": turn["role"], "content": write_content(turn["text"]) if turn["text"] else None}
        if turn["calls"]:
            functions = [{"name": name, "arguments": write_arguments(arguments)} for name, arguments in turn["calls"]]
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        if turn["thought"]:
            message["reasoning_content"] = turn["thought"]
        if turn["role"] == "assistant":
            message["weight"] = int(turn["learnt"])
        messages.append(message)
    return messages


def wrapped_tools(chat):
    return [{"type": "function", "function": tool} for tool in chat["tools"]]


def transformers_row(chat):
    return {"messages": as_messages(chat), "tools": wrapped_tools(chat)}


def openai_row(chat):
    def in_parts(text):
        return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]

    messages = as_messages(chat, "developer", in_parts, json.dumps)
    ids = []
    for number, message in enumerate(messages):
        for call in message.get("tool_calls", []):
            ids.append(f"call_{number}_{len(ids)}")
            call["id"] = ids[-1]
        if message["role"] == "tool":
            message["tool_call_id"] = ids.pop(0)
    return {"messages": messages, "tools": wrapped_tools(chat)}


def legacy_row(chat):
    if any(len(turn["calls"]) > 1 for turn in chat["turns"]):
        return None
    messages = as_messages(chat, write_arguments=json.dumps)
    for message in messages:
        message["role"] = message["role"].replace("tool", "function")
        if "tool_calls" in message:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
    return {"messages": messages, "functions": chat["tools"]}


def sharegpt_row(chat):
    messages = []
    for turn in chat["turns"]:
        message = {"from": {"user": "human", "assistant": "gpt", "tool": "observation"}[turn["role"]]}
        message |= {"value": turn["text"], "weight": float(turn["learnt"] and turn["role"] == "assistant")}
        if turn["calls"]:
            calls = [{"name": name, "arguments": arguments} for name, arguments in turn["calls"]]
            message |= {"from": "function_call", "value": json.dumps(calls if len(calls) > 1 else calls[0])}
        messages.append(message | {"thinking": turn["thought"]})
    return {"system": chat["system"], "conversations": messages, "tools": json.dumps(chat["tools"])}


def completion_row(chat, answer_column="completion"):
    if any(turn["learnt"] for turn in chat["turns"][:-1] if turn["role"] == "assistant"):
        return None
    *prompt, answer = ({k: v for k, v in message.items() if k != "weight"} for message in as_messages(chat))
    return {"prompt": prompt, answer_column: [answer], "tools": wrapped_tools(chat)}


def preference_row(chat):
    return completion_row(chat, "chosen")


def alpaca_row(chat):
    answers = [turn for turn in chat["turns"] if turn["role"] == "assistant"]
    if any(turn["calls"] or turn["thought"] or not turn["learnt"] for turn in answers):
        return None
    texts = [turn["text"] for turn in chat["turns"]]
    *history, (instruction, output) = zip(texts[::2], texts[1::2], strict=True)
    row = {"system": chat["system"], "instruction": instruction, "input": "", "output": output}
    return row | {"history": list(map(list, history)), "tools": chat["tools"]}


LAYOUTS = [transformers_row, openai_row, legacy_row, sharegpt_row, completion_row, preference_row, alpaca_row]
WRITERS = {
    ".jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    ".json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    ".parquet": lambda frame, path: frame.to_parquet(path),
    ".csv": lambda frame, path: frame.to_csv(path, index=False),
}


@pytest.mark.parametrize("name", HABITS)
def test_every_layout_and_file_type_gives_the_tokens_and_labels_of_the_reference(chat_settings, tmp_path, name):
    habits = HABITS[name]
    rng = random.Random(name)
    paths = []
    expected = []
    for layout in LAYOUTS:
        for suffix, write in WRITERS.items():
            chats = []
            while len(chats) < 5:
                chat = random_chat(rng)
                chats += [chat] * (layout(chat) is not None)
            paths.append(str(tmp_path / f"{layout.__name__}{suffix}"))
            write(pd.DataFrame(list(map(layout, chats))), paths[-1])
            expected += [(paths[-1], expected_columns(chat, habits, samples.tokenizer("llama"))) for chat in chats]

    examples = prepared_of(chat_settings([], template(habits), train=paths)).workload.train
    assert len(examples) == len(expected)
    for index, (path, (input_ids, labels)) in enumerate(expected):
        columns = examples.read_example(index, ["input_ids", "labels"])
        decode = samples.tokenizer("llama").decode
        assert decode(columns["input_ids"]) == decode(input_ids), path
        assert (columns["input_ids"].tolist(), columns["labels"].tolist()) == (input_ids, labels), decode(input_ids)
