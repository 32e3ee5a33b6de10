"""One step's gradients of any architecture: from its own loss, unsplit, and from the engine under a given layout."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from raypipe.config import load_config
from raypipe.data.rows import ExampleTable, write_examples
from raypipe.engine.job import Job
from raypipe.engine.pipeline import LocalPipeline
from raypipe.models.hub import find_model
from raypipe.schedules.plan import Plan
from raypipe.tasks.plain_module import PlainModuleTask
from raypipe.trainer.preparation import examined
from tests import reference, shrink, zoo
from tests.harness import job_of

MODEL_CLASSES = {
    "causal_lm": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "masked_lm": transformers.MODEL_FOR_MASKED_LM_MAPPING,
    "seq2seq": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "classification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "image": transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    "speech": transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
}
ROWS = 3


@dataclass
class Case:
    """A saved tiny model, a batch for it, and the gradients that it gives unsplit."""

    task: str
    folder: Path
    rows: list
    gradients: dict
    training: bool
    """False if in training mode the model does not agree with itself when the rows are reversed."""

    @staticmethod
    def build(task, kind, folder, **changes):
        """None if no small model of this kind runs on its own."""
        model_class = MODEL_CLASSES[task][transformers.CONFIG_MAPPING[kind]]
        model_class = model_class[0] if isinstance(model_class, tuple) else model_class
        for model in shrink.tiny_models(model_class, kind, **changes):
            try:
                rows = _rows(task, model.config)
                _unsplit(task, model, rows, training=True)
                model.save_pretrained(folder / "model")
                load = partial(model_class.from_pretrained, folder / "model", dtype=torch.float32, use_kernels=False)
                first, second = (_unsplit(task, load(), each, training=True) for each in (rows, rows[::-1]))
                training = distance(first, second) < 2e-6
                gradients = first if training else _unsplit(task, load(), rows, training=False)
            except Exception:
                continue
            if gradients and all(each.isfinite().all() for each in gradients.values()):
                return Case(task, folder, rows, gradients, training)
        return None

    def job(self):
        settings = {"model": str(self.folder / "model"), "task": self.task, "batch": ROWS, "steps": 1, "stages": 1}
        settings |= {"optimizer": {"name": "sgd"}, "data.shuffle": False}
        if self.task not in ("image", "speech"):
            return job_of(settings | {"data.train": zoo.write_rows(self.folder / "rows.jsonl", self.rows)})
        config = load_config(settings, needs=None)
        source, task = (
            find_model(config.model, MODEL_CLASSES[self.task], self.task),
            PlainModuleTask.of(_loss, self.rows[0]),
        )
        write_examples(self.folder / "rows.arrow", task.columns, task.examples(self.rows, "data"))
        return Job(
            config, source, examined(source, task, config)[1], task, ExampleTable.open(self.folder / "rows.arrow"), {}
        )

    def split(self, job, plan):
        """The gradients that the engine hands its optimizers."""
        pipeline, gradients = LocalPipeline(), {}
        pipeline.load(job, plan, self.folder)
        for stage in pipeline.stages:
            stage.model.train(self.training).train = lambda: None
            stage.optimizer.step = lambda *_, trained=stage.trained: gradients.update(_gradients(trained.items()))
        pipeline.run_on_stages(lambda stage: stage.train(range(1, 2)))
        return gradients


def plan_of(job, cuts, placement, schedule="1f1b", agg=1):
    segments = job.graph.segments(cuts, placement)
    return Plan(segments, schedule, agg, job.graph.ties(segments))


def distance(found, expected):
    """The largest difference, as a share of the largest gradient where that is above 1."""
    zero = torch.zeros(())
    gaps = [(found.get(name, zero) - expected.get(name, zero)).abs().max() for name in {*found, *expected}]
    return float(torch.stack(gaps).max() / max(1.0, *(each.abs().max() for each in expected.values())))


def _rows(task, config):
    if task == "image":
        size = getattr(getattr(config, "vision_config", config), "image_size", 64)
        images = np.random.default_rng(0).normal(size=(ROWS, 3, *np.broadcast_to(size, 2))).astype(np.float32)
        return [({"pixel_values": image}, index % 2) for index, image in enumerate(images)]
    if task == "speech":
        sounds = np.random.default_rng(0).normal(size=(ROWS, 8, 20)).astype(np.float32)
        texts = np.arange(3, 3 + ROWS * 6).reshape(ROWS, 6)
        return [({"input_features": x, "decoder_input_ids": y[:-1]}, y[1:]) for x, y in zip(sounds, texts, strict=True)]
    return sorted(zoo.task_rows(task, ROWS, shortest=9, longest=16), key=lambda row: -len(row["input_ids"]))


def _loss(output, targets):
    return F.cross_entropy(output.logits.flatten(0, -2), targets.flatten())


def _unsplit(task, model, rows, training):
    model.train(training).zero_grad()
    if task in ("image", "speech"):
        inputs, targets = torch.utils.data.default_collate(rows)
        _loss(model(**inputs), targets).backward()
    else:
        total, count = reference.summed_loss(model, rows, task)
        (total / count).backward()
    return _gradients(model.named_parameters())


def _gradients(named):
    return {name: each.grad.clone() for name, each in named if each.grad is not None and each.numel()}
