"""The preference losses from their papers, one sequence at a time on whole logits, with nothing from raypipe.

A row has token ids as a user gives them. `annotate` adds the loss's settings and the reference's log-probabilities.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

from tests import zoo

TASKS = ("dpo", "orpo", "kto", "reward")


def make_rows(task, count, seed=0, longest=14):
    """Return ragged rows of tokens. Some answers begin alike, and all use a few tokens, so that training shows."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(count):
        prompt = rng.integers(5, zoo.VOCABULARY, rng.integers(1, longest)).tolist()
        start = [7] * (index % 3)
        chosen = start + rng.integers(10, 16, rng.integers(1, longest)).tolist()
        rejected = start + rng.integers(16, 22, rng.integers(1, longest)).tolist()
        if task == "kto":
            is_desirable = index % 4 > 0
            rows.append(
                {"prompt_ids": prompt, "completion_ids": chosen if is_desirable else rejected, "label": is_desirable}
            )
        else:
            rows.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
    return rows


@torch.no_grad()
def annotate(model, rows, settings):
    """Return the rows as `summed_loss` takes them. `model` is the reference."""
    options = {"beta": 0.1, "smoothing": settings.get("label_smoothing", 0)} | settings.get("preference", {})
    cycle = list(np.random.default_rng(0).permutation(len(rows)))
    annotated = []
    for index, row in enumerate(rows):
        if settings["task"] == "kto":
            answers = [row["completion_ids"], rows[cycle[cycle.index(index) - 1]]["completion_ids"]]
        else:
            answers = [row["chosen_ids"], row["rejected_ids"]]
        row = row | options | {"answers": answers, "reference": 0}
        if settings["task"] in ("dpo", "kto"):
            row["reference"] = log_probs(model.eval(), row)
        annotated.append(row)
    return annotated


def log_probs(model, row):
    """Return the log-probability of each of the row's two answers."""
    sums = []
    for answer in row["answers"]:
        ids = torch.tensor([row["prompt_ids"] + answer], device=model.device)
        logits = model(input_ids=ids, use_cache=False).logits[0, -len(answer) - 1 : -1]
        sums.append(logits.double().log_softmax(1).gather(1, ids[0, -len(answer) :, None]).sum())
    return torch.stack(sums)


def rewards(model, row, task):
    """Return the rewards of the row's two answers."""
    if task == "reward":
        ids = [torch.tensor([row["prompt_ids"] + answer], device=model.device) for answer in row["answers"]]
        return torch.cat([model(input_ids=each).logits[0] for each in ids])
    if task == "orpo":
        return row["beta"] * log_probs(model, row) / _lengths(row, model)
    return row["beta"] * (log_probs(model, row) - row["reference"])


def summed_loss(model, rows, task):
    """Return the loss summed over the rows of one micro-batch, and their number."""
    all_rewards = [rewards(model, row, task) for row in rows]
    if task != "kto":
        return sum(_pair_loss(each, row, task, model) for each, row in zip(all_rewards, rows, strict=True)), len(rows)
    reference_point = max(0.0, np.mean([each[1].item() for each in all_rewards]))
    total = 0
    for (reward, _), row in zip(all_rewards, rows, strict=True):
        if row["label"]:
            total += row.get("desirable_weight", 1) * (1 - torch.sigmoid(reward - reference_point))
        else:
            total += row.get("undesirable_weight", 1) * (1 - torch.sigmoid(reference_point - reward))
    return total, len(rows)


def _pair_loss(pair_rewards, row, task, model):
    beta = row["beta"]
    if task == "orpo":
        probabilities = (pair_rewards / beta).exp()
        odds = probabilities / (1 - probabilities)
        return -probabilities[0].log() - beta * F.logsigmoid((odds[0] / odds[1]).log())
    if row.get("loss") == "ipo":
        by_token = pair_rewards / beta / _lengths(row, model)
        return (by_token[0] - by_token[1] - 1 / (2 * beta)) ** 2
    preferred = torch.tensor(1.0 - row["smoothing"], device=model.device, dtype=pair_rewards.dtype)
    return F.binary_cross_entropy_with_logits(pair_rewards[0] - pair_rewards[1], preferred)


def _lengths(row, model):
    return torch.tensor([len(answer) for answer in row["answers"]], device=model.device)


def first_loss(task):
    """The loss of a model that is its own reference."""
    return {"dpo": math.log(2), "kto": 0.5}[task]
