"""What a template drops is refused or counted, and every answer ends in a token that stops generation."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import normalizers

from raypipe import ConfigError
from raypipe.console.summaries import format_training_summary
from raypipe.tasks.chat.template import ChatTemplate
from tests import samples
from tests.data.test_benchmarks import DATA
from tests.harness import evaluate, export_run, predictions, prepared_of, run
from tests.tasks.chat.habits import HABITS, template
from tests.tasks.chat.test_layouts import ASKED, PLAIN, QUESTION, answer

CALL = answer(None, tool_calls=[{"function": {"name": "look", "arguments": {"at": "sky", "twice": True}}}])
TWO_ANSWERS = {"messages": [QUESTION, answer("Blue."), QUESTION, answer("Grey.")]}
NEW_MARKERS = samples.CHAT.replace("<s>", "<|open|>").replace("</s>", "<|close|>")
EXAMPLE_TEMPLATE = Path(__file__).parents[3] / "examples/tools.jinja"


@pytest.mark.parametrize(
    ("row", "source", "message"),
    [
        ({"messages": [QUESTION, CALL]}, samples.CHAT, "leaves out the call of 'look'. Set data.chat_template"),
        ({"tools": [{"name": "look"}]} | TWO_ANSWERS, samples.CHAT, "leaves out the tool 'look'"),
        ({"messages": [{"role": "narrator", "content": "Dawn."}, QUESTION, CALL]}, PLAIN, "the 'narrator' message"),
        (
            {"messages": [QUESTION, CALL | {"tool_calls": CALL["tool_calls"] * 2}]},
            PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            "takes several calls in a message",
        ),
        ({"messages": [QUESTION, CALL]}, PLAIN.replace("arguments|tojson", "arguments.at"), "leaves 'at' out of"),
        (TWO_ANSWERS, PLAIN.replace("in messages", "in messages[-2:]"), "leaves out the 'user' message 'Sky\\?'"),
        (TWO_ANSWERS, "{{ messages and raise_exception('No.') }}", "the chat template refuses it: No"),
        (TWO_ANSWERS, NEW_MARKERS, r"""add them: 'data.add_tokens=\["<\|open\|>", "<\|close\|>"\]'"""),
    ],
    ids=["call", "tool", "role", "second call", "argument", "history", "raises", "no stop token"],
)
def test_what_a_template_leaves_out_is_refused(marked, row, source, message):
    with pytest.raises(ConfigError, match=f"row 1: .*{message}"):
        marked([row], source)


@pytest.mark.parametrize(
    ("messages", "source", "warning"),
    [
        ([QUESTION, answer("<think>Look up.</think>Blue.")], template(HABITS["stripped"]), "last turn.*8 characters"),
        ([QUESTION, answer("Blue.", reasoning_content="Look up.")], PLAIN, "last turn.*8 characters"),
        (
            [QUESTION, answer("Blue.", thinking="Up."), QUESTION, answer("Grey.")],
            template(HABITS["last-thought"]),
            "reasoning of earlier turns.*3 characters",
        ),
        ([QUESTION, answer("A secret.")], PLAIN.replace("m.content", "m.content|replace('secret', '')"), "changes"),
        (
            [QUESTION, CALL | {"content": "Wait."}],
            PLAIN.replace("m.content", "'' if m.tool_calls else m.content"),
            "beside",
        ),
        ([QUESTION, CALL], PLAIN.replace("{% if tools %}", "{% if false %}"), "never lists the tools"),
        ([QUESTION, answer("Blue.</s>")], PLAIN, "stop token inside the text of 1 message"),
    ],
)
def test_what_a_template_removes_by_design_is_counted(marked, capsys, messages, source, warning):
    marked([{"messages": messages, "tools": [{"name": "look"}]}], source)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(warning, line)


@pytest.mark.parametrize(
    "thought",
    [{"reasoning_content": "Up."}, {"thinking": "<think>Up.</think>"}, {"content": "<think>\nUp.\n</think>\n\nBlue."}],
)
@pytest.mark.parametrize(
    ("habit", "learnt"),
    [
        ("all-thoughts", "«<think>Up.</think>Blue."),
        ("last-thought", "<think>«Up.</think>Blue."),
        ("stripped-but-asked", "<think>«Up.\n</think>\n\nBlue."),
    ],
)
def test_reasoning_is_learnt_from_where_the_generation_prompt_ends(marked, capsys, thought, habit, learnt):
    row = {"messages": [QUESTION, answer("Blue.") | thought]}
    assert marked([row], template(HABITS[habit])) == [f"{ASKED}{learnt}</s>\n»"]
    assert not capsys.readouterr().err


def test_reasoning_is_not_put_back_into_another_turn_when_the_last_has_no_header(marked, capsys):
    header = "<s>{{ 'bot\\n' }}"
    source = template(HABITS["stripped-but-asked"])
    source = source.replace(header, f"{{% if loop.previtem.role != 'tool' %}}{header}{{% endif %}}", 1)
    messages = [QUESTION, CALL, {"role": "tool", "content": "grey"}, answer("Grey.", reasoning_content="Up.")]
    (text,) = marked([{"messages": messages}], source)
    assert text.endswith("</s>\n»<extra_id_1>grey«Grey.</s>\n»")
    assert "even from the last turn" in capsys.readouterr().err


def test_reasoning_is_learnt_where_the_generation_prompt_has_an_empty_one(marked):
    source = PLAIN.replace("{{ 'bot\\n' }}", "bot ({{ m.reasoning_content if m }}) ")
    row = {"messages": [QUESTION, answer("Blue.", reasoning_content="Up")]}
    assert marked([row], source) == ["<extra_id_0>Sky?<s>bot («Up) Blue.</s>\n»"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(HABITS["open"]), f"{ASKED}«Blue.<extra_id_0>»Sky?<s>bot\n«Grey.<extra_id_0>»"),
        (template(HABITS["paused"]), f"{ASKED}«Blue.</s>»{ASKED}«Grey.</s>»"),
        ("{% for m in messages %}{{ m.content }};{% endfor %}", "Sky?;«Blue.;</s>»ky?;«Grey.;</s>»"),
    ],
    ids=["open", "paused", "plain words"],
)
def test_an_answer_that_the_template_does_not_end_still_ends_in_a_stop_token(marked, source, expected):
    assert marked([TWO_ANSWERS], source) == [expected]


def test_texts_are_found_where_the_template_treats_an_empty_one_differently(marked):
    source = PLAIN.replace("{{ text }}", "{% if text %}: {{ text }}{% endif %}")
    messages = [QUESTION | {"content": ""}, answer("Blue."), QUESTION, answer(""), QUESTION, answer("Grey.")]
    asked = "<extra_id_0>: Sky?<s>bot\n"
    assert marked([{"messages": messages}], source) == [
        f"<extra_id_0><s>bot\n«: Blue.</s>\n»{asked}«</s>\n»{asked}«: Grey.</s>\n»"
    ]


def test_the_text_rendered_for_a_chat_grows_as_the_chat_does(marked, monkeypatch):
    render = ChatTemplate.render
    characters = []

    def counting_render(*args, **kwargs):
        text = render(*args, **kwargs)
        characters[-1] += len(text)
        return text

    monkeypatch.setattr(ChatTemplate, "render", counting_render)
    for rounds in (20, 200):
        characters.append(0)
        marked([{"messages": [QUESTION, CALL, {"role": "tool", "content": "grey"}, answer("Grey.")] * rounds}], PLAIN)
    assert characters[1] < 11 * characters[0]


def test_the_loss_is_that_of_transformers_on_the_answers_of_weight_1(chat_settings):
    messages = [QUESTION, answer("Red.", weight=0), QUESTION, answer("Blue.")]
    settings = chat_settings([{"messages": messages}])
    settings["data"] = {"eval": settings["data"]["train"]}
    tokenizer = samples.tokenizer("llama")
    input_ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
    labels = input_ids.clone()
    labels[0, : len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])] = -100
    expected = transformers.AutoModelForCausalLM.from_pretrained(settings["model"])(input_ids, labels=labels).loss
    assert evaluate(settings).metrics["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("lora", [False, True])
def test_a_base_model_learns_a_new_template_and_its_export_stops_where_it_should(chat_settings, lora):
    rows = [{"messages": [QUESTION, answer("<|blue|>")]}]
    settings = chat_settings(rows, NEW_MARKERS, add_tokens=["<|open|>", "<|close|>", "<|blue|>"])
    settings["data"]["eval"] = settings["data"]["train"]
    changes = {"batch": 1, "steps": 40, "lora": lora, "optimizer": {"lr": 0.03}, "generate": {"max_new_tokens": 20}}
    result = run(settings | changes | {"eval_at_start": True, "eval_every": 40})

    tokenizer = transformers.AutoTokenizer.from_pretrained(result.path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(result.path / "model")
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, return_tensors="pt")
    generated = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(generated) == "<|blue|><|close|>"
    assert predictions(result)[0]["tokens"] == generated.tolist()
    before, after = re.findall(r"Answer \w+ training:\n  (.*)", format_training_summary(result))
    assert before != after == "<|blue|>"
    assert tokenizer.decode(generated, skip_special_tokens=True) == "<|blue|>"


def test_an_added_stop_token_is_learnt_under_a_tokenizer_that_puts_a_space_before_each_text(chat_settings, tmp_path):
    settings = chat_settings([TWO_ANSWERS], NEW_MARKERS, add_tokens=["<|open|>", "<|close|>"])
    settings["model"] = str(shutil.copytree(settings["model"], tmp_path / "model"))
    tokenizer = copy.deepcopy(samples.tokenizer("llama"))
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ")
    tokenizer.save_pretrained(settings["model"])
    prepared = prepared_of(settings)
    labels = prepared.workload.train.read_example(0, ["labels"])["labels"].tolist()
    assert labels.count(prepared.processor.convert_tokens_to_ids("<|close|>")) == 2


def test_a_run_finds_its_template_from_another_folder(chat_settings, tmp_path, monkeypatch):
    settings = chat_settings([TWO_ANSWERS], PLAIN)
    monkeypatch.chdir(Path(settings["data"]["chat_template"]).parent)
    result = run(settings | {"steps": 1, "data": settings["data"] | {"chat_template": "template.jinja"}})
    monkeypatch.chdir(tmp_path)
    assert (export_run(result.path, tmp_path / "export") / "chat_template.jinja").read_text() == PLAIN


def test_lora_warns_of_a_stop_token_that_it_would_not_train(chat_settings, capsys):
    settings = chat_settings([TWO_ANSWERS], template(HABITS["open"]))
    prepared_of(settings | {"lora": True})
    assert """set 'data.add_tokens=["<extra_id_0>"]'""" in capsys.readouterr().err


def test_a_template_is_taken_from_another_model_or_its_json_file(marked, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": PLAIN}))
    for location in (tmp_path, tmp_path / "tokenizer_config.json"):
        assert marked([TWO_ANSWERS], chat_template=str(location)) == marked([TWO_ANSWERS], PLAIN)


@pytest.mark.parametrize(
    ("source", "message"), [("{% for m in messages %}\n{{ m.", "a mistake in line 2"), ("Hello", "names no template")]
)
def test_a_bad_template_is_refused(marked, source, message):
    with pytest.raises(ConfigError, match=f"data.chat_template=.*{message}"):
        marked([TWO_ANSWERS], source)


def test_a_chat_needs_a_template(saved, chat_settings):
    with pytest.raises(ConfigError, match=r"has no chat template\. Set data\.chat_template"):
        prepared_of(chat_settings([TWO_ANSWERS]) | {"model": saved("gpt2", with_tokenizer=True)})


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "count"),
    [("glaive-toolcall/glaive_toolcall_en_demo.json", 211), ("stock-toolcall/stock_toolcall_training.jsonl", 36)],
)
def test_every_call_of_a_real_data_set_is_learnt_as_the_template_writes_it(marked, name, count):
    if not (DATA / name).exists():
        pytest.skip(f"needs {name} in RAYPIPE_TEST_DATA")
    text = (DATA / name).read_text(encoding="utf-8")
    rows = json.loads(text) if name.endswith(".json") else list(map(json.loads, text.splitlines()))
    calls = []
    for row in rows:
        for message in row.get("conversations", []):
            calls += [json.loads(message["value"])] if message["from"] == "function_call" else []
        for message in row.get("messages", []):
            functions = [call["function"] for call in message.get("tool_calls", [])]
            calls += [function | {"arguments": json.loads(function["arguments"])} for function in functions]

    data = {"train": str(DATA / name), "chat_template": str(EXAMPLE_TEMPLATE), "add_tokens": ["<|im_end|>"]}
    learnt = re.findall(r"«<tool_call>(.*?)</tool_call><\|im_end\|>\n»", "".join(marked([], **data)))
    assert learnt == [json.dumps(call, ensure_ascii=False) for call in calls]
    assert len(learnt) == count
