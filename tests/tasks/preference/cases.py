"""Settings for the preference tasks, and the plain loop that follows them."""

import torch

from tests import preference_losses, reference, zoo


def case(settings_for, task, model="qwen3", count=31, **changes):
    """Return settings and rows for five steps over 31 ragged rows, in four uneven micro-batches."""
    rows = preference_losses.make_rows(task, count)
    settings = settings_for(model, rows, preference_losses.make_rows(task, 9, seed=1), task=task, **changes)
    if task == "reward" and model in zoo.ARCHITECTURES:
        folder = f"{settings['out']}-scorer"
        torch.manual_seed(0)
        reference.AUTO[task].from_pretrained(settings["model"], num_labels=1, pad_token_id=0).save_pretrained(folder)
        settings["model"] = folder
    return settings, rows


def annotated(settings, rows, prepare=None):
    """Return the rows with the log-probabilities of the model as the run starts."""
    model = reference.load(settings["model"], settings["task"])
    return preference_losses.annotate(prepare(model) if prepare else model, rows, settings)


def follow(settings, rows, prepare=lambda model: model, **options):
    """Return the plain loop's result, with dropout off."""
    parts = settings["agg"] * settings.get("replicas", 1)
    rows = annotated(settings, rows, prepare)
    return reference.train(settings, rows, prepare=lambda model: prepare(model).eval(), parts=parts, **options)
