"""What is learnt of each kind of row, and what the user is told of the rest."""

import json

import pytest

from raypipe import ConfigError
from raypipe.console.display import open_display
from tests import samples
from tests.harness import prepared_of
from tests.tasks.chat.habits import HABITS, template

PLAIN = template(HABITS["plain"])
QUESTION = {"role": "user", "content": "Sky?"}
ASKED = "<extra_id_0>Sky?<s>bot\n"


def answer(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def test_sharegpt_calls_are_learnt_and_their_results_and_a_developers_text_are_read(marked):
    turns = [
        ("developer", "Be brief."),
        ("human", "Sky?"),
        ("function_call", '{"name": "look", "arguments": {"at": "sky"}}'),
        ("observation", "grey"),
        ("gpt", "Grey."),
    ]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": '[{"name": "look"}]'}
    assert marked([row], PLAIN) == [
        f'Tools: look;<s>system Be brief.{ASKED}«[look {{"at": "sky"}}]</s>\n»<extra_id_1>grey<s>bot\n«Grey.</s>\n»'
    ]


@pytest.mark.parametrize("habit", ["plain", "arguments-as-text"])
def test_an_old_function_call_is_learnt_with_its_arguments_encoded_once(marked, habit):
    call = {"role": "assistant", "function_call": {"name": "look", "arguments": '{"at":"sky"}'}}
    row = {"functions": [{"name": "look"}], "messages": [QUESTION, call]}
    assert marked([row], template(HABITS[habit])) == [f'Tools: look;{ASKED}«[look {{"at": "sky"}}]</s>\n»']


def test_a_null_argument_stays_in_a_json_file(marked):
    call = answer(None, tool_calls=[{"function": {"name": "look", "arguments": {"at": None}}}])
    assert marked([{"messages": [QUESTION, call]}], PLAIN) == [f'{ASKED}«[look {{"at": null}}]</s>\n»']


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": "0"}, {"train": False}, {"loss": False}], ids=str)
def test_an_answer_of_no_weight_is_read_but_not_learnt(marked, mark):
    row = {"messages": [QUESTION, answer("Red.", **mark), QUESTION, answer("Blue.", weight=1)]}
    assert marked([row], PLAIN) == [f"{ASKED}Red.</s>\n{ASKED}«Blue.</s>\n»"]


def test_a_bad_answer_is_never_learnt_and_a_chosen_one_is(marked, capsys):
    good = [QUESTION, answer("Blue.")]
    rows = [
        {"messages": [QUESTION, answer("Red.")], "label": False},
        {"prompt": "Sky? ", "completion": "Red.", "kto_tag": "False"},
        {"messages": good, "label": True},
        {"conversations": [QUESTION], "chosen": {"from": "gpt", "value": "Blue."}, "rejected": answer("Red.")},
        {"prompt": "Sky?", "chosen": good, "rejected": [QUESTION, answer("Red.")], "messages": good},
        {"chosen": good},
        {"instruction": "Sky?", "chosen": "Blue.", "rejected": "Red."},
    ]
    assert marked(rows, PLAIN) == [f"{ASKED}«Blue.</s>\n»"] * 5
    warnings = capsys.readouterr().err
    assert "Dropped 2 rows whose label is false" in warnings
    assert "no input" not in warnings


def test_a_chosen_chat_keeps_the_prompts_system_text_and_one_that_repeats_the_messages_changes_nothing(marked):
    system = {"role": "system", "content": "Hi."}
    twice = [QUESTION, answer("Grey."), QUESTION, answer("Blue.")]
    rows = [
        {"prompt": [system, QUESTION], "chosen": [QUESTION, answer("Blue.")]},
        {"system": "Hi.", "prompt": "Sky?", "chosen": twice},
        {"messages": twice, "chosen": twice},
        {"messages": twice, "chosen": "Blue."},
    ]
    assert marked(rows, PLAIN) == [
        f"<s>system Hi.{ASKED}«Blue.</s>\n»",
        f"<s>system Hi.{ASKED}Grey.</s>\n{ASKED}«Blue.</s>\n»",
        *[f"{ASKED}«Grey.</s>\n»{ASKED}«Blue.</s>\n»"] * 2,
    ]


def test_a_null_role_leaves_its_column_out(marked):
    row = {"prompt": "Sky?", "completion": " Bad.", "label": 0}
    assert marked([row], columns={"label": None}) == ["<s>Sky?« Bad.</s>»"]
    assert marked([QUESTION], columns={"text": "content"}) == ["«<s>Sky?</s>»"]
    assert marked([{"role": "cook", "content": "Sky?"}, QUESTION | {"text": "Sky?"}]) == ["«<s>Sky?</s>»"] * 2


def test_arguments_under_another_key_and_a_result_that_is_a_list_of_objects_are_kept(marked):
    result = [{"type": "article", "text": "Grey."}]
    call = answer(None, tool_calls=[{"name": "look", "args": {"at": "sky"}, "type": "tool_call"}])
    row = {"messages": [QUESTION, call, {"role": "tool", "content": result}, {"from": "ai", "value": "Grey."}]}
    assert marked([row], PLAIN) == [
        f'{ASKED}«[look {{"at": "sky"}}]</s>\n»<extra_id_1>{json.dumps(result)}<s>bot\n«Grey.</s>\n»'
    ]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"question": "Sky?", "answer": "Blue."}, "follows the prompt with no space"),
        ({"prompt": "Sky? ", "completion": "Blue."}, "data.chat_template is not used for 1 row"),
        ({"instruction": "Sky?", "output": "Grey.", "chosen": "Blue."}, "Set data.columns.completion=chosen"),
        ({"messages": [QUESTION]}, "Dropped 1 chat with no answer"),
        ({"messages": [QUESTION, answer(None)]}, "Learning 1 answer with no text and no call"),
        ({"messages": [QUESTION, answer("No.", thinking=False)]}, "Ignored the key 'thinking'"),
        ({"messages": [QUESTION, answer("No.")], "label": "bad"}, "neither true nor false"),
        ({"messages": [{"role": "Bob", "content": "Sky?"}, answer("No.")]}, "1 message of the unknown role 'bob'"),
    ],
)
def test_what_may_not_be_meant_is_warned_of(marked, capsys, row, warning):
    marked([row, {"text": "Sky?"}], samples.CHAT)
    assert warning in capsys.readouterr().err


def test_an_instruction_becomes_a_chat_with_its_system_text_and_history(marked):
    row = {"system": "Add.", "history": [["1, 1", "2"]], "instruction": "Again.", "input": "2, 3", "output": "5"}
    assert marked([row], PLAIN) == [
        "<s>system Add.<extra_id_0>1, 1<s>bot\n«2</s>\n»<extra_id_0>Again.\n\n2, 3<s>bot\n«5</s>\n»"
    ]


def test_as_chat_chooses_between_a_chat_and_joined_text_and_what_joining_loses_is_named(marked, capsys):
    assert marked([{"prompt": "Sky?\n", "completion": "Blue."}]) == ["<s>Sky?\n«Blue.</s>»"]
    assert marked([{"user": "Sky?", "assistant": "Blue."}], PLAIN) == [f"{ASKED}«Blue.</s>\n»"]
    assert marked([{"prompt": "Sky?", "completion": "Blue."}], PLAIN, as_chat=True) == [f"{ASKED}«Blue.</s>\n»"]
    assert not capsys.readouterr().err
    row = {"system": "Add.", "instruction": "2, 3", "output": "5"}
    assert marked([row], PLAIN, as_chat=False) == ["<s>2, 3«5</s>»"]
    warnings = capsys.readouterr().err
    assert "Ignored the system column of 1 row" in warnings
    assert "In 1 row, the completion follows the prompt with no space" in warnings


def test_a_completion_that_looks_like_a_message_stays_text(marked):
    text = json.dumps([answer("Blue.")])
    assert marked([{"instruction": "Sky?", "output": text}], PLAIN) == [f"{ASKED}«{text}</s>\n»"]


@pytest.mark.parametrize(("prompt", "completion"), [("Q: why?", " the end"), ("Q: why? ", "the end"), ("so t", "he")])
def test_a_completion_is_labelled_whole_wherever_the_tokens_would_join(marked, prompt, completion):
    assert marked([{"prompt": prompt, "completion": completion}]) == [f"<s>{prompt}«{completion}</s>»"]


def test_text_that_has_its_start_and_end_tokens_gets_no_second_ones(marked):
    rows = [{"text": "<s>Sky? Blue.</s>\n"}, {"prompt": "<s>Sky?", "completion": " Blue.</s>\n"}, {"text": "Sky?"}]
    assert marked(rows) == ["«<s>Sky? Blue.</s>\n»", "<s>Sky?« Blue.</s>\n»", "«<s>Sky?</s>»"]


def test_ignored_columns_and_keys_are_named_but_not_those_that_the_template_reads(chat_settings, capsys):
    messages = [QUESTION | {"name": "Ann", "mood": "calm"}, answer("Blue.")]
    rows = [{"messages": messages, "source": "web"}, {"messages": messages, "score": 3}]
    with open_display(quiet=False) as display:
        prepared_of(chat_settings(rows, PLAIN.replace("<extra_id_0>", "<extra_id_0>{{ m.name }}: ")), display)
    output = capsys.readouterr().err
    assert "Ignored the columns 'source', 'score'." in output
    assert "Ignored the key 'mood' of 2 messages" in output
    assert "'name'" not in output
    assert "Ann: Sky?<s>bot\n  ⟦Blue.</s>\n  ⟧" in output


def test_an_answer_that_loses_its_end_to_the_maximum_length_is_counted(marked, capsys):
    rows = [{"messages": [QUESTION, answer(text)]} for text in ("No.", "Blue. " * 20)]
    assert [text.endswith("</s>\n»") for text in marked(rows, PLAIN, max_length=24)] == [True, False]
    assert "cuts off some of the answers of 1 row" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["text", "completion", "prompt", "messages"])
def test_a_very_long_row_has_the_first_tokens_of_the_whole_and_about_its_length(chat_settings, column):
    long = "The sky is blue. " * 900
    row = {
        "text": {"text": long},
        "completion": {"prompt": "Sky? ", "completion": long},
        "prompt": {"prompt": long, "completion": "Yes."},
        "messages": {"messages": [QUESTION, answer(long), QUESTION, answer("Blue.")]},
    }[column]
    rows = [row, {"text": "Sky?"}]
    cut, whole = (prepared_of(chat_settings(rows, PLAIN, max_length=limit)).workload.train for limit in (32, 1 << 15))
    for name, array in whole.read_example(0, ["input_ids", "labels"]).items():
        assert cut.read_example(0, [name])[name].tolist() == array[:32].tolist()
    lengths, targets = cut.untruncated_lengths
    assert [lengths[0], targets[0]] == pytest.approx([whole.lengths[0], whole.target_counts[0]], abs=2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"content": "Sky?"}]}, "a message has no role"),
        (QUESTION, "is a single message"),
        ({"messages": "Hello"}, "messages should be a list like"),
        ({"messages": [QUESTION, answer("Blue.", weight=0.5)]}, "weight should be 0 or 1, not 0.5"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'.*reads only text"),
        ({"messages": [QUESTION, {"from": "function_call", "value": "look()"}]}, "a call should be JSON objects"),
        ({"messages": [QUESTION, answer("", function_call={"name": "f", "arguments": "{x"})]}, "a call should be like"),
        ({"messages": [QUESTION, answer("Blue.")], "tools": [{"title": "f"}]}, "a tool should be like"),
        ({"messages": [QUESTION, answer("Red.")], "chosen": "Blue."}, "already end in another"),
        ({"prompt": "Sea?", "chosen": [QUESTION, answer("Blue.")]}, "does not repeat the row's prompt"),
        ({"messages": [QUESTION, answer("", tool_calls=[{"name": "f", "x": 1}])]}, "a call should be like"),
        ({"instruction": "Sky?", "output": "Blue.", "history": ["Hi"]}, "history should be a list like"),
        ({"chosen": "Sky? Blue."}, "has a chosen text but no prompt"),
    ],
)
def test_a_bad_row_is_refused_with_its_number(marked, row, message):
    with pytest.raises(ConfigError, match=f"row 1.*{message}"):
        marked([row], PLAIN)
