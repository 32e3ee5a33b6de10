"""Chats with images, and their loss in a plain loop that uses nothing from raypipe."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

_WORDS = ("red", "blue", "square", "what", "is", "the", "shape", "left", "of", "it", "and", "yes")


def make_rows(folder, image_counts, seed=0):
    """Return a chat for each count, with that many images of random sizes. Every third chat has a second turn."""
    rng = np.random.default_rng(seed)

    def say(most_words):
        return {"type": "text", "text": " ".join(rng.choice(_WORDS, rng.integers(1, most_words + 1)))}

    rows = []
    for number, count in enumerate(image_counts):
        paths = [str(folder / f"{seed}-{number}-{index}.png") for index in range(count)]
        for path in paths:
            Image.fromarray(rng.integers(0, 256, (*rng.integers(40, 130, 2), 3), np.uint8)).save(path)
        images = [{"type": "image"} for _ in paths]
        questions = [[*images, say(8)]] if number % 3 else [[*images[:1], say(8)], [say(4), *images[1:]]]
        messages = []
        for content in questions:
            messages += [{"role": "user", "content": content}, {"role": "assistant", "content": [say(5)]}]
        rows.append({"messages": messages, "images": paths})
    return rows


def load(folder):
    """Return a saved model in float32, and its processor."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    return model, transformers.AutoProcessor.from_pretrained(folder)


load_processor = functools.cache(transformers.AutoProcessor.from_pretrained)


def open_images(row):
    return [Image.open(path).convert("RGB") for path in row["images"]]


def encode(processor, rows, add_generation_prompt=False, padding_side="right"):
    """Return the processor's output for a batch of chats."""
    options = {"add_generation_prompt": add_generation_prompt, "tokenize": False}
    texts = [processor.apply_chat_template(row["messages"], **options) for row in rows]
    images = [open_images(row) for row in rows]
    images = images if any(images) else None
    return processor(text=texts, images=images, padding=True, padding_side=padding_side, return_tensors="pt")


def label(processor, row):
    """Return the labels of one chat. Each answer lies between the tokens of two prefixes of the chat."""
    ids = encode(processor, [row])["input_ids"][0]
    labels = torch.full_like(ids, -100)
    for index, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            start = encode(processor, [_take_messages(row, index)], add_generation_prompt=True)["input_ids"].shape[1]
            end = encode(processor, [_take_messages(row, index + 1)])["input_ids"].shape[1]
            labels[start:end] = ids[start:end]
    return labels


def _take_messages(row, count):
    messages = row["messages"][:count]
    image_count = sum(part["type"] == "image" for message in messages for part in message["content"])
    return {"messages": messages, "images": row["images"][:image_count]}


def summed_loss(model, rows, processor=None):
    """Return the loss summed over all answers, and their tokens' number. By default the model's processor is used."""
    processor = processor or load_processor(model.name_or_path)
    inputs = encode(processor, rows).to(model.device, torch.float32)
    labels = [label(processor, row) for row in rows]
    targets = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)[:, 1:].flatten()
    logits = model(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1).float()
    return F.cross_entropy(logits, targets.to(model.device), reduction="sum"), int((targets != -100).sum())


@torch.no_grad()
def generate(model, processor, row, **options):
    """Return the tokens with which transformers answers the last question of a chat."""
    inputs = encode(processor, [_take_messages(row, len(row["messages"]) - 1)], add_generation_prompt=True)
    return model.eval().generate(**inputs.to(model.device), **options)[0, inputs["input_ids"].shape[1] :].tolist()
