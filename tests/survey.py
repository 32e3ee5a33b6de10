"""Try every architecture that the installed transformers can build small: `python -m tests.survey [KIND ...]`.

Without arguments it rewrites docs/architectures.md.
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
from multiprocessing.connection import wait
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers

from raypipe import ConfigError
from raypipe.partition import block_halves
from raypipe.planner.layout import check_layout
from raypipe.preflight.split import verify_split
from tests.harness import TOLERANCE
from tests.splitting import MODEL_CLASSES, Case, distance, plan_of

TASKS = {"causal_lm": "Causal", "masked_lm": "Masked", "seq2seq": "Encoder-decoder", "image": "Image classification"}
OUTCOMES = ("exact", "refused", "failed", "wrong")
PAGE = Path(__file__).parents[1] / "docs/architectures.md"
SECONDS = 300

INTRODUCTION = """# Architectures

`python -m tests.survey` wrote this page, with transformers {transformers} and torch {torch}, on a CPU.

It shrinks each architecture's default config and draws random weights. The model is then cut at every possible place
at once, inside its blocks too, the pieces go round three stages, and one step's gradients are compared with those of
the unsplit model. Both run in training mode, unless the unsplit model then disagrees with itself when the rows are
reversed, as it does with randomness that no config key turns off or with ill-conditioned BatchNorm.

- **Exact**: no gradient differs by more than 1e-5, or by 1e-5 of the largest gradient where that is above 1.
- **Refused**: raypipe stops before training and says why.
- **Failed**: it stops later. **Wrong**: it gives other numbers.
- **Not built**: no shrunk config ran in transformers alone, on this task's inputs. These are not counted.

"""


def examine(task, kind, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (10 << 30, 10 << 30))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYPIPE_CACHE"] = folder
        if (case := Case.build(task, kind, Path(folder))) is None:
            return
        pipe.send(("failed", "it crashed or took too long"))
        try:
            job = case.job()
            cuts = job.graph.cut_points
            plan = plan_of(job, cuts, [index % 3 for index in range(len(cuts) + 1)], "zero_bubble")
            check_layout(job.config, job.graph, stages=2)
            verify_split(job, plan)
            gap = distance(case.split(job, plan), case.gradients)
            pipe.send(("exact", f"{len(cuts)}") if gap <= TOLERANCE else ("wrong", f"off by {gap:.1e}"))
        except Exception as error:
            if os.environ.get("SURVEY_TRACEBACKS"):
                traceback.print_exc()
            reason = " ".join(str(error).replace(f"model={folder}/model", "It").split())
            pipe.send(("refused" if isinstance(error, ConfigError) else "failed", reason))


def survey(cases):
    """Each in a process of its own, since some take all memory or never end."""
    running, results, waiting = {}, {}, list(cases)
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            case, (ours, theirs) = waiting.pop(0), multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(target=examine, args=(*case, theirs))
            process.start()
            running[process] = case, ours, theirs, time.monotonic() + SECONDS
        wait([process.sentinel for process in running], timeout=1)
        for process, (case, pipe, _, deadline) in list(running.items()):
            if not process.is_alive() or time.monotonic() > deadline:
                process.kill()
                results[case] = "not built", ""
                while pipe.poll():
                    results[case] = pipe.recv()
                del running[process]
                print(*case, *results[case], flush=True)
    return dict(sorted(results.items()))


def page(results):
    lines = [INTRODUCTION.format(transformers=transformers.__version__, torch=torch.__version__.partition("+")[0])]
    lines += ["| Family | Built | Exact | Refused | Failed | Wrong | Not built |\n", "| --- " * 7 + "|\n"]
    for task, title in {**TASKS, None: "All"}.items():
        counts = Counter(outcome for (each, _), (outcome, _) in results.items() if task in (each, None))
        cells = [title, sum(counts[each] for each in OUTCOMES), *(counts[each] for each in (*OUTCOMES, "not built"))]
        lines.append(f"| {' | '.join(map(str, cells))} |\n")
    lines += ["\n## Not exact\n\n| Family | Architecture | Outcome | Message |\n", "| --- " * 4 + "|\n"]
    for (task, kind), (outcome, reason) in results.items():
        if outcome in OUTCOMES[1:]:
            lines.append(f"| {TASKS[task]} | `{kind}` | {outcome} | {reason.replace('|', '/')} |\n")
    for outcome, heading in (("exact", "Exact, with the number of possible cuts"), ("not built", "Not built")):
        lines.append(f"\n## {heading}\n")
        for task, title in TASKS.items():
            found = [
                f"{kind} {note}".strip()
                for (each, kind), (was, note) in results.items()
                if (each, was) == (task, outcome)
            ]
            lines.append(f"\n**{title}:** {', '.join(found) or 'none'}.\n")
    return "".join(lines)


def main(kinds):
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    block_halves.MIN_PARAMETERS = 0
    with tempfile.TemporaryDirectory() as folder:  # what this imports, the forked processes need not
        os.environ["RAYPIPE_CACHE"] = folder
        Case.build("causal_lm", "llama", Path(folder)).job()
    cases = [
        (task, kind) for task in TASKS for kind in MODEL_CLASSES[task]._model_mapping if not kinds or kind in kinds
    ]
    results = survey(cases)
    if not kinds:
        PAGE.write_text(page(results))
    return any(outcome in ("failed", "wrong") for outcome, _ in results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
