"""The reference: one process, the whole batch at once, and nothing from raypipe."""

import math
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from transformers import get_scheduler

AUTO = {
    "causal_lm": transformers.AutoModelForCausalLM,
    "masked_lm": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classification": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "question_answering": transformers.AutoModelForQuestionAnswering,
    "span_corruption": transformers.AutoModelForSeq2SeqLM,
    "denoising": transformers.AutoModelForSeq2SeqLM,
    "image_classification": transformers.AutoModelForImageClassification,
}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, foreach=False),
    "adam": partial(torch.optim.Adam, foreach=False),
    "adamw": partial(torch.optim.AdamW, foreach=False),
    "nadamw": partial(torch.optim.NAdam, foreach=False, decoupled_weight_decay=True),
    "adafactor": partial(transformers.Adafactor, scale_parameter=False, relative_step=False),
}


@dataclass
class Reference:
    model: torch.nn.Module
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    rates: list = field(default_factory=list)


def summed_loss(model, rows, task="causal_lm", router_loss=0.0):
    """The loss over all labels of `rows`, and their count. Beyond `causal_lm` it is the model's own."""

    if task in ("question_answering", "image_classification"):  # a row at a time, so that there is no padding
        each = ({key: torch.as_tensor(value, device=model.device)[None] for key, value in row.items()} for row in rows)
        return sum(model(**inputs).loss for inputs in each), len(rows)

    def padded(lists, filler):
        tensors = [torch.tensor(each, device=model.device) for each in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)

    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    ids = padded([row["input_ids"] for row in rows], pad or 0)
    mask = padded([row.get("attention_mask", [1] * len(row["input_ids"])) for row in rows], 0)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if "token_type_ids" in rows[0]:
        inputs["token_type_ids"] = padded([row["token_type_ids"] for row in rows], 0)
    if task in ("classification", "regression"):
        return model(**inputs, labels=padded([[row["label"]] for row in rows], 0)[:, 0]).loss * len(rows), len(rows)
    if task != "causal_lm":
        labels = padded([row["labels"] for row in rows], -100)
        count = int((labels != -100).sum())
        return model(**inputs, labels=labels).loss * count, count
    defaults = ids.masked_fill(mask == 0, -100).tolist()
    targets = padded([row.get("labels", default) for row, default in zip(rows, defaults, strict=True)], -100)
    targets = F.pad(targets, (0, ids.shape[1] - targets.shape[1]), value=-100)[:, 1:].flatten()
    output, count = model(**inputs, use_cache=False), int((targets != -100).sum())
    total = F.cross_entropy(output.logits[:, :-1].flatten(0, 1).float(), targets, reduction="sum")
    return total + (router_loss * output.aux_loss * count if router_loss else 0), count


@torch.no_grad()
def evaluation_loss(model, rows, task="causal_lm"):
    sums = [summed_loss(model.eval(), [row], task) for row in rows]
    return sum(total.item() for total, _ in sums) / sum(count for _, count in sums)


def train(settings, rows, device="cpu", skip=(), prepare=None, autocast=None, parts=1, loss_scale=1, router_loss=0.0):
    """Follow a raypipe config over `rows` in file order. The steps in `skip` make no update."""
    task = settings.get("task", "causal_lm")
    model = AUTO[task].from_pretrained(settings["model"], use_kernels=False).to(device).train()
    if prepare:
        model = prepare(model) or model
    wanted = settings["optimizer"]
    options = {key: wanted[key] for key in ("lr", "momentum", "nesterov", "betas", "eps") if key in wanted}
    optimizer = OPTIMIZERS[wanted["name"]](model.parameters(), weight_decay=wanted.get("weight_decay", 0), **options)
    steps, size, schedule = settings["steps"], settings["batch"], wanted["schedule"]
    name = "constant_with_warmup" if schedule == "constant" else schedule
    rates = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], wanted["lr"]), wanted.get("warmup", 0), steps)
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    reference = Reference(model)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rates.get_last_lr()[0]
        batch = batches[step % len(batches)]
        sums = []
        for start in range(0, len(batch), -(-size // parts)):
            with torch.autocast(device, autocast, enabled=autocast is not None):
                sums.append(summed_loss(model, batch[start : start - (-size // parts)], task, router_loss))
        count = sum(count for _, count in sums)
        loss = sum(total for total, _ in sums) / max(count, 1)
        (loss * loss_scale).backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= loss_scale
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), wanted["clip"] or math.inf)
        if count and step + 1 not in skip:
            optimizer.step()
        optimizer.zero_grad()
        reference.losses.append(loss.item())
        reference.norms.append(norm.item())
        reference.rates.append(rates.get_last_lr()[0])
        rates.optimizer.step()
        rates.step()
    return reference
