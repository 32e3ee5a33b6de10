"""In a dialogue only the answers are learnt."""

import copy
import json

import pytest

from raypipe import ConfigError
from raypipe.data.roles import Row
from raypipe.tasks.dialogue import dialogue
from tests import samples

TURNS = [("system", "Be brief."), ("user", "Say yes"), ("assistant", "yes"), ("user", "yes?"), ("assistant", "no")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
# As Qwen3's does, this one writes the last answer differently from the earlier ones.
REWRITING = samples.CHAT.replace(
    "{{ each.content", "{% if loop.last and loop.index > 2 %}(hm) {% endif %}{{ each.content"
)


def learnt(values, template=samples.CHAT):
    tokenizer = copy.deepcopy(samples.tokenizer("llama"))
    tokenizer.chat_template = template
    columns, *_ = dialogue(Row("row 1", values), tokenizer)
    return tokenizer.decode(columns["input_ids"]), tokenizer.decode(columns["labels"][columns["labels"] != -100])


@pytest.mark.parametrize(
    "messages",
    [
        MESSAGES,
        json.dumps(MESSAGES),
        [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS],
        [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS],
    ],
)
def test_a_chat_is_written_by_the_template_and_each_answer_is_learnt_with_its_end(messages):
    whole = samples.tokenizer("llama").apply_chat_template(MESSAGES, tokenize=False)
    assert learnt({"messages": messages}) == (whole, "yes</s>no</s>")


def test_a_template_that_rewrites_earlier_turns_still_gives_only_answers():
    assert learnt({"messages": MESSAGES}, REWRITING)[1] == "yes</s>no</s>"
    short = [each | {"content": content} for each, content in zip(MESSAGES, ["", "?", "", "?", "ss"], strict=True)]
    assert learnt({"messages": short}, REWRITING)[1].replace(" ", "") == "</s>ss</s>"


def test_answers_within_a_prompt_of_messages_are_not_learnt():
    assert learnt({"prompt": MESSAGES[:4], "completion": MESSAGES[4:]})[1] == "no</s>"


@pytest.mark.parametrize(("prompt", "completion"), [("Q: why?", " the end"), ("Q: why? ", "the end"), ("so t", "he")])
def test_a_completion_is_learnt_whole_wherever_the_tokens_would_join(prompt, completion):
    assert learnt({"prompt": prompt, "completion": completion}) == (f"<s>{prompt}{completion}</s>", f"{completion}</s>")


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ("Hello", samples.CHAT, "messages should be a list like"),
        (MESSAGES, None, "has no chat template"),
        (MESSAGES, "{{ raise_exception('No system role') }}", "row 1: the chat template refuses it: No system role"),
    ],
)
def test_a_chat_that_cannot_be_written_is_refused(messages, template, message):
    with pytest.raises(ConfigError, match=message):
        learnt({"messages": messages}, template)
