"""The cases that `compare.py` records. It runs this file as a script, with the checkout under test on the path.

A case is a function of an empty folder. All that it leaves in `out/` there is compared, and so is what it returns.
Every run names its cuts, placement, schedule, `agg` and recomputation, so that no timing decides anything. Dropout is
on and the rows are of uneven length. Only the public interface and the support modules of `tests` may be imported.
"""

import contextlib
import functools
import gc
import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import compare
import digests
import pandas as pd
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import raypipe
import raypipe.cli
from tests import harness, samples, zoo

REPOSITORY = Path(__file__).resolve().parents[2]
CASES = {}
ENVIRONMENTS = {}  # for the cases that need a process of their own, the variables to set in it

BERT_DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
GPT2_DROPOUT = {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}
WIDE = {"vocab_size": 17000, "max_position_embeddings": 128}
# For each model: its architecture, the changes to its tiny config, and a cut.
MODELS = {
    "gpt2": ("gpt2", GPT2_DROPOUT | {"n_layer": 4, "n_positions": 128}, "transformer.h.2"),
    "llama": ("llama", {"num_hidden_layers": 4, "attention_dropout": 0.1}, "model.layers.2"),
    "mixtral": ("mixtral", {"attention_dropout": 0.1, "output_router_logits": True}, "model.layers.1"),
    "bert": ("bert", BERT_DROPOUT, "bert.encoder.layer.1"),
    "distilbert": ("distilbert", {"dropout": 0.1, "seq_classif_dropout": 0.2}, "distilbert.transformer.layer.1"),
    "t5": ("t5", {"dropout_rate": 0.1}, "decoder.block.1"),
    "bart": ("bart", {"dropout": 0.1, "attention_dropout": 0.1}, "model.decoder.layers.0"),
    "vit": ("vit", BERT_DROPOUT, "vit.layers.1"),
    # These have blocks of a million parameters, which can be cut inside, and take the CPU's paths for large matrices.
    "wide-gpt2": ("gpt2", GPT2_DROPOUT | WIDE | {"n_embd": 320, "n_inner": 1280}, "transformer.h.1"),
    "wide-llama": ("llama", WIDE | {"hidden_size": 256, "intermediate_size": 1408}, "model.layers.1"),
    "wide-bert": ("bert", BERT_DROPOUT | {"hidden_size": 320, "intermediate_size": 1280}, "bert.encoder.layer.1"),
}
GPT2_LOOP = {"stages": 3, "cuts": ["transformer.h.1", "transformer.h.3", "lm_head"], "placement": [0, 1, 2, 0]}
GPT2_V = {"cuts": ["transformer.h.1", "transformer.h.2", "transformer.h.3"], "placement": [0, 1, 1, 0]}
GPT2_ROUNDS = GPT2_V | {"placement": [0, 1, 0, 1]}
T5_LOOP = {"cuts": ["encoder.block.1", "decoder.embed_tokens"], "placement": [0, 1, 0]}
UNCUT = {"cuts": None, "placement": None}
MOMENTUM = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.momentum": 0.9}
LORA = {"r": 2, "dropout": 0.1}
GREEDY = {"max_new_tokens": 8}
BEAMS = {"max_new_tokens": 8, "num_beams": 3, "length_penalty": 0.7, "no_repeat_ngram_size": 2, "min_new_tokens": 2}


def case(name, function, *arguments, **options):
    assert name not in CASES, name
    CASES[name] = lambda folder: function(folder, *arguments, **options)


@functools.cache
def saved_model(workspace, task, name, lively):
    """The folder of a tiny model. A lively one has larger weights, so that what it generates depends on the prompt."""
    kind, changes, _ = MODELS[name]
    folder = samples.save_model(workspace / "models" / f"{task}-{name}-{lively}", task, kind, **changes)
    if lively:
        (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
        model = getattr(transformers, architecture).from_pretrained(folder)
        torch.manual_seed(0)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.ndim > 1:
                    parameter.add_(torch.randn_like(parameter) * 0.3)
        model.generation_config.eos_token_id = [samples.END, *range(100, 120)]
        model.save_pretrained(folder)
    return folder


def settings_of(folder, task="causal_lm", model=None, changes=(), lively=False):
    """Five steps of AdamW over 23 shuffled rows, so that one batch is short and a second epoch begins."""
    model = model or samples.KINDS[task]
    settings = {
        "model": saved_model(folder.parent, task, model, lively),
        "task": task,
        "data.train": samples.write_split(folder, task, "train", 23),
        "data.eval": samples.write_split(folder, task, "dev", 7, seed=1),
        "device": "cpu",
        "transport": "gloo",
        "stages": 2,
        "cuts": [MODELS[model][2]],
        "placement": [0, 1],
        "alg": "1f1b",
        "recompute": False,
        "batch": 7,
        "agg": 3,
        "steps": 5,
        "seed": 3,
        "optimizer.lr": 0.01,
        "optimizer.weight_decay": 0.1,
        "optimizer.clip": 0.5,
        "optimizer.warmup": 1,
        "out": str(folder / "out/run"),
    }
    return settings | dict(changes)


def train(folder, changes=(), task="causal_lm", model=None):
    return digests.of_result(harness.run(settings_of(folder, task, model, changes)))


def command(*arguments):
    """Call the `raypipe` command in this process. Return its exit status and all that it printed."""
    printed, status = io.StringIO(), 0
    sys.argv = ["raypipe", *map(str, arguments)]
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            raypipe.cli.main()
        except SystemExit as stop:
            status = stop.code or 0
    return status, printed.getvalue()


# Tasks

for task_name in samples.KINDS:
    case(f"task-{task_name}", train, {"eval_at_start": True, "alg": "zero_bubble"}, task_name)
case("task-question_answering-windows", train, {"data.max_length": 40, "doc_stride": 8}, "question_answering")
case("task-causal_lm-llama", train, model="llama")
case("task-causal_lm-experts", train, model="mixtral")
case("task-classification-decoder", train, task="classification", model="llama")
case("task-smoothing-seq2seq", train, {"label_smoothing": 0.2, "generate": False}, "seq2seq")
case("task-smoothing-causal_lm", train, {"label_smoothing": 0.2})
case("task-smoothing-classification", train, {"label_smoothing": 0.2}, "classification")


def new_head(folder):
    encoder = saved_model(folder.parent, "masked_lm", "bert", False)
    return train(folder, {"model": encoder}, "classification")


class Vowels(raypipe.Task):
    """Tag each token by whether it ends with a vowel."""

    model_class = transformers.AutoModelForTokenClassification

    def encode(self, row, tokenizer):
        inputs = tokenizer(row["text"])
        return inputs, {"tags": [int(tokenizer.decode(token)[-1] in "aeiou") for token in inputs["input_ids"]]}

    def count(self, labels):
        return len(labels["tags"])

    def loss(self, output, labels):
        return F.cross_entropy(output.logits.transpose(1, 2), labels["tags"], reduction="sum")

    def predict(self, output):
        return output.logits.argmax(-1)

    def metrics(self, predictions, labels):
        right = 0
        for guess, row in zip(predictions, labels, strict=True):
            right += (guess[: len(row["tags"])] == row["tags"]).sum()
        return {"right": right}


def plain_module(folder, changes):
    torch.manual_seed(0)
    layers = [nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2)]
    model = nn.Sequential(*layers)
    rows = [(inputs, int(inputs.sum() > 0)) for inputs in torch.randn(30, 6)]
    settings = {"cuts": ["3"], "placement": [0, 1], "batch": 8, "agg": 2, "steps": 5, "optimizer.lr": 0.01}
    settings |= changes | {"out": str(folder / "out/run")}
    result = harness.run_module(settings, model, F.cross_entropy, rows[:24], rows[24:])
    weights = {name: digests.of_tensor(tensor) for name, tensor in model.state_dict().items()}
    return digests.of_result(result) | {"weights": weights}


case("task-new-head", new_head)
case("custom-task", train, {"task": Vowels(), "data.labels": ["other", "vowel"]}, "masked_lm")
case("custom-module", plain_module, {"alg": "gpipe", "recompute": True})
case("custom-module-async", plain_module, {"alg": "pipedream", "recompute": False})


# Data


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def chats(folder):
    rows = []
    for index, row in enumerate(samples.records("causal_lm", 23)):
        turn = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        rows.append({"messages": turn * (1 + index % 2)})
    path = write_json_lines(folder / "chats.jsonl", rows)
    return train(folder, {"data.train": path, "data.eval": path}, model="llama")


def plain_text(folder):
    path = folder / "book.txt"
    path.write_text(zoo.TEXT[:3000])
    return train(folder, {"data.train": str(path), "data.eval": str(path), "data.max_length": 32})


def tokenized(folder):
    path = zoo.write_rows(folder / "ids.jsonl", zoo.ragged_rows(23))
    return train(folder, {"data.train": path, "data.eval": path, "epochs": 2, "steps": None})


def file_formats(folder):
    """One evaluation set in each kind of file, and one of rows that are handed over."""
    rows = samples.records("classification", 6, seed=2)
    rows[0]["text"] = 'Un café très "spécial", à côté\nde la forêt.'
    table = pd.DataFrame(rows)
    table.to_csv(folder / "latin.csv", index=False, encoding="cp1252", sep=";")
    table.to_csv(folder / "wide.csv", index=False, encoding="utf-16")
    table.to_csv(folder / "tabs.tsv", index=False, sep="\t")
    table.to_json(folder / "list.json", orient="records")
    table.to_parquet(folder / "table.parquet")
    lines = Path(write_json_lines(folder / "lines.jsonl", rows))
    (folder / "packed.jsonl.gz").write_bytes(gzip.compress(lines.read_bytes(), mtime=0))
    names = ["latin.csv", "wide.csv", "tabs.tsv", "list.json", "table.parquet", "lines.jsonl", "packed.jsonl.gz"]
    sets = {name.partition(".")[0]: str(folder / name) for name in names}
    return train(folder, {"data.eval": sets | {"handed": rows}, "steps": 1}, "classification")


def describe_data(folder, task):
    settings = settings_of(folder, task)
    keys = ("model", "task", "data.train", "data.eval", "batch", "agg")
    status, text = command("data", *(f"{key}={settings[key]}" for key in keys), "data.max_length=30")
    assert status == 0, text
    return digests.of_printed(text.replace(str(folder.parent), "WORKSPACE"))


PACKED = {"data.pack": True, "data.max_length": 120, "agg": 2}
case("data-pack-gpt2", train, PACKED)
case("data-pack-llama", train, PACKED, model="llama")
case("data-pack-bert", train, PACKED, "masked_lm")
case("data-pack-t5", train, PACKED | {"generate": False}, "seq2seq")
case("data-join", train, {"data.join": True, "data.max_length": 32}, "masked_lm")
case("data-truncated", train, {"data.max_length": 12, "data.max_target_length": 4, "data.prefix": "say: "}, "seq2seq")
case("data-chats", chats)
case("data-text", plain_text)
case("data-tokenized", tokenized)
case("data-formats", file_formats)
case("data-command-seq2seq", describe_data, "seq2seq")
case("data-command-classification", describe_data, "classification")


# Algorithms and layouts

for alg in ("seq", "gpipe", "1f1b", "zero_bubble"):
    case(f"alg-sync-{alg}", train, GPT2_LOOP | {"alg": alg})
case("alg-sync-interleaved", train, GPT2_ROUNDS | {"alg": "interleaved"})
case("alg-sync-sync", train, {"alg": "sync", "schedule": "zero_bubble", "trace": 2})
case("alg-sync-ddp", train, UNCUT | {"alg": "ddp"})
for alg in ("stale", "stale_ws", "msnag", "msnag_ws", "aggmsnag", "aggmsnag_ws", "pipedream", "ws", "wp", "wp_ws"):
    case(f"alg-async-{alg}", train, GPT2_LOOP | {"alg": alg, "agg": 2})
    case(f"alg-async-{alg}_ga", train, GPT2_LOOP | {"alg": f"{alg}_ga", "agg": 2})
case("alg-async-ga", train, GPT2_LOOP | MOMENTUM | {"alg": "ga", "agg": 2})
case("alg-async-2bw", train, GPT2_LOOP | {"alg": "2bw"})
case("alg-async-log-gap", train, GPT2_V | {"alg": "stale", "log_gap": True, "eval_every": 3})
case("alg-async-t5", train, T5_LOOP | {"alg": "msnag", "generate": False}, "seq2seq")
for optimizer in ("sgd", "nadamw", "adafactor"):
    chosen = MOMENTUM if optimizer == "sgd" else {"optimizer.name": optimizer}
    case(f"alg-async-predict-{optimizer}", train, chosen | {"alg": "aggmsnag_ga", "agg": 1}, model="llama")

case("layout-one-stage", train, UNCUT | {"stages": 1})
case("layout-tied-apart", train, {"alg": "zero_bubble"})
case("layout-mixed-v", train, GPT2_V | {"alg": "zero_bubble"})
case("layout-backwards", train, {"stages": 3, "cuts": ["transformer.wpe", "transformer.h.3"], "placement": [2, 1, 0]})
case("layout-t5-loop", train, T5_LOOP | {"generate": False}, "seq2seq")
case("layout-recompute", train, GPT2_LOOP | {"recompute": True})
case("layout-recompute-some", train, GPT2_V | {"recompute": [0, 2], "alg": "zero_bubble"})
case("replicas-sync", train, {"replicas": 2, "agg": 2, "alg": "zero_bubble"})
case("replicas-async", train, GPT2_V | {"replicas": 2, "agg": 2, "alg": "aggmsnag"})
case("replicas-classification", train, {"replicas": 3, "agg": 2}, "classification")
case("replicas-ddp-lora", train, UNCUT | {"alg": "ddp", "stages": 3, "agg": 2, "lora": LORA})


# Adapters, frozen weights, precision and optimizers

case("lora-merged", train, {"lora": LORA})
case("lora-unmerged", train, {"lora": LORA | {"merge": False}, "alg": "zero_bubble"}, model="llama")
case("lora-targets", train, {"lora": {"r": 4, "targets": ["q_proj", "v_proj"], "train": ["lm_head"]}}, model="llama")
case("lora-classification", train, {"lora": True}, "classification")
case("lora-async", train, {"lora": LORA, "alg": "msnag_ws"}, model="llama")
case("lora-bf16", train, {"lora": LORA, "precision": "bf16", "frozen_precision": "bf16"}, model="llama")
case("freeze", train, {"freeze": ["transformer.wte", "transformer.h.0"]})
case("freeze-whole-stage", train, {"freeze": ["model.embed_tokens", "model.layers.0", "model.layers.1"]}, model="llama")
for precision in ("bf16", "fp16"):
    case(f"freeze-{precision}", train, {"freeze": ["transformer.h.*.mlp"], "frozen_precision": precision})
    case(f"precision-{precision}", train, {"precision": precision, "alg": "zero_bubble"})
case("precision-bf16-async", train, {"precision": "bf16", "alg": "pipedream"}, model="llama")
case("precision-bf16-t5", train, {"precision": "bf16", "recompute": True}, "seq2seq")
case("precision-fp16-overflow", train, {"precision": "fp16", "loss_scale": 2**20})

case("optimizer-sgd", train, {"optimizer.name": "sgd", "optimizer.schedule": "constant", "optimizer.clip": None})
case("optimizer-nesterov", train, MOMENTUM | {"optimizer.nesterov": True, "optimizer.schedule": "cosine"})
case("optimizer-adam", train, {"optimizer.name": "adam", "optimizer.betas": [0.8, 0.9], "optimizer.warmup": 0.4})
case("optimizer-adamw", train, {"optimizer.schedule": "cosine", "optimizer.warmup": 0, "optimizer.eps": 1e-6})
case("optimizer-nadamw", train, {"optimizer.name": "nadamw", "optimizer.schedule": "constant", "optimizer.warmup": 3})
case("optimizer-adafactor", train, {"optimizer.name": "adafactor"})

SHORT = {"steps": 2, "agg": 2, "optimizer.warmup": 0, "optimizer.lr": 1e-3}
case("wide-fp32", train, SHORT | {"alg": "zero_bubble"}, model="wide-llama")
case("wide-bf16", train, SHORT | {"precision": "bf16"}, model="wide-llama")
case("wide-fp16", train, SHORT | {"precision": "fp16", "loss_scale": 256}, "classification", "wide-bert")
case("wide-lora", train, SHORT | {"lora": LORA, "frozen_precision": "bf16"}, model="wide-llama")
case("wide-classification", train, SHORT, "classification", "wide-bert")
case("wide-cut-inside-block", train, SHORT | {"cuts": ["transformer.h.0.ln_2"]}, model="wide-gpt2")
# On an AMD processor with AVX-512 the cases above multiply with oneDNN, and these two with the other libraries.
case("wide-mkl", train, SHORT, model="wide-gpt2")
case("wide-openblas", train, SHORT, model="wide-gpt2")
ENVIRONMENTS["wide-mkl"] = {"RAYPIPE_ONEDNN": "0"}
ENVIRONMENTS["wide-openblas"] = {"ATEN_CPU_CAPABILITY": "avx2"}


# Resuming, evaluating, generating and exporting


def resume(folder, changes, later=()):
    settings = settings_of(folder, changes={"checkpoint.every": 3} | changes)
    harness.run(settings | {"steps": 3})
    return digests.of_result(harness.run(settings | {"steps": 7} | dict(later)))


def generate(folder, task, model, search, changes=()):
    settings = settings_of(folder, task, model, {"generate": search} | dict(changes), lively=True)
    return digests.of_result(harness.evaluate(settings))


def export(folder, changes, task="causal_lm"):
    result = harness.run(settings_of(folder, task, changes={"checkpoint.every": 3} | changes))
    raypipe.export(result.path, folder / "out/latest", quiet=True)
    raypipe.export(result.path, folder / "out/earlier", step=3, quiet=True)


def evaluate_checkpoints(folder, changes, task):
    result = harness.run(settings_of(folder, task, changes={"checkpoint.every": 3} | changes))
    other = samples.write_split(folder, task, "test", 5, seed=2)
    return digests.of_result(harness.evaluate_run(result.path, [f"data.eval={other}", "eval_batch=4"], every=True))


def score_answers(folder):
    settings = settings_of(folder, "question_answering")
    result = harness.evaluate(settings)
    (answers,) = result.path.glob("predictions/*/eval.json")
    return digests.of_result(result) | {"score": raypipe.score(answers, settings["data.eval"])}


case("resume-sync", resume, {})
case("resume-other-layout", resume, {"optimizer.name": "adafactor"}, GPT2_LOOP)
case("resume-fp16", resume, {"precision": "fp16", "loss_scale": 2**20})
case("resume-async", resume, GPT2_LOOP | {"alg": "msnag_ws_ga"})
case("resume-async-sgd", resume, GPT2_LOOP | MOMENTUM | {"alg": "aggmsnag_ga"})
case("resume-lora", resume, {"lora": LORA})
case("generate-gpt2-greedy", generate, "causal_lm", "gpt2", GREEDY, GPT2_LOOP)
case("generate-gpt2-beams", generate, "causal_lm", "gpt2", BEAMS)
case("generate-llama-penalty", generate, "causal_lm", "llama", GREEDY | {"repetition_penalty": 1.5})
case("generate-t5-greedy", generate, "seq2seq", "t5", GREEDY, T5_LOOP)
case("generate-bart-beams", generate, "seq2seq", "bart", BEAMS, {"replicas": 2})
case("export-tied", export, {})
case("export-classification", export, {"freeze": ["bert.embeddings"]}, "classification")
case("export-lora-merged", export, {"lora": LORA})
case("export-lora-unmerged", export, {"lora": LORA | {"merge": False}})
case("evaluate-checkpoints", evaluate_checkpoints, {}, "classification")
case("evaluate-checkpoints-lora-async", evaluate_checkpoints, GPT2_V | {"lora": LORA, "alg": "stale"}, "causal_lm")
case("evaluate-answers", score_answers)


# Plans for described hardware, and reports

DESCRIBED = {
    "llama": transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=12, num_attention_heads=16
    ),
    "gpt2": transformers.GPT2Config(n_layer=6),
    "t5": transformers.T5Config(num_layers=4, decoder_start_token_id=0),
}


def plan(folder, model, overrides, status=0):
    path = folder.parent / "models" / f"described-{model}"
    if not path.exists():
        DESCRIBED[model].save_pretrained(path)
    task = "seq2seq" if model == "t5" else "causal_lm"
    found, text = command("plan", f"model={path}", f"task={task}", "data.max_length=256", *overrides.split())
    assert found == status, text
    return digests.of_printed(text)


for alg in ("sync", "gpipe", "1f1b", "interleaved", "ddp", "stale", "pipedream", "aggmsnag_ws_ga", "2bw"):
    case(f"plan-gpt2-{alg}", plan, "gpt2", f"hardware.tflops=[10,10,10] alg={alg}")
case("plan-gpt2-replicas", plan, "gpt2", "hardware.tflops=10 stages=2 replicas=2 batch=16 hardware.link=1GB")
case("plan-gpt2-segments", plan, "gpt2", "hardware.tflops=[10,10] segments=2 precision=bf16 optimizer.name=sgd")
case("plan-gpt2-cpu", plan, "gpt2", "hardware.tflops=[0.1,0.1] device=cpu")
case("plan-llama-uneven", plan, "llama", "hardware.tflops=[40,10] alg=1f1b")
case("plan-llama-uneven-memory", plan, "llama", "hardware.tflops=[40,10] memory=[6GiB,40GiB] alg=1f1b")
case("plan-llama-recompute", plan, "llama", "hardware.tflops=13 stages=4 memory=6GiB batch=32 agg=4 alg=gpipe")
case("plan-llama-more-agg", plan, "llama", "hardware.tflops=13 stages=4 memory=6GiB batch=64")
case("plan-llama-lora", plan, "llama", "hardware.tflops=13 stages=2 lora=true frozen_precision=bf16 precision=bf16")
case("plan-llama-refused", plan, "llama", "hardware.tflops=13 stages=2 memory=4GiB", status=2)
case("plan-t5-sync", plan, "t5", "hardware.tflops=[35,35,13]")
case("plan-t5-async", plan, "t5", "hardware.tflops=[13,13] alg=msnag")


def report(folder, sweeps, **options):
    """The CSV tables of a report over stored sweeps, and the names of its other files."""
    copies = []
    for number, sweep in enumerate(sweeps):
        copies.append(shutil.copytree(REPOSITORY / "tests/fixtures" / sweep, folder / f"sweep{number}"))
    raypipe.write_report(copies, out=folder / "report", quiet=True, **options)
    files = {}
    for path in sorted((folder / "report").rglob("*.*")):
        files[path.name] = "exists"
        if path.suffix == ".csv":
            files[path.name] = path.read_text().replace(str(folder), "FOLDER").splitlines()
    return files


case("report-one-trial", report, ["format-1/sweep"], plots="none")
case("report-sweeps", report, ["release-ba2e14d/sweeps/finished", "release-ba2e14d/sweeps/unfinished"], by="alg")


# Real actors


def on_ray(folder, changes):
    settings = settings_of(folder, changes={"cpus_per_stage": 0.25} | changes)
    return digests.of_result(raypipe.train(settings, quiet=True))


case("ray-gloo", on_ray, GPT2_V | {"alg": "zero_bubble", "generate": GREEDY})
case("ray-object-store-async-lora", on_ray, {"transport": "ray", "alg": "pipedream", "lora": LORA})
case("ray-replicas", on_ray, {"replicas": 2, "agg": 2})


def record_case(name, workspace):
    folder = workspace / name
    folder.mkdir()
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            returned = CASES[name](folder)
        return {"returned": returned, "files": digests.of_folder(folder / "out", workspace)}
    except Exception:
        return {"error": printed.getvalue() + traceback.format_exc()}
    finally:
        shutil.rmtree(folder)


def main(destination, pattern):
    checkout = Path(os.environ["PYTHONPATH"])
    for module in (raypipe, harness):
        assert Path(module.__file__).is_relative_to(checkout), f"{module.__file__} is not in {checkout}"
    names = [name for name in CASES if compare.is_chosen(name, pattern)]
    if not names:
        sys.exit(f"No case matches '{pattern}'. The cases are: {' '.join(CASES)}")
    for name in names:  # an older record must not stand in for a case that crashes the process
        Path(destination, f"{name}.json").unlink(missing_ok=True)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    failures = 0
    with tempfile.TemporaryDirectory(prefix="compare-") as workspace:
        os.environ["RAYPIPE_CACHE"] = f"{workspace}/cache"
        for name in names:
            environment = os.environ | ENVIRONMENTS.get(name, {})
            if environment != dict(os.environ):
                alone = subprocess.run([sys.executable, "-B", __file__, destination, f"^{name}$"], env=environment)
                failures += alone.returncode != 0
                continue
            gc.freeze()  # raypipe collects garbage in every run, which is slow with all the imports to go through
            start = time.monotonic()
            record = record_case(name, Path(workspace))
            Path(destination, f"{name}.json").write_text(json.dumps(record, indent=1))
            print(f"{name}: {time.monotonic() - start:.1f} s", record.get("error", ""), flush=True)
            failures += "error" in record
    if failures:
        sys.exit(f"{failures} of {len(names)} cases failed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
