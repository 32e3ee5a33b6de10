"""Every layout of a pair or of feedback gives the tokens that the user meant, and what is dropped is counted."""

import json
import re

import pytest
import transformers

from raypipe import ConfigError
from raypipe.api import describe_data
from raypipe.tasks.preference.sides import read_sides
from tests import samples, zoo
from tests.data.test_benchmarks import DATA
from tests.harness import RecordingDisplay, prepared_of

ASK, GOOD, BAD = "Is it late?", "It is.", "No idea."
CHAT = f"<s>user\n{ASK}</s><s>assistant\n"


def user(text=ASK):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def read(tiny, tmp_path):
    """Return each example's two texts with the answers in brackets, and all that the user is told."""

    def read_rows(rows, task="dpo", **changes):
        path = rows if isinstance(rows, str) else zoo.write_rows(tmp_path / "a.jsonl", rows)
        display = RecordingDisplay()
        prepared = prepared_of({"model": tiny(task, "llama"), "task": task, "data.train": path} | changes, display)
        examples = prepared.workload.train
        texts = []
        for index in range(len(examples)):
            spans = [side.show("", prepared.processor)[1:] for side in read_sides(examples, index)]
            texts.append(tuple("".join(f"[{s.text}]" if s.is_learnt else s.text for s in each) for each in spans))
        return texts, display

    return read_rows


CHAT_PAIRS = {
    "instruction": {"instruction": ASK, "input": "", "output": "Other.", "chosen": GOOD, "rejected": BAD},
    "explicit": {"prompt": [user()], "chosen": [answer(GOOD)], "rejected": [answer(BAD)]},
    "implicit": {"chosen": [user(), answer(GOOD)], "rejected": [user(), answer(BAD)]},
    "messages and texts": {"messages": [user()], "chosen": GOOD, "rejected": BAD},
    "one side as text": {"prompt": ASK, "chosen": [answer(GOOD)], "rejected": BAD},
    "ultrafeedback": {
        "prompt": ASK,
        "chosen": [user(), answer(GOOD)],
        "rejected": [user(), answer(BAD)],
        "messages": [user(), answer(GOOD)],
    },
    "repeated messages": {
        "messages": [user(), answer(GOOD)],
        "chosen": [user(), answer(GOOD)],
        "rejected": [user(), answer(BAD)],
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": ASK}],
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "openai": {
        "input": {"messages": [user()], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [answer(GOOD)],
        "non_preferred_output": [answer(BAD)],
    },
}


@pytest.mark.parametrize("layout", CHAT_PAIRS)
def test_every_layout_of_a_chat_gives_the_same_pair_in_json_and_csv(read, tmp_path, layout):
    row = CHAT_PAIRS[layout]
    cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
    for source in ([row], samples.write_csv(tmp_path / "a.csv", [cells])):
        texts, display = read(source)
        assert texts == [(f"{CHAT}[{GOOD}</s>]", f"{CHAT}[{BAD}</s>]")]
        assert not display.warnings and "only the chosen" not in display.text


@pytest.mark.parametrize("task", ["dpo", "orpo", "reward"])
def test_plain_text_with_a_prompt_or_with_a_common_start(read, task):
    rows = [
        {"prompt": "Q: late?", "chosen": " yes", "rejected": " no"},
        {"chosen": "Q: late?\nyes", "rejected": "Q: late?\nno"},
    ]
    assert read(rows, task)[0] == [
        ("<s>Q: late?[ yes</s>]", "<s>Q: late?[ no</s>]"),
        ("<s>Q: late?\n[yes</s>]", "<s>Q: late?\n[no</s>]"),
    ]


def test_a_reward_model_reads_what_the_chat_template_writes(tiny, tmp_path):
    template = samples.CHAT.replace("</s>", "</s>\n ")
    (tmp_path / "t.jinja").write_text(template)
    data = {
        "train": zoo.write_rows(tmp_path / "a.jsonl", [CHAT_PAIRS["implicit"]]),
        "chat_template": tmp_path / "t.jinja",
    }
    examples = prepared_of({"model": tiny("reward", "llama"), "task": "reward", "data": data}).workload.train
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("reward", "llama"))
    expected = tokenizer.apply_chat_template([user(), answer(BAD)], chat_template=template)["input_ids"]
    assert read_sides(examples, 0)[1].ids.tolist() == expected


def test_only_the_answers_after_the_common_turns_are_compared(read):
    history = [user("Hi"), answer("Hello")]
    earlier = "<s>user\nHi</s><s>assistant\n"
    rows = [
        {"chosen": [*history, user(), answer(GOOD)], "rejected": [*history, user(), answer(BAD)]},
        {"instruction": ASK, "history": [["Hi", "Hello"]], "chosen": GOOD, "rejected": BAD},
        {"chosen": [*history, user(), answer(GOOD)], "rejected": [user("Hi"), answer("Go"), user(), answer(BAD)]},
    ]
    texts, display = read(rows)
    assert texts[0] == texts[1] == (f"{earlier}Hello</s>{CHAT}[{GOOD}</s>]", f"{earlier}Hello</s>{CHAT}[{BAD}</s>]")
    assert texts[2] == (f"{earlier}[Hello</s>]{CHAT}[{GOOD}</s>]", f"{earlier}[Go</s>]{CHAT}[{BAD}</s>]")
    assert not display.warnings


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_pairs_that_teach_nothing_are_counted(read, task):
    start = " the same start" * 9
    rows = [
        {"prompt": "Q", "chosen": " a", "rejected": " b"},
        {"prompt": "Q", "chosen": " a", "rejected": " a"},
        {"prompt": "Q", "chosen": start, "rejected": start},
        {"prompt": "Q", "chosen": f"{start} a", "rejected": f"{start} b"},
        {"prompt": "Q", "chosen": " a", "rejected": ""},
        {"prompt": "Q", "chosen": " a", "rejected": start},
    ]
    texts, display = read(rows, task, **{"data.max_length": 12})
    assert len(texts) == 2
    counted = [re.sub(r"first .*row (\d).*", r"\1", warning) for warning in display.warnings]
    assert counted == [
        "data.train: Dropped 2 pairs whose two answers are equal, 2",
        "data.train: Dropped 1 pair whose two answers are equal within the maximum length, 4",
        "data.train: Dropped 1 row with no input or no label, 5",
        "data.train: The maximum length cuts off some of an answer of 1 pair, 6",
    ]
    with pytest.raises(ConfigError, match="every row was dropped"):
        read(rows[1:4], task, **{"data.max_length": 12})


def test_a_prompt_that_is_missed_or_that_differs_is_reported(read):
    assert "no prompt in common" in read([{"query": ASK, "chosen": GOOD, "rejected": BAD}])[1].warnings[0]
    rows = [{"chosen": [user(), answer(GOOD)], "rejected": [user("Else?"), answer(BAD)]}]
    assert "differ in more than the answers" in read(rows)[1].warnings[0]


def test_feedback_judges_the_last_answer_and_borrows_another_rows(read):
    rows = [
        {"messages": [user("Hi"), answer("Hello"), user(), answer(GOOD)], "label": True},
        {"prompt": [user()], "completion": [answer(BAD)], "label": "0"},
        {"prompt": "Q", "completion": " a", "label": None},
    ]
    texts, display = read(rows, "kto")
    prompt = f"<s>user\nHi</s><s>assistant\nHello</s>{CHAT}"
    assert texts == [(f"{prompt}[{GOOD}</s>]", f"{prompt}[{BAD}</s>]"), (f"{CHAT}[{BAD}</s>]", f"{CHAT}[{GOOD}</s>]")]
    assert "1 of the 2 rows" in display.text and "Dropped 1 row with no input or no label" in display.warnings[0]


def test_no_row_of_feedback_keeps_its_own_answer_across_blocks(read):
    rows = [{"prompt": "Q", "completion": f" {index}", "label": index % 2} for index in range(1025)]
    own, borrowed = zip(*read(rows, "kto")[0], strict=True)
    assert sorted(own) == sorted(borrowed) and all(a != b for a, b in zip(own, borrowed, strict=True))


def test_feedback_of_one_kind_is_reported_and_another_label_is_refused(read):
    rows = [{"prompt": "Q", "completion": f" {word}", "label": False} for word in "ab"]
    texts, display = read(rows, "kto")
    assert len(texts) == 2 and "only one kind: 2 rows undesirable and none desirable" in display.warnings[0]
    with pytest.raises(ConfigError, match="row 1: the label is 'good'"):
        read([rows[0] | {"label": "good"}], "kto")


@pytest.mark.parametrize(("task", "missing"), [("dpo", "no chosen and no rejected"), ("kto", "no label")])
def test_rows_for_another_task_are_refused_with_what_they_lack(read, task, missing):
    with pytest.raises(ConfigError, match=missing):
        read([{"prompt": ASK, "completion": GOOD}], task)


def test_both_answers_are_shown(tiny, tmp_path):
    train = zoo.write_rows(tmp_path / "a.jsonl", [CHAT_PAIRS["openai"]])
    shown = describe_data({"model": tiny("dpo", "llama"), "task": "dpo", "data.train": train}, show=1)
    assert re.search(f"Chosen:.*⟦{GOOD}</s>⟧.*Rejected:.*⟦{BAD}</s>⟧", shown, re.DOTALL)


@pytest.mark.extended
@pytest.mark.skipif(not DATA.is_dir(), reason="needs the public data sets in ../shared/data")
@pytest.mark.parametrize(
    ("task", "name", "count", "told"),
    [
        ("dpo", "dpo-mix/dpo_en_demo.json", 294, "rows"),
        ("dpo", "raschka-preferences/instruction-data-with-preference.json", 1094, "Dropped 6 pairs whose two"),
        ("kto", "kto-mix/kto_en_demo.json", 293, "146 of the 293 rows are desirable"),
    ],
)
def test_the_public_data_sets_load_as_they_stand(tmp_path, task, name, count, told):
    model = samples.save_model(tmp_path, task, "llama", max_position_embeddings=20_000)
    display = RecordingDisplay()
    prepared = prepared_of({"model": model, "task": task, "data.train": str(DATA / name)}, display)
    assert len(prepared.workload.train) == count and told in display.text


def test_pairs_are_refused_as_feedback_with_the_tasks_that_take_them(read):
    with pytest.raises(ConfigError, match="For pairs, use task=dpo, orpo or reward"):
        read([{"prompt": ASK, "chosen": GOOD, "rejected": BAD}], "kto")
