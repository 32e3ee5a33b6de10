"""Does staleness cost accuracy, and does it save time? Seven algorithms fine-tune MiniLM on SST-2.

python sweeps/study.py {accuracy,time} [key=value ...]
"""

from common import parser_for, sweep_and_report

ALGS = ["gpipe", "zero_bubble", "stale", "pipedream", "msnag", "aggmsnag", "aggmsnag_ws_ga"]
SHARED = {
    "model": "sentence-transformers/all-MiniLM-L6-v2",
    "data.preset": "glue/sst2",
    "data.train": "nyu-mll/glue",
    "data.eval": "nyu-mll/glue",
    "optimizer": {"name": "adamw", "lr": 1e-4, "warmup": 0.1},
    "precision": "fp32",
    "stages": 2,
    "batch": 8,
    "steps": 300,
    "eval_every": 50,
    "eval_batch": 128,
    "checkpoint.keep": 1,
}
PARTS = {
    # Six segments and two micro-batches a step: the first segment's gradients are two to three steps stale.
    # An evaluation drains the pipeline, so the only one is at the end.
    "accuracy": {
        "cuts": [f"bert.encoder.layer.{number}" for number in range(1, 6)],
        "placement": [0, 1] * 3,
        "agg": 2,
        "eval_every": 300,
        "sweep": {"alg": ALGS, "seed": [0, 1, 2]},
    },
    # The planner cuts for each algorithm, and trials run one at a time. The algorithms take turns, so that a
    # machine's drift falls on all alike.
    "time": {"sweep": {"seed": [0, 1, 2], "agg": [1, 2], "alg": ALGS}, "search.parallel": 1},
}

if __name__ == "__main__":
    arguments = parser_for(__doc__, list(PARTS)).parse_intermixed_args()
    config = SHARED | PARTS[arguments.part] | {"out": f"runs/study-{arguments.part}"}
    sweep_and_report(config, arguments.settings)
