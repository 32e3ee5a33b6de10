"""Rows with images, as people write them, give the processor's own tokens or a message that names the row."""

import base64
import codecs
import csv
import json
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from raypipe import ConfigError
from raypipe.console.marked_text import format_spans
from raypipe.tasks.base import CollateOptions
from raypipe.tasks.images.labels import transfer_labels
from tests import image_chats
from tests.harness import RecordingDisplay, prepared_of
from tests.tasks.images.cases import TASK

EASY_VQA = Path(__file__).parents[4] / "shared/data/easy-vqa"
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def chat(question, answer="blue", **columns):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]} | columns


@pytest.fixture
def prepare(image_model, tmp_path):
    """From rows, or a file, to what is prepared of them. The images a.png and b.png lie beside the file."""
    Image.new("RGB", (50, 90), "red").save(tmp_path / "a.png")
    Image.new("RGB", (70, 40), "blue").save(tmp_path / "b.png")

    def prepare(rows, model="idefics3", display=None, **changes):
        if type(rows) is list and not changes.pop("in_memory", False):
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            rows = str(tmp_path / "rows.jsonl")
        return prepared_of({"model": image_model(model), "task": TASK, "data.train": rows} | changes, display)

    return prepare


def collate(prepared, indices=None):
    examples = prepared.workload.train
    return prepared.workload.task.collate(
        examples, np.arange(len(examples)) if indices is None else indices, CollateOptions()
    )


def assert_is_processed(batch, model, rows):
    """Check a micro-batch against the processor and the reference's labels, on chats that are written as parts."""
    processor = transformers.AutoProcessor.from_pretrained(model)
    expected = dict(image_chats.encode(processor, rows))
    torch.testing.assert_close({name: batch.inputs[name] for name in expected}, expected, rtol=0, atol=0)
    labels = torch.cat([image_chats.label(processor, row) for row in rows])
    assert batch.labels["targets"].tolist() == labels[labels != -100].tolist()
    assert (
        batch.inputs["input_ids"].flatten()[batch.labels["positions"] + 1].tolist() == labels[labels != -100].tolist()
    )


def test_every_way_to_write_a_question_gives_the_same_inputs(prepare, image_model, tmp_path):
    content = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    rows = [
        chat([IMAGE, text("what")], images=["a.png"]),
        chat("<image>what", image="a.png"),
        chat([{"type": "image", "image": str(tmp_path / "a.png")}, text("what")]),
        chat([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{content}"}}, text("what")]),
        {
            "conversations": [{"from": "human", "value": "<image>what"}, {"from": "gpt", "value": "blue"}],
            "image": "a.png",
        },
        {"image": "a.png", "question": "what", "answer": "blue"},
        {"images": ["a.png"], "prompt": [{"role": "user", "content": "what"}], "completion": "blue"},
        {
            "messages": [
                {"role": "user", "content": "what", "images": ["a.png"]},
                {"role": "assistant", "content": "blue"},
            ]
        },
        {"image": "a.png", "instruction": "<image>what", "output": "blue"},
    ]
    expected = chat([IMAGE, text("what")], [text("blue")], images=[tmp_path / "a.png"])
    assert_is_processed(collate(prepare(rows)), image_model("idefics3"), [expected] * len(rows))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("model", ["gemma3", "idefics3", "llava"])
def test_only_the_answer_is_learnt_wherever_the_images_stand(prepare, image_model, tmp_path, model):
    paths = [str(tmp_path / "a.png"), str(tmp_path / "b.png")]
    questions = [[text("what"), IMAGE], [IMAGE], [IMAGE, IMAGE], [text("is"), IMAGE, text(" or "), IMAGE, text("\n")]]
    rows = [chat(parts, [text("blue")], images=paths[: parts.count(IMAGE)]) for parts in questions]
    display = RecordingDisplay()
    assert_is_processed(collate(prepare(rows, model, display)), image_model(model), rows)
    assert not display.warnings


@pytest.mark.extended
def test_a_template_of_plain_text_gets_the_image_token_in_the_text(prepare, tmp_path):
    (tmp_path / "plain.jinja").write_text(
        "{% for m in messages %}<turn>{{ m.role + '\n' + m.content }}<stop>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant{{ '\n' }}{% endif %}"
    )
    prepared = prepare(
        [chat("what<image>", images=["a.png"])], "llava", **{"data.chat_template": tmp_path / "plain.jinja"}
    )
    shown = format_spans(prepared.workload.task.show_example(prepared.workload.train, 0, prepared.processor))
    assert shown.split() == ["<start><turn>user", "what<image_token>×16<stop><turn>assistant", "⟦blue<stop>⟧"]


@pytest.mark.extended
def test_images_from_python_give_the_same_inputs_and_fingerprint(prepare, tmp_path):
    def open_rows():
        return [chat("<image><image>what", images=[Image.open(tmp_path / name).copy() for name in ("a.png", "b.png")])]

    expected = collate(prepare([chat("<image><image>what", images=["a.png", "b.png"])])).inputs
    first_rows = open_rows()
    first, second = prepare(first_rows, in_memory=True), prepare(open_rows(), in_memory=True)
    assert first.fingerprints == second.fingerprints
    dataset = datasets.Dataset.from_list(open_rows())
    dataset.to_parquet(tmp_path / "rows.parquet")
    for prepared in (first, prepare(dataset), prepare(str(tmp_path / "rows.parquet"))):
        torch.testing.assert_close(collate(prepared).inputs, expected, rtol=0, atol=0)


@pytest.mark.extended
def test_a_folder_or_an_archive_may_hold_the_images_beside_the_rows(prepare, tmp_path):
    folder = tmp_path / "data"
    for split, image in (("train", "a.png"), ("test", "b.png")):
        (folder / split).mkdir(parents=True)
        shutil.copy(tmp_path / image, folder / split / "0.png")
        (folder / split / "metadata.csv").write_text("file_name,question,answer\n0.png,what,blue\n")
    expected = collate(prepare([{"image": "a.png", "question": "what", "answer": "blue"}])).inputs
    for location in (str(folder), shutil.make_archive(folder, "zip", folder)):
        torch.testing.assert_close(collate(prepare(location)).inputs, expected, rtol=0, atol=0)


@pytest.mark.extended
def test_image_folder_says_where_the_paths_begin(prepare, tmp_path):
    expected = collate(prepare([chat("<image>", images=["a.png"])])).inputs
    (tmp_path / "photos").mkdir()
    (tmp_path / "a.png").rename(tmp_path / "photos/a.png")
    prepared = prepare([chat("<image>", images=["a.png"])], **{"data.image_folder": tmp_path / "photos"})
    torch.testing.assert_close(collate(prepared).inputs, expected, rtol=0, atol=0)


@pytest.mark.extended
def test_a_changed_image_changes_the_fingerprint(prepare, tmp_path):
    rows = [chat([{"type": "image", "path": "a.png"}])]
    before = prepare(rows).fingerprints["data"]
    shutil.copy(tmp_path / "b.png", tmp_path / "a.png")
    assert prepare(rows).fingerprints["data"] != before


@pytest.mark.extended
def test_truncation_never_cuts_through_an_image(prepare, image_model, tmp_path):
    (row,) = image_chats.make_rows(tmp_path, [2])  # two turns, each with an image
    processor = transformers.AutoProcessor.from_pretrained(image_model("gemma3"))
    ids = image_chats.encode(processor, [row])["input_ids"][0]
    is_label = image_chats.label(processor, row) != -100
    first_image, *_, last_image = torch.nonzero(ids == processor.tokenizer.image_token_id).flatten().tolist()
    first_answer_end = int(torch.nonzero(is_label[:last_image]).max()) + 1

    for max_length, length, image_count in [
        (last_image, first_answer_end, 1),
        (first_answer_end - 1, first_answer_end - 1, 1),
        (len(ids) - 1, len(ids) - 1, 2),
    ]:
        display = RecordingDisplay()
        batch = collate(prepare([row], "gemma3", display, **{"data.max_length": max_length}))
        assert batch.inputs["input_ids"].tolist() == [ids[:length].tolist()]
        assert len(batch.inputs["pixel_values"]) == image_count
        assert batch.labels["targets"].tolist() == ids[:length][is_label[:length]].tolist()
        assert "cuts off some of the answers of 1 row" in display.text

    display = RecordingDisplay()
    prepared = prepare([row, chat("a", "b")], "gemma3", display, **{"data.max_length": first_image + 12})
    assert len(prepared.workload.train) == 1
    assert "Dropped 1 row in which the images and the prompt leave no room for an answer, first" in display.text


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<image> <image>", images=["a.png"]), "has 1 image but 2 placeholders"),
        (chat("what", images=["a.png"]), "has 1 image but 0 placeholders"),
        (chat([IMAGE]), "has 0 images but 1 placeholder"),
        (chat("<image>", images=["gone.png"]), r"there is no file at .*gone\.png.*data\.image_folder"),
        (chat("<image>", images=["rows.jsonl"]), "its format is unknown"),
        (chat("<image>", images=["https://example.org/a.png"]), "is on the web. Download it"),
        (chat("what", [IMAGE], images=["a.png"]), "an answer has an image"),
        (chat("what", "<image>"), "has the token <image> where no image can stand"),
        (chat([{"type": "video"}]), "a part of the type video"),
        (chat([{"type": "image", "image": "a.png"}], images=["b.png"]), "both inside its messages and in a column"),
        ({"image": "a.png", "question": "what", "answer": ["red", "pink"]}, "has a list of answers"),
        (chat("<video>", videos=["a.mp4"]), "has video, but this task reads only text and images"),
        (chat("what", history=[["<image>", "b"]], image="a.png"), "has <image> in its history column"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(prepare, row, message):
    with pytest.raises(ConfigError, match=rf"rows\.jsonl, row 2.*{message}"):
        prepare([chat("fine"), row])


@pytest.mark.extended
def test_images_that_are_not_read_are_reported(prepare):
    display = RecordingDisplay()
    prepare([{"photo": "a.png", "question": "what", "answer": "blue"}], display=display)
    assert "Found no image in 1 row. If a column has them, set data.columns.image=NAME." in display.warnings[0]
    display = RecordingDisplay()
    prepare([{"image": name, "question": "what", "answer": "blue"} for name in ("a.png", "")], display=display)
    assert re.search(r"Reading 1 row with no image as text alone, first .*row 2", display.text)
    with pytest.raises(ConfigError, match="row 1 has the token <image_token>, which the model takes for a part"):
        prepare([chat("<image_token>")], "gemma3")
    named = prepare(
        [{"photo": "a.png", "q": "what", "a": "blue"}],
        **{"data.columns": {"image": "photo", "question": "q", "answer": "a"}},
    )
    assert "pixel_values" in collate(named).inputs

    display = RecordingDisplay()
    prepare([chat("what", images=["a.png"])], display=display, task="causal_lm")
    assert "Only task=image_text_to_text reads images" in display.warnings[0]
    with pytest.raises(ConfigError, match="or use task=image_text_to_text"):
        prepare([chat([IMAGE], images=["a.png"])], task="causal_lm")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"data.processor": {"do_image_spliting": False}},
            "no setting do_image_spliting. Did you mean do_image_splitting",
        ),
        ({"data.processor": {"size": 3.5}}, r"Check data\.processor"),
        ({"data.pack": True}, "can't pack"),
    ],
)
def test_bad_settings_are_refused(prepare, changes, message):
    with pytest.raises(ConfigError, match=message):
        prepare([chat("what")], **changes)


@pytest.mark.extended
def test_a_model_without_a_tower_is_refused(tiny):
    with pytest.raises(ConfigError, match=r"does not offer for task=image_text_to_text.* or task=causal_lm"):
        prepared_of({"model": tiny("causal_lm"), "task": TASK, "data.train": [chat("what")]})


@pytest.mark.extended
@pytest.mark.skipif(transformers.utils.is_torchvision_available(), reason="needs an environment without torchvision")
@pytest.mark.parametrize("processor_class", ["Qwen2_5_VLProcessor", "PixtralProcessor"])
def test_a_processor_that_needs_torchvision_names_the_extra(image_model, tmp_path, processor_class):
    folder = shutil.copytree(image_model("llava"), tmp_path / "model")
    settings = {
        "processor_class": processor_class,
        "image_processor": {"image_processor_type": "Qwen2VLImageProcessor"},
    }
    settings["video_processor"] = {"video_processor_type": "Qwen2VLVideoProcessor"}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match=r"needs torchvision.*pip install 'raypipe\[vision\]'"):
        prepared_of({"model": str(folder), "task": TASK, "data.train": [chat("what")]})


@pytest.mark.extended
@pytest.mark.skipif(not EASY_VQA.is_dir(), reason="needs the easy-VQA files in ../shared/data")
def test_easy_vqa_loads_as_it_stands_and_as_a_spreadsheet_saves_it(prepare, tmp_path):
    clean = prepare(str(EASY_VQA / "test.jsonl"))
    assert len(clean.workload.train) == 153
    records = [json.loads(line) for line in (EASY_VQA / "test.jsonl").read_text().splitlines()]
    (tmp_path / "images").symlink_to(EASY_VQA / "images")
    with (tmp_path / "test.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(["Image", "Question", "Answer"])
        writer.writerows(
            [record["image"].replace("/", "\\"), record["question"], record["answer"]] for record in records
        )
    lines = (EASY_VQA / "test.jsonl").read_text().replace("\n", "\r\n")
    (tmp_path / "test.jsonl").write_bytes(codecs.BOM_UTF16_LE + lines.encode("utf-16-le"))
    for name in ("test.csv", "test.jsonl"):
        assert (
            prepare(str(tmp_path / name))
            .workload.train.table.drop("kept")
            .equals(clean.workload.train.table.drop("kept"))
        )


_WORDS = st.lists(st.integers(10, 14), max_size=6)
_PLACEHOLDER, _HEADER, _STOP = 1, [2, 3, 4], 5


@given(st.lists(st.tuples(st.lists(_WORDS, min_size=1, max_size=3), _WORDS, st.booleans()), min_size=1, max_size=4))
def test_labels_follow_their_tokens_when_images_expand(turns):
    """Each turn has pieces of text with an image between them, and an answer that may be learnt."""
    ids, labels, expanded, expected = [], [], [0], [-100]
    for pieces, answer, is_learnt in turns:
        for number, piece in enumerate(pieces):
            ids += [_PLACEHOLDER] * bool(number) + piece
            # The first token after an image merges with the image's last.
            expanded += [6, _PLACEHOLDER, _PLACEHOLDER, 7, *piece[1:]] if number else piece
        for tokens, token_labels in ((ids, labels), (expanded, expected)):
            tokens += _HEADER
            token_labels += [-100] * (len(tokens) - len(token_labels))
            tokens += [*answer, _STOP]
            token_labels += [*answer, _STOP] if is_learnt else [-100] * (len(answer) + 1)
    assert transfer_labels(np.array(ids), np.array(labels), [_PLACEHOLDER], np.array(expanded)).tolist() == expected
