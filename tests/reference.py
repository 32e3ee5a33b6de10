"""The reference: one process, the whole batch at once, and nothing from raypipe."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, get_scheduler


@dataclass
class Reference:
    model: torch.nn.Module
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    rates: list = field(default_factory=list)


def summed_loss(model, rows):
    """The loss over all labels of `rows`, and their count."""
    width = max(len(row["input_ids"]) for row in rows)
    ids, mask = torch.zeros(2, len(rows), width, dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for line, row in enumerate(rows):
        length = len(row["input_ids"])
        ids[line, :length] = torch.tensor(row["input_ids"])
        mask[line, :length] = torch.tensor(row.get("attention_mask", [1] * length))
        default = ids[line, :length].masked_fill(mask[line, :length] == 0, -100)
        labels[line, :length] = torch.tensor(row["labels"]) if "labels" in row else default
    logits = model(input_ids=ids.to(model.device), attention_mask=mask.to(model.device), use_cache=False).logits
    targets = labels[:, 1:].flatten().to(model.device)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), targets, reduction="sum"), int((targets != -100).sum())


@torch.no_grad()
def evaluation_loss(model, rows):
    sums = [summed_loss(model.eval(), [row]) for row in rows]
    return sum(total.item() for total, _ in sums) / sum(count for _, count in sums)


def train(settings, rows, device="cpu", skip=(), prepare=None):
    """Follow a raypipe config over `rows` in file order. The steps in `skip` make no update."""
    model = AutoModelForCausalLM.from_pretrained(settings["model"], use_kernels=False).to(device).train()
    if prepare:
        prepare(model)
    wanted = settings["optimizer"]
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[wanted["name"]]
    options = {key: wanted[key] for key in ("lr", "momentum", "nesterov", "betas", "eps") if key in wanted}
    optimizer = kind(model.parameters(), weight_decay=wanted.get("weight_decay", 0), foreach=False, **options)
    steps, size, schedule = settings["steps"], settings["batch"], wanted["schedule"]
    name = "constant_with_warmup" if schedule == "constant" else schedule
    rates = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], wanted["lr"]), wanted.get("warmup", 0), steps)
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    reference = Reference(model)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rates.get_last_lr()[0]
        total, count = summed_loss(model, batches[step % len(batches)])
        loss = total / max(count, 1)
        loss.backward()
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
