"""Tiny models that come with a tokenizer, and files of text and pictures for each task."""

import csv
import functools
import re

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests import reference, shrink, zoo

KINDS = {
    "causal_lm": "gpt2",
    "masked_lm": "bert",
    "span_corruption": "t5",
    "denoising": "bart",
    "classification": "bert",
    "regression": "distilbert",
    "question_answering": "bert",
    "seq2seq": "t5",
    "image_classification": "vit",
}
PAD, START, END, MASK, FIRST_SENTINEL = range(5)
CLASSES = ["bad", "fine", "good"]
CHAT = (
    "{% for each in messages %}<s>{{ each.role }}\n{{ each.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_WORDS = re.findall(r"[a-z]{2,7}", zoo.TEXT[:20_000])
_FRAMES = {"t5": "$A </s>", "gpt2": "$A"} | dict.fromkeys(("llama", "gemma2", "mamba"), "<s> $A")


@functools.cache
def tokenizer(kind):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>", "<mask>", *(f"<extra_id_{number}>" for number in range(8))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=shrink.VOCABULARY, special_tokens=special, initial_alphabet=alphabet)
    inner.train_from_iterator([zoo.TEXT[:30_000]], trainer)
    single = _FRAMES.get(kind, "<s> $A </s>")
    inner.post_processor = processors.TemplateProcessing(single, f"{single} $B:1 </s>:1", [("<s>", 1), ("</s>", 2)])
    names = {"pad_token": "<pad>", "cls_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_input_names=inputs, chat_template=CHAT, **names
    )


def save_model(folder, task, kind=None, **changes):
    kind = kind or KINDS[task]
    model_class = reference.AUTO[task]._model_mapping[transformers.CONFIG_MAPPING[kind]]
    if task in ("classification", "image_classification") and "id2label" not in changes:
        changes["id2label"] = dict(enumerate(CLASSES))
    changes |= {"num_labels": 1} if task == "regression" else {}
    if isinstance(changes.get("id2label"), tuple):
        changes["id2label"] = dict(enumerate(changes["id2label"]))
    next(shrink.tiny_models(model_class, kind, **changes)).save_pretrained(folder)
    if task == "image_classification":
        statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
        transformers.ViTImageProcessor(size=32, **statistics).save_pretrained(folder)
    else:
        tokenizer(kind).save_pretrained(folder)
    return str(folder)


def records(task, count, seed=0):
    """Rows of text, of uneven lengths."""
    random = np.random.default_rng(seed)

    def text(most=8):
        start = random.integers(len(_WORDS) - most)
        return " ".join(_WORDS[start : start + random.integers(3, most)]) + "."

    def one(index):
        if task == "question_answering":
            context = f"{text()} Find {index} here. {text()}"
            return {"id": f"q{index}", "question": text(4), "context": context, "answer": f"Find {index}"}
        return {
            "causal_lm": {"prompt": text(), "completion": f" {text()}"},
            "classification": {"text": text(), "text_pair": text(), "label": CLASSES[index % 3]},
            "regression": {"text": text(), "label": round(random.normal(), 2)},
            "seq2seq": {"source": text(12), "target": text(5)},
        }.get(task, {"text": f"{text()} {text()} {text()}"})

    return [one(index) for index in range(count)]


def write_csv(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def write_pictures(folder, count, seed=0, size=(48, 48)):
    random = np.random.default_rng(seed)
    for index in range(count):
        (folder / CLASSES[index % 3]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / CLASSES[index % 3] / f"{index:02}.png")
    return str(folder)


def write_split(folder, task, name, count, seed=0):
    if task == "image_classification":
        return write_pictures(folder / name, count, seed)
    return write_csv(folder / f"{name}.csv", records(task, count, seed))


def settings(folder, model, task, **changes):
    """One epoch of SGD over 31 rows in file order, and 13 rows to evaluate."""
    splits = {"data.train": write_split(folder, task, "a", 31), "data.eval": write_split(folder, task, "b", 13, 1)}
    optimizer = {"name": "sgd", "lr": 0.1, "clip": 0.3, "schedule": "constant"}
    run = {"batch": 10, "agg": 4, "steps": 4, "optimizer": optimizer, "data.shuffle": False, "out": str(folder / "run")}
    return {"model": model, "task": task} | splits | run | changes
