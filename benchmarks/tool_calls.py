"""Teach SmolLM2 to call tools with a short LoRA run, and count its well-formed calls before and after."""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import transformers

import raypipe
from benchmarks.rounds import print_header, print_row
from benchmarks.workloads import write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).parents[1] / "examples/tools.jinja"
HELD_OUT_CHATS = 75
MAX_NEW_TOKENS = 128
_CALL = re.compile(r"<tool_call>(.*)</tool_call><\|im_end\|>", re.DOTALL)
_ROLES = {"human": "user", "gpt": "assistant"}


class Request(NamedTuple):
    """A chat up to its first call."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    call: dict[str, Any]
    """The `name` and the `arguments` of the call that the data has next."""


def main() -> None:
    """Print a row for the model before the run, and one for its export."""
    parser = argparse.ArgumentParser("python -m benchmarks.tool_calls", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with glaive-toolcall/ and stock-toolcall/")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    glaive = json.loads((args.data / "glaive-toolcall/glaive_toolcall_en_demo.json").read_bytes())
    stock = args.data / "stock-toolcall"
    requests = [
        *_glaive_requests(glaive[-HELD_OUT_CHATS:]),
        *_stock_requests(stock / "stock_toolcall_validation.jsonl"),
    ]

    with tempfile.TemporaryDirectory() as folder:
        write_jsonl(Path(folder, "glaive.jsonl"), glaive[:-HELD_OUT_CHATS])
        sources = [Path(folder, "glaive.jsonl"), stock / "stock_toolcall_training.jsonl"]
        settings = {
            "model": MODEL,
            "task": "causal_lm",
            "data": {"train": list(map(str, sources)), "chat_template": str(TEMPLATE), "max_length": 512},
            "lora": True,
            "batch": 4,
            "steps": 50,
            "optimizer": {"lr": 1e-3},
            "out": f"{folder}/run",
        }
        export = raypipe.train(settings, args.overrides).path / "model"
        print_header(f"Of {len(requests)} requests", "A well-formed call, then a stop", "The right tool", "Exact")
        print_row("Before", *_score(MODEL, TEMPLATE.read_text(), requests))
        print_row("After", *_score(str(export), None, requests))


def _glaive_requests(chats: list[dict[str, Any]]) -> list[Request]:
    requests = []
    for chat in chats:
        messages: list[dict[str, Any]] = []
        for turn in chat["conversations"]:
            if turn["from"] == "function_call":
                tools = [{"type": "function", "function": tool} for tool in json.loads(chat["tools"])]
                requests.append(Request(messages, tools, json.loads(turn["value"])))
                break
            messages.append({"role": _ROLES[turn["from"]], "content": turn["value"]})
    return requests


def _stock_requests(path: Path) -> list[Request]:
    requests = []
    for row in map(json.loads, path.read_bytes().splitlines()):
        *messages, answer = row["messages"]
        for call in answer.get("tool_calls", [])[:1]:
            function = call["function"]
            requests.append(
                Request(messages, row["tools"], function | {"arguments": json.loads(function["arguments"])})
            )
    return requests


def _score(name: str, template: str | None, requests: list[Request]) -> list[int]:
    """Generate with transformers alone. Count the well-formed calls, those of the right tool, and the exact ones."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    counts = [0, 0, 0]
    for messages, tools, expected in requests:
        inputs = tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        call = _parse_call(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :]))
        if call is not None and call["name"] in [tool["function"]["name"] for tool in tools]:
            counts[0] += 1
            counts[1] += call["name"] == expected["name"]
            counts[2] += call == expected
    return counts


def _parse_call(text: str) -> dict[str, Any] | None:
    """Return the call that is all of `text`, up to its stop token, or None."""
    match = _CALL.fullmatch(text)
    try:
        call = json.loads(match[1] if match else "")
    except ValueError:
        return None
    is_call = isinstance(call, dict) and call.keys() == {"name", "arguments"} and isinstance(call["arguments"], dict)
    return call if is_call else None


if __name__ == "__main__":
    main()
