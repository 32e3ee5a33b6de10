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
    """Return the labels of one chat. Under the tests' template, an answer runs from its header through a stop token."""
    ids = encode(processor, [row])["input_ids"][0].tolist()
    header = processor.tokenizer("<turn>assistant:\n", add_special_tokens=False)["input_ids"]
    labels = [-100] * len(ids)
    for start in range(len(header), len(ids)):
        if ids[start - len(header) : start] == header:
            end = ids.index(processor.tokenizer.eos_token_id, start) + 1
            labels[start:end] = ids[start:end]
    return torch.tensor(labels)


def summed_loss(model, rows, processor=None):
    """Return the loss summed over all answers, and their tokens' number. By default the model's processor is used."""
    processor = processor or load_processor(model.name_or_path)
    inputs = encode(processor, rows).to(model.device, torch.float32)
    labels = [label(processor, row) for row in rows]
    targets = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)[:, 1:].flatten()
    logits = model(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1).float()
    return F.cross_entropy(logits, targets.to(model.device), reduction="sum"), int((targets != -100).sum())


@torch.no_grad()
def generate(model, processor, rows, **options):
    """Return the tokens with which transformers answers the last question of each chat, all in one batch."""
    prompts = [row | {"messages": row["messages"][:-1]} for row in rows]
    inputs = encode(processor, prompts, add_generation_prompt=True, padding_side="left").to(model.device, torch.float32)
    answers = model.eval().generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :].tolist()
    stop = processor.tokenizer.eos_token_id
    return [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in answers]
