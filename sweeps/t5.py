"""T5-3B on a SuperGLUE task as text to text, with Adafactor at 1e-3. For another task: data.preset=superglue/wic.

python sweeps/t5.py [--small] [key=value ...]
"""

from common import main
from ray import tune

FULL = {
    "model": "google-t5/t5-3b",
    "task": "seq2seq",
    "data.preset": "superglue/rte",
    "data.train": "aps/super_glue",
    "data.eval": "aps/super_glue",
    "data.max_length": 320,
    "optimizer": {"name": "adafactor", "lr": 1e-3, "schedule": "constant"},
    "epochs": 5,
    "sweep": {
        "alg": tune.grid_search(["gpipe", "zero_bubble", "stale", "pipedream", "msnag", "aggmsnag"]),
        "batch": tune.grid_search([16, 32]),
        "agg": tune.grid_search([4, 8]),
        "seed": tune.grid_search([0, 1, 2]),
    },
    "out": "runs/sweep-t5",
}
SMALL = {
    "model": "google-t5/t5-small",
    "data.max_length": 96,
    "eval_batch": 32,
    "steps": 8,
    "sweep": {
        "alg": tune.grid_search(["gpipe", "stale"]),
        "batch": tune.grid_search([8]),
        "agg": tune.grid_search([2]),
        "seed": tune.grid_search([0, 1]),
    },
    "out": "runs/sweep-t5-small",
}

if __name__ == "__main__":
    main(__doc__, FULL, SMALL)
