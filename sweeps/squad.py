"""BERT large on SQuAD 1.1, with Adam at 3e-5 and rows of 384 tokens.

python sweeps/squad.py [--small] [key=value ...]
"""

from common import main
from ray import tune

FULL = {
    "model": "google-bert/bert-large-uncased-whole-word-masking",
    "data.preset": "squad",
    "data.train": "rajpurkar/squad",
    "data.eval": "rajpurkar/squad",
    "data.max_length": 384,
    "optimizer": {"name": "adam", "lr": 3e-5, "schedule": "linear"},
    "epochs": 2,
    "sweep": {
        "alg": tune.grid_search(["gpipe", "zero_bubble", "stale", "pipedream", "msnag", "aggmsnag"]),
        "batch": tune.grid_search([24, 48]),
        "agg": tune.grid_search([4, 8]),
        "seed": tune.grid_search([0, 1, 2]),
    },
    "out": "runs/sweep-squad",
}
SMALL = {
    "model": "sentence-transformers/all-MiniLM-L6-v2",
    "data.train": "rajpurkar/squad:train[:2000]",
    "data.eval": "rajpurkar/squad:validation[:200]",
    "data.max_length": 192,
    "optimizer.lr": 2e-4,
    "steps": 20,
    "eval_every": 10,
    "sweep": {
        "alg": tune.grid_search(["gpipe", "stale"]),
        "batch": tune.grid_search([8]),
        "agg": tune.grid_search([2]),
        "seed": tune.grid_search([0, 1]),
    },
    "out": "runs/sweep-squad-small",
}

if __name__ == "__main__":
    main(__doc__, FULL, SMALL)
