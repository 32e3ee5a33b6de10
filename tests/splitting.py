"""One step's gradients of any architecture: from its own loss, unsplit, and from the engine under a given layout."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from raypipe.config import load_config
from raypipe.config.resolved import resolve
from raypipe.data.examples import ExampleTable, write_examples
from raypipe.engine.job import Job
from raypipe.engine.local_pipeline import LocalPipeline
from raypipe.models.finding import find_model
from raypipe.schedules.plan import Plan
from raypipe.tasks.plain_module import PlainModuleTask
from raypipe.trainer.preparation import trace_and_check_model
from tests import reference, shrink, wrapped, zoo
from tests.harness import devices_of, job_of

MODEL_CLASSES = {
    "causal_lm": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "wrapped": wrapped.MODEL_CLASSES,
    "masked_lm": transformers.MODEL_FOR_MASKED_LM_MAPPING,
    "seq2seq": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "classification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "image": transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    "speech": transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
}
NUM_ROWS = 3
# These are trained as plain modules, on inputs that need no processor.
_PLAIN_MODULE_TASKS = ("image", "speech")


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
    def build(task, model_type, folder, **changes):
        """Save a tiny model in `folder`/model and return its case, or None if none runs in transformers alone."""
        model_class = MODEL_CLASSES[task][transformers.CONFIG_MAPPING[model_type]]
        if isinstance(model_class, tuple):
            model_class = model_class[0]
        tiny_models = shrink.tiny_models
        save = model_class.save_pretrained
        if task == "wrapped":  # a family of its own, which trains as a causal language model
            task, tiny_models, save = "causal_lm", wrapped.tiny_models, wrapped.save_like_hub
        for model in tiny_models(model_class, model_type, **changes):
            try:
                case = Case._from_model(task, model, folder, save)
            except Exception:
                continue
            if case.gradients and all(gradient.isfinite().all() for gradient in case.gradients.values()):
                return case
        return None

    @staticmethod
    def _from_model(task, model, folder, save):
        rows = _make_rows(task, model.config)
        _unsplit_gradients(task, model, rows, training=True)
        save(model, folder / "model")

        load = partial(type(model).from_pretrained, folder / "model", dtype=torch.float32, use_kernels=False)
        gradients = _unsplit_gradients(task, load(), rows, training=True)
        reversed_gradients = _unsplit_gradients(task, load(), rows[::-1], training=True)
        training = distance(gradients, reversed_gradients) < 2e-6
        if not training:
            gradients = _unsplit_gradients(task, load(), rows, training=False)
        return Case(task, folder, rows, gradients, training)

    def on_long_rows(self):
        """Return this case on rows that raypipe may pack, or None if the model does not run on such rows."""
        rows = []
        for length in (140, 70, 33):
            rows += zoo.task_rows(self.task, 1, seed=length, shortest=length, longest=length)
        try:
            model_class = getattr(
                transformers, transformers.AutoConfig.from_pretrained(self.folder / "model").architectures[0]
            )
            model = model_class.from_pretrained(self.folder / "model", dtype=torch.float32, use_kernels=False)
            return replace(self, rows=rows, gradients=_unsplit_gradients(self.task, model, rows, self.training))
        except Exception:
            return None

    def settings(self):
        """Return the settings of one step of SGD on the case's rows."""
        settings = {
            "model": str(self.folder / "model"),
            "task": self.task,
            "batch": NUM_ROWS,
            "steps": 1,
            "stages": 1,
            "optimizer": {"name": "sgd"},
            "data.shuffle": False,
        }
        if self.task not in _PLAIN_MODULE_TASKS:
            settings["data.train"] = zoo.write_rows(self.folder / "rows.jsonl", self.rows)
        return settings

    def job(self):
        """Return the job that has those settings."""
        settings = self.settings()
        if self.task not in _PLAIN_MODULE_TASKS:
            return job_of(settings)

        config = load_config(settings, required_data=None)
        source = find_model(config.model, MODEL_CLASSES[self.task], self.task)
        task = PlainModuleTask.from_first_row(_mean_loss, self.rows[0])
        examples_path = self.folder / "rows.arrow"
        write_examples(examples_path, task.columns, task.encode_rows(self.rows, "data"))
        _, graph = trace_and_check_model(source, task, config)
        return Job(resolve(config, devices_of(config)), source, graph, task, ExampleTable.open(examples_path), {})

    def split(self, job, plan):
        """Run one step under `plan`, and return the gradients that the engine hands to its optimizers."""
        gradients = {}

        def record_gradients(weights, *_):
            gradients.update(copy_gradients(weights.items()))

        pipeline = LocalPipeline()
        pipeline.load(job, plan, self.folder)
        for stage in pipeline.stages:
            stage.model.train(self.training)
            stage.model.train = lambda mode: None  # so that the stage leaves the mode as it is
            stage.optimizer.step = partial(record_gradients, stage.weights.trained)
        pipeline.run_on_stages(lambda stage: stage.train(range(1, 2)))
        return gradients


def plan_of(job, cuts, placement, schedule="1f1b", agg=1):
    """Return the plan that has these cuts, given as indices of units."""
    segments = job.graph.build_segments(cuts, placement)
    return Plan(segments, schedule, agg, job.graph.find_ties(segments))


def distance(actual, expected):
    """Return the largest difference of two sets of gradients, relative to the largest gradient if that is above 1."""
    zero = torch.zeros(())
    differences = []
    for name in actual.keys() | expected.keys():
        differences.append((actual.get(name, zero) - expected.get(name, zero)).abs().max())
    magnitudes = [gradient.abs().max() for gradient in expected.values()]
    return float(torch.stack(differences).max() / max(1.0, *magnitudes))


def _make_rows(task, config):
    rng = np.random.default_rng(0)
    if task == "image":
        size = getattr(getattr(config, "vision_config", config), "image_size", 64)
        images = rng.normal(size=(NUM_ROWS, 3, *np.broadcast_to(size, 2))).astype(np.float32)
        return [({"pixel_values": image}, index % 2) for index, image in enumerate(images)]
    if task == "speech":
        sounds = rng.normal(size=(NUM_ROWS, 8, 20)).astype(np.float32)
        texts = np.arange(3, 3 + NUM_ROWS * 6).reshape(NUM_ROWS, 6)
        rows = []
        for sound, text in zip(sounds, texts, strict=True):
            rows.append(({"input_features": sound, "decoder_input_ids": text[:-1]}, text[1:]))
        return rows
    return sorted(zoo.task_rows(task, NUM_ROWS, shortest=9, longest=16), key=lambda row: -len(row["input_ids"]))


def _mean_loss(output, targets):
    return F.cross_entropy(output.logits.flatten(0, -2), targets.flatten())


def _unsplit_gradients(task, model, rows, training):
    model.train(training).zero_grad()
    if task in _PLAIN_MODULE_TASKS:
        inputs, targets = torch.utils.data.default_collate(rows)
        _mean_loss(model(**inputs), targets).backward()
    else:
        total, count = reference.summed_loss(model, rows, task)
        (total / count).backward()
    return copy_gradients(model.named_parameters())


def copy_gradients(named_weights):
    return {name: weight.grad.clone() for name, weight in named_weights if weight.grad is not None and weight.numel()}
