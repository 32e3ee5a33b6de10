"""Tiny models that come with a tokenizer, and files of text and images for each task."""

import csv
import functools
import re

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests import reference, shrink, zoo

# The model type that each task is tested on by default.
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
    "token_classification": "bert",
    "multi_label": "distilbert",
}
# The ids of the tokenizer's special tokens.
PAD, START, END, MASK, FIRST_SENTINEL = range(5)
NUM_SENTINELS = 8
CLASSES = ["bad", "fine", "good"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
CHAT = (
    "{% for each in messages %}<s>{{ each.role }}\n{{ each.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_WORDS = re.findall(r"[a-z]{2,7}", zoo.TEXT[:20_000])
# The special tokens around a text, for the model types that do not put one on both sides.
_TEXT_TEMPLATES = {"t5": "$A </s>", "gpt2": "$A"} | dict.fromkeys(["llama", "gemma2", "mamba", "mixtral"], "<s> $A")


@functools.cache
def tokenizer(model_type):
    """Train a small byte-level BPE tokenizer that adds special tokens as that model type's does."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    sentinels = [f"<extra_id_{number}>" for number in range(NUM_SENTINELS)]
    trainer = trainers.BpeTrainer(
        vocab_size=shrink.VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>", "<mask>", *sentinels],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    backend.train_from_iterator([zoo.TEXT[:30_000]], trainer)

    single = _TEXT_TEMPLATES.get(model_type, "<s> $A </s>")
    pair = f"{single} $B:1 </s>:1"
    backend.post_processor = processors.TemplateProcessing(single, pair, [("<s>", START), ("</s>", END)])
    input_names = ["input_ids", "attention_mask"]
    if model_type == "bert":
        input_names.append("token_type_ids")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=input_names,
        chat_template=CHAT,
        pad_token="<pad>",
        cls_token="<s>",
        eos_token="</s>",
        mask_token="<mask>",
    )


def save_model(folder, task, kind=None, **changes):
    """Save a tiny model of the type `kind` with its tokenizer or image processor, and return the folder.

    `changes` go into its config. `id2label` may be given as a tuple of names.
    """
    model_type = kind or KINDS[task]
    model_class = reference.AUTO[task]._model_mapping[transformers.CONFIG_MAPPING[model_type]]
    if task in ("classification", "multi_label", "image_classification"):
        changes.setdefault("id2label", tuple(CLASSES))
    if task == "token_classification":
        changes.setdefault("id2label", tuple(TAGS))
    if task in ("regression", "reward"):
        changes["num_labels"] = 1
    if isinstance(changes.get("id2label"), tuple):
        changes["id2label"] = dict(enumerate(changes["id2label"]))
    next(shrink.tiny_models(model_class, model_type, **changes)).save_pretrained(folder)
    if task == "image_classification":
        processor = transformers.ViTImageProcessor(size=32, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4])
    else:
        processor = tokenizer(model_type)
    processor.save_pretrained(folder)
    return str(folder)


def records(task, count, seed=0):
    """Return `count` records of text for a task, of uneven lengths."""
    rng = np.random.default_rng(seed)

    def sentence(word_limit=8):
        start = rng.integers(len(_WORDS) - word_limit)
        return " ".join(_WORDS[start : start + rng.integers(3, word_limit)]) + "."

    def record(index):
        if task == "question_answering":
            context = f"{sentence()} Find {index} here. {sentence()}"
            return {"id": f"q{index}", "question": sentence(4), "context": context, "answer": f"Find {index}"}
        if task == "token_classification":
            words = sentence().split()
            return {"tokens": " ".join(words), "tags": " ".join(rng.choice(TAGS, len(words)))}
        if task == "multi_label":
            return {"text": sentence(), "labels": ",".join(name for name in CLASSES if rng.random() < 0.4)}
        # All of these are drawn whatever the task. Stored results depend on that order of the draws.
        by_task = {
            "causal_lm": {"prompt": sentence(), "completion": f" {sentence()}"},
            "classification": {"text": sentence(), "text_pair": sentence(), "label": CLASSES[index % 3]},
            "regression": {"text": sentence(), "label": round(rng.normal(), 2)},
            "seq2seq": {"source": sentence(12), "target": sentence(5)},
        }
        plain_text = {"text": f"{sentence()} {sentence()} {sentence()}"}
        return by_task.get(task, plain_text)

    return [record(index) for index in range(count)]


def write_csv(path, rows, **options):
    """Write dicts as a CSV file with a header, and return its path. `options` go to `csv.DictWriter`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def write_images(folder, count, seed=0, size=(48, 48)):
    """Write images of noise into a subfolder for each class, and return the folder."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        class_folder = folder / CLASSES[index % 3]
        class_folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(class_folder / f"{index:02}.png")
    return str(folder)


def write_split(folder, task, name, count, seed=0):
    """Write a task's data as `name.csv`, or as the folder `name` for images, and return its path."""
    if task == "image_classification":
        return write_images(folder / name, count, seed)
    return write_csv(folder / f"{name}.csv", records(task, count, seed))


def settings(folder, model, task, **changes):
    """Write a task's data, and return the settings for one epoch of SGD over 31 rows in order, with 13 to evaluate."""
    defaults = {
        "model": model,
        "task": task,
        "data.train": write_split(folder, task, "a", 31),
        "data.eval": write_split(folder, task, "b", 13, seed=1),
        "batch": 10,
        "agg": 4,
        "steps": 4,
        "optimizer": {"name": "sgd", "lr": 0.1, "clip": 0.3, "schedule": "constant"},
        "data.shuffle": False,
        "out": str(folder / "run"),
    }
    return defaults | changes
