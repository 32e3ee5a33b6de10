"""The plain training loop that tests compare with: one process, the whole batch at once, and nothing from raypipe."""

import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from transformers import get_scheduler

from tests import image_chats, preference_losses

AUTO = {
    "causal_lm": transformers.AutoModelForCausalLM,
    **dict.fromkeys(["dpo", "orpo", "kto"], transformers.AutoModelForCausalLM),
    "reward": transformers.AutoModelForSequenceClassification,
    "masked_lm": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classification": transformers.AutoModelForSequenceClassification,
    "multi_label": transformers.AutoModelForSequenceClassification,
    "token_classification": transformers.AutoModelForTokenClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "question_answering": transformers.AutoModelForQuestionAnswering,
    "span_corruption": transformers.AutoModelForSeq2SeqLM,
    "denoising": transformers.AutoModelForSeq2SeqLM,
    "image_classification": transformers.AutoModelForImageClassification,
    "image_text_to_text": transformers.AutoModelForImageTextToText,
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
    """The trained model, with each step's loss, gradient norm and learning rate."""

    model: torch.nn.Module
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    lrs: list = field(default_factory=list)


def summed_loss(model, rows, task="causal_lm", router_loss=0.0):
    """Return the loss summed over all labels of the tokenized `rows`, and the number of labels.

    For every task but `causal_lm` and the preference tasks, it is the loss that the model itself computes.
    """
    if task in preference_losses.TASKS:
        return preference_losses.summed_loss(model, rows, task)
    if task == "image_text_to_text":
        return image_chats.summed_loss(model, rows)
    if task in ("question_answering", "image_classification"):
        total = 0
        for row in rows:  # One row at a time, so that there is no padding.
            inputs = {key: torch.as_tensor(value, device=model.device)[None] for key, value in row.items()}
            total = total + model(**inputs).loss
        return total, len(rows)

    inputs = _pad_inputs(model, rows)
    if task == "causal_lm":
        return _next_token_loss(model, inputs, rows, router_loss)
    if task in ("classification", "regression"):
        labels = _pad([[row["label"]] for row in rows], 0, model.device)[:, 0]
        count = len(rows)
    elif task == "multi_label":  # Given a float for each label, the model chooses the binary cross-entropy.
        labels = torch.tensor([row["labels"] for row in rows], dtype=torch.float32, device=model.device)
        count = len(rows)
    else:
        labels = _pad([row["labels"] for row in rows], -100, model.device)
        count = int((labels != -100).sum())
    return model(**inputs, labels=labels).loss * count, count


def _pad(lists, pad_value, device):
    tensors = [torch.tensor(values, device=device) for values in lists]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=pad_value)


def _pad_inputs(model, rows):
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    masks = [row.get("attention_mask", [1] * len(row["input_ids"])) for row in rows]
    inputs = {
        "input_ids": _pad([row["input_ids"] for row in rows], pad_id, model.device),
        "attention_mask": _pad(masks, 0, model.device),
    }
    if "token_type_ids" in rows[0]:
        inputs["token_type_ids"] = _pad([row["token_type_ids"] for row in rows], 0, model.device)
    return inputs


def _next_token_loss(model, inputs, rows, router_loss):
    """A row without `labels` predicts all of its tokens. `router_loss` is the coefficient of the auxiliary loss."""
    input_ids = inputs["input_ids"]
    default_labels = input_ids.masked_fill(inputs["attention_mask"] == 0, -100).tolist()
    label_lists = [row.get("labels", default) for row, default in zip(rows, default_labels, strict=True)]
    labels = _pad(label_lists, -100, model.device)
    labels = F.pad(labels, (0, input_ids.shape[1] - labels.shape[1]), value=-100)
    targets = labels[:, 1:].flatten()
    count = int((targets != -100).sum())

    output = model(**inputs, use_cache=False)
    total = F.cross_entropy(output.logits[:, :-1].flatten(0, 1).float(), targets, reduction="sum")
    if router_loss:
        total = total + router_loss * output.aux_loss * count
    return total, count


@torch.no_grad()
def evaluation_loss(model, rows, task="causal_lm"):
    """Return the mean loss per label, computed one row at a time."""
    model.eval()
    totals, counts = zip(*[summed_loss(model, [row], task) for row in rows], strict=True)
    return sum(total.item() for total in totals) / sum(counts)


def load(folder, task="causal_lm"):
    """Return a saved model in float32. One that has a processor's files is loaded whole, with its towers."""
    model_class = AUTO[task]
    if task == "causal_lm" and Path(folder, "processor_config.json").exists():
        model_class = transformers.AutoModelForMultimodalLM
    return model_class.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


def train(settings, rows, device="cpu", skip=(), prepare=None, autocast=None, parts=1, loss_scale=1, router_loss=0.0):
    """Follow raypipe's `settings` over the tokenized `rows` in order, and return a `Reference`.

    The steps in `skip`, counted from 1, make no update. `prepare` may change the loaded model or return another.
    `autocast` is a dtype to compute in, and `parts` is the number of forward passes that a batch is split into.
    """
    task = settings.get("task", "causal_lm")
    model = load(settings["model"], task).to(device).train()
    if prepare:
        model = prepare(model) or model
    optimizer = _build_optimizer(model, settings["optimizer"])
    scheduler = _build_scheduler(settings["optimizer"], settings["steps"])
    batches = _split(rows, settings["batch"])
    rows_per_pass = math.ceil(settings["batch"] / parts)

    result = Reference(model)
    for step in range(settings["steps"]):
        lr = scheduler.get_last_lr()[0]
        for group in optimizer.param_groups:
            group["lr"] = lr
        total = 0
        count = 0
        batch = batches[step % len(batches)]
        micro_batches = _split(batch, rows_per_pass)
        if task == "kto":  # whose loss depends on them
            micro_batches = [list(part) for part in np.array_split(batch, min(parts, len(batch)))]
        for micro_batch in micro_batches:
            with torch.autocast(device, autocast, enabled=autocast is not None):
                micro_total, micro_count = summed_loss(model, micro_batch, task, router_loss)
            total = total + micro_total
            count += micro_count
        loss = total / max(count, 1)

        (loss * loss_scale).backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= loss_scale
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings["optimizer"]["clip"] or math.inf)
        if count and step + 1 not in skip:
            optimizer.step()
        optimizer.zero_grad()

        result.losses.append(loss.item())
        result.norms.append(norm.item())
        result.lrs.append(lr)
        scheduler.optimizer.step()
        scheduler.step()
    return result


def _split(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _build_optimizer(model, settings):
    options = {key: settings[key] for key in ("lr", "momentum", "nesterov", "betas", "eps") if key in settings}
    groups = parameter_groups(dict(model.named_parameters()), weight_decays(model, settings))
    return OPTIMIZERS[settings["name"]](groups, **options)


def weight_decays(model, settings):
    """Return each parameter's weight decay, by name. With `no_decay`, the Trainer of transformers decides."""
    decays = dict.fromkeys(dict(model.named_parameters(remove_duplicate=False)), settings.get("weight_decay", 0))
    if settings.get("no_decay"):
        decayed = transformers.Trainer.get_decay_parameter_names(None, model)
        decays |= dict.fromkeys(decays.keys() - decayed, 0)
    return decays


def parameter_groups(weights, decays):
    """Return an optimizer's groups for `weights`, one for each weight."""
    return [{"params": [weight], "weight_decay": decays[name]} for name, weight in weights.items()]


def _build_scheduler(settings, num_steps):
    """The scheduler drives an optimizer of its own, which steps even when the model's does not."""
    name = "constant_with_warmup" if settings["schedule"] == "constant" else settings["schedule"]
    dummy_optimizer = torch.optim.SGD([torch.zeros(1)], settings["lr"])
    return get_scheduler(name, dummy_optimizer, settings.get("warmup", 0), num_steps)
