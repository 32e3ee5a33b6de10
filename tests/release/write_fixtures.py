"""Write the run folders and sweeps that every later version must still open.

    python -m tests.release.write_fixtures CHECKOUT tests/fixtures/release-COMMIT

All of them are written by the `raypipe` command of CHECKOUT, on real actors, which takes several minutes. At the next
release, run this with a checkout of that release and a new folder, and commit the folder. The tests take up every
`tests/fixtures/release-*` by themselves. Never write an existing one again.

| Path | Content |
| --- | --- |
| `inputs/` | A GPT-2 of about a thousand parameters with its tokenizer, and rows as CSV |
| `first-adapter/` | The LoRA adapter before any step, from which a reference can start |
| `runs/NAME.yaml`, `runs/NAME/` | The settings as given, and the run. An unfinished one was stopped by a signal |
| `chats/run.yaml`, `chats/run/` | A finished run on the chats and the chat model in `inputs/` |
| `sweeps/finished.yaml`, `sweeps/finished/` | Four trials that are done |
| `sweeps/unfinished.yaml`, `sweeps/unfinished/` | One trial that is done, four that were killed, and one not begun |
"""

import argparse
import json
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import commands, samples, zoo

WRITTEN_IN = Path("/tmp/raypipe-fixtures")
# A trial's name depends on the paths of the model and the data, unless they lie in the working folder of a Ray job,
# which is in a new place at every submission. So the inputs lie in such a folder, and the sweeps can be moved.
JOB_FOLDER = "runtime_resources/working_dir_files/job"

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "here", "there", "now", "and", "the"]
ALGS = {"sync": "1f1b", "async": "msnag_ws_ga"}
LORA = {"r": 2}
SIGNALS = {
    "sync": signal.SIGTERM,
    "sync-lora": signal.SIGKILL,
    "async": signal.SIGKILL,
    "async-lora": signal.SIGINT,
}
SETTINGS = {
    "model": f"{WRITTEN_IN}/{JOB_FOLDER}/model",
    "task": "causal_lm",
    "data": {
        "train": f"{WRITTEN_IN}/{JOB_FOLDER}/train.csv",
        "eval": f"{WRITTEN_IN}/{JOB_FOLDER}/dev.csv",
        "shuffle": False,
    },
    "device": "cpu",
    "stages": 2,
    "cuts": ["transformer.h.1", "lm_head"],
    "placement": [0, 1, 0],
    "batch": 4,
    "agg": 2,
    "steps": 16,
    "eval_every": 4,
    "checkpoint": {"every": 4, "keep": 1},
    # With the default eps, Adam blows the rounding noise of a zero gradient (a key's bias) up to a full step.
    "optimizer": {"name": "adamw", "lr": 0.01, "eps": 1e-4, "clip": 0.3, "schedule": "constant", "warmup": 10},
}


def write_inputs(folder):
    vocabulary = {word: number for number, word in enumerate(["<end>", *WORDS])}
    model = zoo.build("gpt2", vocab_size=len(vocabulary), n_embd=8, n_inner=8, n_layer=2, n_positions=16)
    model.save_pretrained(folder / "model")
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token="<end>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>").save_pretrained(folder / "model")
    random = np.random.default_rng(0)

    def phrase():
        return " ".join(random.choice(WORDS, random.integers(2, 7)))

    for name, count in {"train": 11, "dev": 5}.items():
        rows = [{"prompt": phrase(), "completion": f" {phrase()}"} for _ in range(count)]
        samples.write_csv(folder / f"{name}.csv", rows, lineterminator="\n")


def write_chat_inputs(folder):
    """A chat with an answer of weight 0, one that is marked as bad, and an instruction."""
    shutil.copytree(folder / "model", folder / "chat-model")
    (folder / "chat-model/chat_template.jinja").write_text(
        "{% for m in messages %}{{ 'here' if m.role == 'user' else 'there' }} {{ m.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}there {% endif %}"
    )
    question = {"role": "user", "content": "cat"}
    bad = {"role": "assistant", "content": "sings"}
    rows = [
        {"messages": [question, bad | {"weight": 0}, question, {"role": "assistant", "content": "sleeps"}]},
        {"messages": [question, bad], "label": False},
        {"instruction": "dog", "output": " runs"},
    ]
    zoo.write_rows(folder / "chats.jsonl", rows)


def write_chat_run(checkout):
    inputs = WRITTEN_IN / JOB_FOLDER
    write_chat_inputs(inputs)
    changes = {
        "model": f"{inputs}/chat-model",
        "data": {"train": f"{inputs}/chats.jsonl", "shuffle": False},
        "steps": 2,
        "eval_every": None,
        "optimizer": {"name": "sgd", "lr": 0.5, "clip": 0.3, "schedule": "constant"},
    }
    commands.finish(start(checkout, "train", "chats/run", changes), seconds=600)


def start(checkout, command, name, changes):
    """Start `raypipe train` or `raypipe sweep`. Its settings are kept in NAME.yaml, beside its folder NAME."""
    out = WRITTEN_IN / name
    out.parent.mkdir(exist_ok=True)
    config = commands.write_config(out.with_suffix(".yaml"), SETTINGS | changes | {"out": str(out)})
    print(f"raypipe {command} {name}", flush=True)
    environment = os.environ | {"PYTHONPATH": str(checkout), "RAYPIPE_CACHE": str(WRITTEN_IN / "cache")}
    return commands.start(command, config, cwd=WRITTEN_IN, env=environment)


def wait_for(process, pattern):
    while not any(WRITTEN_IN.glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)


def interrupt(process, run, number):
    """Send a signal once the run folder that matches `run` has a checkpoint. SIGKILL goes to Ray's processes too."""
    wait_for(process, f"{run}/run.json")
    targets = [psutil.Process(process.pid)]
    if number == signal.SIGKILL:  # listed beforehand, because the remaining steps take only a moment
        targets += targets[0].children(recursive=True)
    wait_for(process, f"{run}/checkpoints/*/manifest.json")
    for target in targets:
        with suppress(psutil.NoSuchProcess):
            target.send_signal(number)
    commands.finish(process, -number if number == signal.SIGKILL else 128 + number)
    (folder,) = WRITTEN_IN.glob(run)
    steps = [json.loads(path.read_text())["step"] for path in folder.glob("checkpoints/*/manifest.json")]
    assert max(steps) < SETTINGS["steps"], f"{folder} ended before the signal came. Run this again on an idle machine."


def write_runs(checkout):
    for kind, number in SIGNALS.items():
        changes = {"alg": ALGS[kind.removesuffix("-lora")], "lora": LORA if kind.endswith("-lora") else None}
        interrupt(start(checkout, "train", f"runs/unfinished-{kind}", changes), f"runs/unfinished-{kind}", number)
        commands.finish(start(checkout, "train", f"runs/finished-{kind}", changes), seconds=600)


def write_sweeps(checkout):
    def grid(algs, loras):
        return {"sweep": {"alg": algs, "lora": loras}, "search": {"parallel": 1}}

    # A sweep may gain and lose values. Giving it one open trial at a time lets each be killed in the middle.
    for algs, lora, trial in [
        (["gpipe", ALGS["sync"]], False, f"{ALGS['sync']}-loraFalse-*"),
        ([ALGS["sync"]], LORA, f"{ALGS['sync']}-lora_r_2-*"),
        ([ALGS["async"]], False, f"{ALGS['async']}-loraFalse-*"),
        ([ALGS["async"]], LORA, f"{ALGS['async']}-lora_r_2-*"),
    ]:
        process = start(checkout, "sweep", "sweeps/unfinished", grid(algs, [lora]))
        interrupt(process, f"sweeps/unfinished/{trial}", signal.SIGKILL)
    whole = SETTINGS | grid(["gpipe", *ALGS.values()], [False, LORA]) | {"out": f"{WRITTEN_IN}/sweeps/unfinished"}
    commands.write_config(WRITTEN_IN / "sweeps/unfinished.yaml", whole)
    commands.finish(start(checkout, "sweep", "sweeps/finished", grid([*ALGS.values()], [False, LORA])), seconds=600)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("destination", type=Path)
    arguments = parser.parse_args()
    checkout, destination = arguments.checkout.resolve(), arguments.destination
    for folder in (WRITTEN_IN, destination):
        if folder.exists():
            parser.error(f"{folder} exists already.")

    write_inputs(WRITTEN_IN / JOB_FOLDER)
    write_sweeps(checkout)
    write_runs(checkout)
    write_chat_run(checkout)
    commands.finish(start(checkout, "train", "untrained", {"lora": LORA, "steps": 0}), seconds=600)

    kept = {JOB_FOLDER: "inputs", "untrained/adapter": "first-adapter"}
    kept |= {name: name for name in ("runs", "chats", "sweeps")}
    for source, name in kept.items():
        # Logs name the machine, and peft's model card is the largest file of an adapter. Nothing reads either.
        shutil.copytree(WRITTEN_IN / source, destination / name, ignore=shutil.ignore_patterns("logs", "README.md"))
    shutil.rmtree(WRITTEN_IN)


if __name__ == "__main__":
    main()
