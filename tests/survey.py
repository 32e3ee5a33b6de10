"""Split every architecture that the installed transformers can build small: `python -m tests.survey [MODEL_TYPE ...]`.

Without arguments it rewrites docs/architectures.md. A key of `TASKS`, such as `wrapped`, names a whole family.
"""

import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers

from raypipe import ConfigError
from raypipe.partition import units
from raypipe.planner.layout import check_layout
from raypipe.preflight.cuts import verify_cuts
from tests import image_models, wrapped
from tests.harness import TOLERANCE, run
from tests.image_splitting import ImageCase
from tests.splitting import MODEL_CLASSES, Case, distance, plan_of

TASKS = {
    "causal_lm": "Causal",
    "wrapped": "Wrapped",
    "masked_lm": "Masked",
    "seq2seq": "Encoder-decoder",
    "image": "Image classification",
    "image_text_to_text": "Images with text",
}
OUTCOMES = ("exact", "refused", "failed", "wrong")
PAGE = Path(__file__).parents[1] / "docs/architectures.md"
TIMEOUT_SECONDS = 300
MEMORY_LIMIT_BYTES = 10 << 30

INTRODUCTION = """# Architectures

`python -m tests.survey` wrote this page, with transformers {transformers} and torch {torch}, on a CPU.

It shrinks each architecture's default config and draws random weights. The model is then cut at every possible place
at once, inside its blocks too, the pieces go round three stages, and one step's gradients are compared with those of
the unsplit model. Both run in training mode, unless the unsplit model then disagrees with itself when the rows are
reversed, as it does with randomness that no config key turns off or with ill-conditioned BatchNorm.

A **wrapped** checkpoint holds a language model beside towers for images or sound, and is
[trained on text](models.md#models-with-a-vision-or-audio-tower). It is saved in bfloat16, under the hub's key names.
To count as exact, its export must also have the same keys and values, and load with no key missing.

A model for **images with text** gets a processor of its real class, and trains with its tower on three chats of two
images, one and none. It is compared on them as one micro-batch and as three. It must also generate the tokens that
transformers does, and export what it has loaded. Most of these processors need torchvision, and SmolVLM2's needs
num2words, so run the survey with both. A model that has no token for an image, such as BLIP, runs no such chat. It
counts as not built, and raypipe refuses it.

A language model marked "packs" is one whose examples raypipe [packs by itself](data.md#lengths-and-packing). It is
compared a second time, on three longer examples in one row.

- **Exact**: no gradient differs by more than 1e-5, or by 1e-5 of the largest gradient where that is above 1.
- **Refused**: raypipe stops before training and says why.
- **Failed**: it stops later. **Wrong**: it gives other numbers.
- **Not built**: no shrunk config or processor ran in transformers alone, on this task's inputs. These are not counted.

"""


class Finding(NamedTuple):
    """What happened to one architecture."""

    outcome: str
    """One of `OUTCOMES`, or "not built"."""
    note: str
    """The number of possible cuts if it is exact, or else the reason why not."""


class RunningCase(NamedTuple):
    """An architecture that a child process is examining."""

    task: str
    model_type: str
    receiver: Connection
    sender: Connection
    """Held open, so that the receiver does not report the end of the pipe as a message."""
    deadline: float


def examine(task, model_type, sender):
    """Split one architecture and send findings. The last one that arrives counts, even if this process dies."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYPIPE_CACHE"] = folder
        has_images = task == "image_text_to_text"
        case = ImageCase.build(model_type, Path(folder)) if has_images else Case.build(task, model_type, Path(folder))
        if case is None:
            return
        sender.send(Finding("failed", "it crashed or took too long"))
        try:
            finding = compare_with_unsplit(case)
            if has_images and finding.outcome == "exact":
                finding = find_fault_with_images(case) or finding
            if (has_images or task == "wrapped") and finding.outcome == "exact":
                finding = find_export_fault(case) or finding
            if case.task == "causal_lm" and finding.outcome == "exact":
                finding = compare_packed(case, finding)
            sender.send(finding)
        except Exception as error:
            if os.environ.get("SURVEY_TRACEBACKS"):
                traceback.print_exc()
            outcome = "refused" if isinstance(error, ConfigError) else "failed"
            reason = " ".join(str(error).replace(f"model={folder}/model", "It").replace(f"{folder}/", "").split())
            sender.send(Finding(outcome, reason))


def compare_with_unsplit(case, agg=1):
    """Cut the model at every possible place, and return whether its gradients stay the same."""
    job = case.job()
    cuts = job.graph.cut_points
    plan = plan_of(job, cuts, [index % 3 for index in range(len(cuts) + 1)], "zero_bubble", agg)
    check_layout(job.config, job.graph, stages=2)
    verify_cuts(job, plan)
    difference = distance(case.split(job, plan), case.gradients)
    if difference <= TOLERANCE:
        return Finding("exact", str(len(cuts)))
    return Finding("wrong", f"off by {difference:.1e}")


def compare_packed(case, finding):
    """If raypipe packs the model's longer rows unasked, return whether that is exact too, or else `finding`."""
    case = case.on_long_rows()
    if case is None or case.job().auto_packed_width is None:
        return finding
    packed = compare_with_unsplit(case)
    if packed.outcome == "exact":
        return Finding("exact", f"{finding.note} (packs)")
    return Finding(packed.outcome, f"{packed.note}, on packed rows")


def find_fault_with_images(case):
    """Return a finding unless the model is also exact with each row as a micro-batch, and generates as it should."""
    finding = compare_with_unsplit(case.row_by_row(), agg=len(case.rows))
    if finding.outcome != "exact":
        return Finding(finding.outcome, f"{finding.note}, row by row")
    expected = case.generate_unsplit()
    if expected is not None and case.generate_split() != expected:
        return Finding("wrong", "it generates other tokens")
    return None


def find_export_fault(case):
    """Export the untrained model. Return a finding unless it holds the checkpoint's tensors, and loads whole."""
    export = run(case.settings() | {"steps": 0, "stages": 2, "out": str(case.folder / "run")}).path / "model"
    saved = wrapped.tensors_on_disk(case.folder / "model")
    exported = wrapped.tensors_on_disk(export)
    if saved.keys() != exported.keys():
        return Finding("wrong", f"its export differs in the key {min(saved.keys() ^ exported.keys())}")
    for key, tensor in saved.items():
        if not torch.equal(tensor.float(), exported[key].float()):
            return Finding("wrong", f"its export has other values for {key}")
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(export).architectures[0])
    _, report = model_class.from_pretrained(export, output_loading_info=True, use_kernels=False)
    if report["missing_keys"]:
        return Finding("wrong", f"its export lacks {min(report['missing_keys'])}")
    return None


def survey(cases):
    """Return the finding for each (task, model type). Each gets a process, since some take all memory or never end."""
    waiting = list(cases)
    running = {}
    findings = {}
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            task, model_type = waiting.pop(0)
            receiver, sender = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(target=examine, args=(task, model_type, sender))
            process.start()
            running[process] = RunningCase(task, model_type, receiver, sender, time.monotonic() + TIMEOUT_SECONDS)

        wait([process.sentinel for process in running], timeout=1)
        for process, case in list(running.items()):
            if process.is_alive() and time.monotonic() <= case.deadline:
                continue
            process.kill()
            del running[process]
            finding = Finding("not built", "")
            while case.receiver.poll():
                finding = case.receiver.recv()
            findings[case.task, case.model_type] = finding
            print(case.task, case.model_type, finding.outcome, finding.note, flush=True)
    return dict(sorted(findings.items()))


def format_page(findings):
    """Return the text of docs/architectures.md."""
    lines = format_counts(findings)
    lines += ["", "## Not exact", "", *format_header(["Family", "Architecture", "Outcome", "Message"])]
    for (task, model_type), finding in findings.items():
        if finding.outcome in ("refused", "failed", "wrong"):
            lines.append(format_row([TASKS[task], f"`{model_type}`", finding.outcome, finding.note.replace("|", "/")]))
    lines += ["", "## Exact, with the number of possible cuts", *format_names(findings, "exact")]
    lines += ["", "## Not built", *format_names(findings, "not built")]

    torch_version = torch.__version__.partition("+")[0]
    return INTRODUCTION.format(transformers=transformers.__version__, torch=torch_version) + "\n".join(lines) + "\n"


def format_counts(findings):
    """Return the lines of a table that counts the outcomes in each family."""
    counts_by_title = {title: Counter() for title in (*TASKS.values(), "All")}
    for (task, _), finding in findings.items():
        counts_by_title[TASKS[task]][finding.outcome] += 1
        counts_by_title["All"][finding.outcome] += 1

    lines = format_header(["Family", "Built", "Exact", "Refused", "Failed", "Wrong", "Not built"])
    for title, counts in counts_by_title.items():
        built = [counts[outcome] for outcome in OUTCOMES]
        lines.append(format_row([title, sum(built), *built, counts["not built"]]))
    return lines


def format_names(findings, outcome):
    """Return the lines of a paragraph for each family, naming its architectures that had this outcome."""
    names_by_task = {task: [] for task in TASKS}
    for (task, model_type), finding in findings.items():
        if finding.outcome == outcome:
            names_by_task[task].append(f"{model_type} {finding.note}".strip())

    lines = []
    for task, names in names_by_task.items():
        lines += ["", f"**{TASKS[task]}:** {', '.join(names) or 'none'}."]
    return lines


def format_header(titles):
    return [format_row(titles), format_row(["---"] * len(titles))]


def format_row(cells):
    return f"| {' | '.join(map(str, cells))} |"


def list_cases():
    """Yield each family with each of its model types. A wrapped checkpoint is not among the causal ones as well."""
    for task in TASKS:
        for model_type in MODEL_CLASSES.get(task, image_models.MODEL_CLASSES)._model_mapping:
            if task not in ("causal_lm", "wrapped") or wrapped.is_wrapped(model_type) == (task == "wrapped"):
                yield task, model_type


def main(model_types):
    """Survey these model types, or all. Return whether any failed or was wrong."""
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    units.MIN_PARAMETERS_TO_HALVE = 0
    with tempfile.TemporaryDirectory() as folder:  # what this imports, the forked processes need not
        os.environ["RAYPIPE_CACHE"] = folder
        Case.build("causal_lm", "llama", Path(folder)).job()

    cases = []
    for task, model_type in list_cases():
        if not model_types or model_type in model_types or task in model_types:
            cases.append((task, model_type))
    findings = survey(cases)
    if not model_types:
        PAGE.write_text(format_page(findings))
    return any(finding.outcome in ("failed", "wrong") for finding in findings.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
