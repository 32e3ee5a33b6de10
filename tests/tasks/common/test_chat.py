"""In a chat, or a prompt with its completion, only the answers are labelled."""

import copy
import json

import pytest

from raypipe import ConfigError
from raypipe.data.roles import Row
from raypipe.tasks.common.chat import encode_dialogue
from tests import samples

TURNS = [("system", "Be brief."), ("user", "Say yes"), ("assistant", "yes"), ("user", "yes?"), ("assistant", "no")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
# Like Qwen3's, this template writes the last answer differently from the earlier ones.
REWRITING_TEMPLATE = samples.CHAT.replace(
    "{{ each.content", "{% if loop.last and loop.index > 2 %}(hm) {% endif %}{{ each.content"
)


def encode(values, template=samples.CHAT):
    """Return the text of all of a row's tokens, and the text of its labelled ones."""
    tokenizer = copy.deepcopy(samples.tokenizer("llama"))
    tokenizer.chat_template = template
    columns = encode_dialogue(Row("row 1", values), tokenizer).columns
    labels = columns["labels"]
    return tokenizer.decode(columns["input_ids"]), tokenizer.decode(labels[labels != -100])


@pytest.mark.parametrize(
    "messages",
    [
        MESSAGES,
        json.dumps(MESSAGES),
        [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS],
        [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS],
    ],
)
def test_a_chat_is_written_by_the_template_and_each_answer_is_labelled_with_its_end(messages):
    rendered = samples.tokenizer("llama").apply_chat_template(MESSAGES, tokenize=False)
    assert encode({"messages": messages}) == (rendered, "yes</s>no</s>")


def test_a_template_that_rewrites_earlier_turns_still_gives_only_answers():
    assert encode({"messages": MESSAGES}, REWRITING_TEMPLATE)[1] == "yes</s>no</s>"
    contents = ["", "?", "", "?", "ss"]
    short = [message | {"content": content} for message, content in zip(MESSAGES, contents, strict=True)]
    assert encode({"messages": short}, REWRITING_TEMPLATE)[1].replace(" ", "") == "</s>ss</s>"


def test_answers_within_a_prompt_of_messages_are_not_labelled():
    assert encode({"prompt": MESSAGES[:4], "completion": MESSAGES[4:]})[1] == "no</s>"


@pytest.mark.parametrize(("prompt", "completion"), [("Q: why?", " the end"), ("Q: why? ", "the end"), ("so t", "he")])
def test_a_completion_is_labelled_whole_wherever_the_tokens_would_join(prompt, completion):
    assert encode({"prompt": prompt, "completion": completion}) == (f"<s>{prompt}{completion}</s>", f"{completion}</s>")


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
        encode({"messages": messages}, template)
