"""One step's gradients of any architecture that reads images, and what it generates: unsplit, and from the engine."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from tests import image_chats, image_models
from tests.harness import evaluate, job_of, predictions
from tests.splitting import Case, copy_gradients

_GENERATE = {"max_new_tokens": 4}
_SEARCH_SECONDS = 20
_MAX_LENGTH = 2500


@dataclass
class ImageCase(Case):
    """A saved tiny model with its processor, three chats, and the gradients that all its weights have unsplit."""

    @staticmethod
    def build(model_type, folder):
        """Save a tiny model in `folder`/model and return its case, or None if none runs in transformers alone.

        The chats have two images, one and none, or one each if the processor takes nothing else.
        """
        deadline = time.monotonic() + _SEARCH_SECONDS
        choices = [image_chats.make_rows(folder, counts, seed) for seed, counts in enumerate([(2, 1, 0), (1, 1, 1)])]
        for model, processor in image_models.tiny_models(model_type):
            for rows in choices:
                with suppress(Exception):
                    rows.sort(key=lambda row: -image_chats.encode(processor, [row])["input_ids"].numel())
                    assert image_chats.encode(processor, rows)["input_ids"].shape[1] <= _MAX_LENGTH
                    image_chats.summed_loss(model, rows, processor)
                    image_models.save(model, processor, folder / "model")
                    case = ImageCase("image_text_to_text", folder, rows, {}, training=True)._with_gradients([rows])
                    if all(gradient.isfinite().all() for gradient in case.gradients.values()):
                        return case
            if time.monotonic() > deadline:
                break
        return None

    def row_by_row(self):
        """Return this case with the gradients that it has if each row is a micro-batch."""
        return self._with_gradients([[row] for row in self.rows])

    def settings(self):
        return super().settings() | {"train_towers": True}

    def job(self):
        return job_of(self.settings())

    def generate_unsplit(self):
        """Return each row's tokens from transformers, or None if the model does not generate there."""
        model, processor = image_chats.load(self.folder / "model")
        with suppress(Exception):
            return image_chats.generate(model, processor, self.rows, **_GENERATE)
        return None

    def generate_split(self):
        """Return each row's tokens, with the model cut at every possible place and the rows in one micro-batch."""
        graph = self.job().graph
        settings = self.settings() | {"stages": 3, "cuts": [graph.units[cut].name for cut in graph.cut_points]}
        settings["data.eval"] = settings.pop("data.train")
        result = evaluate(settings | {"agg": 1, "generate": _GENERATE, "out": str(self.folder / "evaluation")})
        return [line["tokens"] for line in predictions(result)]

    def _with_gradients(self, micro_batches):
        model, processor = image_chats.load(self.folder / "model")
        torch.manual_seed(0)
        losses = [image_chats.summed_loss(model.train(), rows, processor) for rows in micro_batches]
        totals, counts = zip(*losses, strict=True)
        (sum(totals) / sum(counts)).backward()
        return replace(self, gradients=copy_gradients(model.named_parameters()))
