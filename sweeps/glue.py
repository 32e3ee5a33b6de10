"""RoBERTa large on a GLUE task, with AdamW at 2e-5. For another task: data.preset=glue/rte.

python sweeps/glue.py [--small] [key=value ...]
"""

from common import main
from ray import tune

FULL = {
    "model": "FacebookAI/roberta-large",
    "data.preset": "glue/mrpc",
    "data.train": "nyu-mll/glue",
    "data.eval": "nyu-mll/glue",
    "data.max_length": 128,
    "optimizer": {"name": "adamw", "lr": 2e-5, "schedule": "linear"},
    "epochs": 3,
    "sweep": {
        "alg": tune.grid_search(["gpipe", "zero_bubble", "stale", "pipedream", "msnag", "aggmsnag"]),
        "batch": tune.grid_search([16, 32]),
        "agg": tune.grid_search([4, 8]),
        "seed": tune.grid_search([0, 1, 2]),
    },
    "out": "runs/sweep-glue",
}
SMALL = {
    "model": "sentence-transformers/all-MiniLM-L6-v2",
    "optimizer.lr": 1e-4,
    "steps": 30,
    "eval_every": 15,
    "sweep": {
        "alg": tune.grid_search(["gpipe", "stale"]),
        "batch": tune.grid_search([16]),
        "agg": tune.grid_search([2]),
        "seed": tune.grid_search([0, 1]),
    },
    "out": "runs/sweep-glue-small",
}

if __name__ == "__main__":
    main(__doc__, FULL, SMALL)
