"""The checks of a config that go beyond its schema, and that need neither torch nor a model. They take an instant."""

import os
import re
from collections.abc import Sequence
from importlib.util import find_spec

from raypipe.config import PREFERENCE_TASKS, Config
from raypipe.config.schema import WITHOUT_EVALUATION
from raypipe.data.files import find_files
from raypipe.data.labels import read_label_names
from raypipe.data.presets import PRESETS, get_preset_tasks
from raypipe.data.sources import is_saved_dataset, parse_hub_id
from raypipe.errors import ConfigError, unknown_name_error
from raypipe.io.storage import is_uri, locate
from raypipe.messages import did_you_mean
from raypipe.optim.lr_schedules import LR_SCHEDULES
from raypipe.results.run_folder import RECORD_FILE
from raypipe.schedules import SCHEDULES
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS, ASYNC_SCHEDULE
from raypipe.trackers.protocol import PACKAGES
from raypipe.trainer.python_objects import MODULE_DATA, NO_OBJECTS, HubObjects

PACKING_TASKS = ("causal_lm", "masked_lm", "span_corruption", "denoising", "seq2seq")
TASK_NAMES = (
    *PACKING_TASKS,
    *PREFERENCE_TASKS,
    "classification",
    "multi_label",
    "token_classification",
    "regression",
    "question_answering",
    "image_classification",
    "image_text_to_text",
)
"""The keys of `tasks.registry.TASKS`, which can't be imported without torch."""
_OTHER_TASK_NAMES = {
    **dict.fromkeys(("ner", "tagging", "pos"), "token_classification"),
    **dict.fromkeys(("vqa", "vlm", "captioning"), "image_text_to_text"),
}
_DEFAULT_PREDICTION_BATCH = 32
_TEXT_METRICS = ("rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "em")
_REWARD_METRICS = ("acc", "margin", "chosen_reward", "rejected_reward")
_METRICS_BY_TASK: dict[str, Sequence[str]] = {
    "causal_lm": ("ppl",),
    **dict.fromkeys(("dpo", "orpo", "reward"), _REWARD_METRICS),
    "kto": (*_REWARD_METRICS, "kl"),
    **dict.fromkeys(("masked_lm", "span_corruption", "denoising"), ("ppl", "acc")),
    "classification": ("acc", "f1", "mcc", "em"),
    "multi_label": ("f1", "f1_macro", "acc"),
    "token_classification": ("entity_precision", "entity_recall", "f1", "acc"),
    "regression": ("pearson", "spearman", "mse"),
    "question_answering": [
        prefix + name for prefix in ("", "has_answer_", "no_answer_", "best_") for name in ("em", "f1")
    ],
    "seq2seq": ("ppl", *_TEXT_METRICS, "acc", "f1", "mcc", "pearson", "spearman", "mse"),
    "image_classification": ("acc", "top5"),
    "image_text_to_text": ("ppl",),
}


def validate_config(config: Config, objects: HubObjects = NO_OBJECTS) -> Config:
    """Check `config`, and return it with its preset applied and with absolute paths.

    It then means the same in every process and every working directory.
    """
    config = _apply_preset(config)
    if objects.task is None:
        _check_task(config.task)
    config = validate_settings(config)

    train = _locate_training_data(config, objects)
    evaluation: str | dict[str, str | None] | None
    if isinstance(config.data.eval, dict):
        evaluation = {}
        for name, location in config.data.eval.items():
            evaluation[name] = _locate_data(f"data.eval.{name}", location, config, objects)
    else:
        evaluation = _locate_data("data.eval", config.data.eval, config, objects)
    data = config.data.with_changes(train=train, eval=evaluation)
    if isinstance(data.labels, str):
        data = data.with_changes(labels=read_label_names(data.labels))
    if data.image_folder is not None:
        data = data.with_changes(image_folder=_locate_image_folder(data.image_folder))
    if data.chat_template is not None and os.path.exists(os.path.expanduser(data.chat_template)):  # else a hub id
        data = data.with_changes(chat_template=str(locate(data.chat_template)))
    return config.with_changes(model=_locate_model(config.model), data=data)


def validate_for_prediction(config: Config, objects: HubObjects) -> Config:
    """Do what `validate_config` does for `raypipe predict`, and drop the settings that only training uses."""
    if objects.task is not None:
        raise ConfigError("raypipe.predict runs the built-in tasks. A task of your own is run by raypipe.evaluate.")
    location = _locate_data("data.predict", config.data.predict, config, objects)
    data = config.data.with_changes(predict=location, train=None, eval=None, eval_split=None)
    batch = config.eval_batch or (config.batch if "batch" in config.model_fields_set else _DEFAULT_PREDICTION_BATCH)
    config = validate_config(config.with_changes(data=data, eval_batch=batch, **WITHOUT_EVALUATION), objects)
    return config.with_changes(data=config.data.with_changes(join=False, pack=False))


def validate_settings(config: Config) -> Config:
    """Do the part of `validate_config` that looks at no file, and at no task's name."""
    config = _apply_preset(config)
    _check_preference_settings(config)
    _check_best(config)
    _check_trackers(config)
    if config.data.pack and config.reads_images_with_text:
        raise ConfigError("task=image_text_to_text can't pack, since models find images by row. Leave data.pack out.")
    if config.data.pack and config.task == "token_classification":
        raise ConfigError("task=token_classification does not pack its examples. Leave data.pack out.")
    if config.data.pack and config.task not in PACKING_TASKS:
        raise ConfigError(
            f"task={config.task} has one output for each row, so its examples can't share one. Leave data.pack out."
        )
    if config.data.eval_split is not None and config.data.train == MODULE_DATA:
        raise ConfigError("data.eval_split is for Hugging Face models. Divide the rows yourself, and pass eval_data.")
    if config.replicas > config.batch:
        raise ConfigError(
            f"replicas={config.replicas} is more than batch={config.batch}, so some would have no rows. Raise batch."
        )
    if config.min_stages and config.stages and config.min_stages > config.stages:
        raise ConfigError(
            f"min_stages={config.min_stages} is more than stages={config.stages}. Set it to {config.stages} or less."
        )
    choices = {
        "alg": ["sync", *SCHEDULES, "ddp", *ASYNC_ALGORITHMS],
        "schedule": [*SCHEDULES, ASYNC_SCHEDULE],
        "optimizer.schedule": list(LR_SCHEDULES),
    }
    for key, names in choices.items():
        value = config.get(key)
        if value is not None and value not in names:
            raise unknown_name_error(key, value, names)
    if config.is_asynchronous and config.precision == "fp16":
        raise ConfigError(
            f"alg={config.alg} can't use precision=fp16: an overflow must skip the step on every stage, and they would "
            "have to wait for each other to learn of it. Use precision=bf16 or fp32, or a synchronous alg."
        )
    if config.placement is not None and config.cuts is None:
        raise ConfigError("placement is set, but cuts is not. Give the cuts that it places, or set placement=auto.")

    if config.steps is not None:
        return config.with_changes(epochs=None)  # `steps` overrides it
    return config


def _check_preference_settings(config: Config) -> None:
    if config.data.pack and config.task in PREFERENCE_TASKS and config.task != "reward":
        raise ConfigError(f"task={config.task} packs its examples by itself wherever it can. Leave data.pack out.")
    if config.task != "dpo" or not config.label_smoothing:
        return
    if config.preference.loss == "ipo":
        raise ConfigError("label_smoothing is for preference.loss=sigmoid, and IPO has none. Leave one of them out.")
    if config.label_smoothing >= 0.5:
        raise ConfigError(
            f"label_smoothing={config.label_smoothing} would take half the pairs or more to be the wrong way round. "
            "Set it below 0.5."
        )


def _check_best(config: Config) -> None:
    """Refuse a metric that the task can't have. Whether it has one in this run shows at the first evaluation."""
    if config.best is None or config.task not in _METRICS_BY_TASK:
        return
    names = ["eval_loss", *_METRICS_BY_TASK[config.task]]
    if config.generate and config.task in ("causal_lm", "dpo", "orpo", "kto", "image_text_to_text"):
        names += _TEXT_METRICS
    set_names = config.data.evaluation_names
    prefixed = [f"{set_name}_{name}" for set_name in set_names for name in names] if len(set_names) > 1 else []
    if config.best not in names + prefixed:
        suggestion = did_you_mean(config.best.removeprefix("eval_"), names + prefixed)
        raise ConfigError(
            f"best={config.best} is no evaluation metric of task={config.task}.{suggestion} "
            f"Choose from: {', '.join(names)}."
        )


def _check_trackers(config: Config) -> None:
    for name in PACKAGES:
        if name in config.report_to and find_spec(name) is None:
            raise ConfigError(f"report_to names {name}, which is not installed. Run: pip install 'raypipe[{name}]'")


def _check_task(task: str) -> None:
    if task == "ipo":
        raise ConfigError("task=ipo is not available. Use task=dpo with preference.loss=ipo.")
    if task in ("chat", "sft", "instruct"):
        raise ConfigError(f"task={task} is not available. Use task=causal_lm, which also reads chats.")
    if task in _OTHER_TASK_NAMES:
        raise ConfigError(f"task={task} is not available. Use task={_OTHER_TASK_NAMES[task]}.")
    if task not in TASK_NAMES:
        raise unknown_name_error("task", task, TASK_NAMES)


def _apply_preset(config: Config) -> Config:
    """Fill in the task and the data settings that `data.preset` implies, where the user gave none."""
    name = config.data.preset
    if name is None:
        return config
    if name not in PRESETS:
        raise unknown_name_error("data.preset", name, PRESETS)
    preset = PRESETS[name]
    task = preset.task if config.task == "auto" else config.task
    if task not in get_preset_tasks(preset):
        raise ConfigError(
            f"data.preset={name} is not for task={task}. Use task={' or '.join(get_preset_tasks(preset))}."
        )

    explicit = config.data.explicit_settings()
    defaults = {"subset": preset.subset} | preset.settings
    changes = {key: value for key, value in defaults.items() if explicit.get(key) is None}
    return config.with_changes(task=task, data=config.data.with_changes(**changes))


def _locate_training_data(config: Config, objects: HubObjects) -> str | list[str] | dict[str, float] | None:
    """Return `data.train` in the form that it has, with each source located."""
    data = config.data
    if data.train is None or isinstance(data.train, str):
        return _locate_data("data.train", data.train, config, objects)
    weights = {}
    for location in data.train:
        located = str(_locate_data("data.train", location, config, objects))
        if located in weights:
            raise ConfigError(f"data.train names {located} twice. Name it once, with a weight: {{{location}: 2}}.")
        weights[located] = data.train_weights[location]
    return weights if isinstance(data.train, dict) else list(weights)


def _locate_data(key: str, location: str | None, config: Config, objects: HubObjects) -> str | None:
    """Return the absolute form of a data setting, after checking that there is something to read."""
    if location is None or location in objects.datasets or parse_hub_id(location):
        return location
    if is_uri(location):
        return _locate_uri(key, location)
    if re.fullmatch(rf"<{re.escape(key)}(\[\d+\])?>", location):
        raise ConfigError(f"{key} was an object in Python, which a config does not hold. Name a file.")
    if location.startswith("[") and "," in location and not os.path.exists(location):
        if key == "data.train":
            raise ConfigError(f"data.train is the text {location}, and not a list. Remove the quotes around it.")
        raise ConfigError(f"{key} takes no list. Name a folder, or a glob such as 'part-*.csv'.")
    if not is_saved_dataset(os.path.expanduser(location)):
        find_files(key, os.path.expanduser(location), config.reads_images_with_text)
    return str(locate(location))


def _locate_image_folder(folder: str) -> str:
    if is_uri(folder):
        return _locate_uri("data.image_folder", folder)
    if not os.path.isdir(os.path.expanduser(folder)):
        raise ConfigError(f"data.image_folder: there is no folder at {folder}. Name the one that holds the images.")
    return str(locate(folder))


def _locate_uri(key: str, uri: str) -> str:
    location = locate(uri)
    if not location.exists():
        raise ConfigError(f"{key}: there is nothing at {uri}. Name a file or a folder; a URI takes no glob.")
    return str(location)


def _locate_model(model: str) -> str:
    """Return the absolute path of a model's folder, or a hub id as it is."""
    if is_uri(model):
        return _locate_uri("model", model)
    path = str(locate(model))
    if os.path.isfile(os.path.join(path, RECORD_FILE)):
        raise ConfigError(f"model={model} is a run folder. Its model is {os.path.join(model, 'model')}.")
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise ConfigError(f"model={model} is a file. Name the folder that holds config.json and the weights.")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ConfigError(
            f"model={model}: there is no such folder. Name a folder written by save_pretrained, or a hub id."
        )
    return model
