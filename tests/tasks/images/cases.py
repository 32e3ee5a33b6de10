"""Settings and references for the tests of chats with images."""

from pathlib import Path

from tests import image_chats

TASK = "image_text_to_text"
ARCHITECTURES = ["idefics3", "gemma3", "llava", "qwen2_5_vl", "mistral3"]
# In steps of six rows and three micro-batches, one micro-batch of each step has no image.
IMAGE_COUNTS = (2, 1, 0, 0, 0, 1, 0, 0, 1, 2, 1, 0, 1)


def case(settings_for, model, **changes):
    """Return settings for three steps, the last of one row, with the rows for training and those for evaluation."""
    folder = Path(settings_for(model, [])["out"]).parent
    rows = image_chats.make_rows(folder, IMAGE_COUNTS)
    eval_rows = image_chats.make_rows(folder, (1, 0, 2, 1), seed=1)
    settings = settings_for(model, rows, eval_rows, **{"task": TASK, "batch": 6, "agg": 3, "steps": 3} | changes)
    return settings, rows, eval_rows


def freeze_towers(model):
    """Freeze all that lies outside the language model."""
    language_parts = (model.get_decoder(), model.get_output_embeddings())
    model.requires_grad_(False)
    for part in language_parts:
        part.requires_grad_(True)
    return model


def find_module(model, ending):
    """Return the name of the first module whose name has this ending."""
    return next(name for name, _ in model.named_modules() if name.endswith(ending))
