"""GPT-2 XL on WikiText-2, with AdamW at 5e-5 and linear decay.

python sweeps/language_model.py [--small] [key=value ...]
"""

from common import main
from ray import tune

FULL = {
    "model": "openai-community/gpt2-xl",
    "task": "causal_lm",
    "data.preset": "wikitext2",
    "data.train": "Salesforce/wikitext",
    "data.eval": "Salesforce/wikitext",
    "data.max_length": 1024,
    "optimizer": {"name": "adamw", "lr": 5e-5, "schedule": "linear"},
    "epochs": 3,
    "sweep": {
        "alg": tune.grid_search(["gpipe", "zero_bubble", "stale", "pipedream", "msnag", "aggmsnag"]),
        "batch": tune.grid_search([8, 16]),
        "agg": tune.grid_search([4, 8]),
        "seed": tune.grid_search([0, 1, 2]),
    },
    "out": "runs/sweep-language_model",
}
SMALL = {
    "model": "distilbert/distilgpt2",
    "data.eval": "Salesforce/wikitext:validation[:200]",
    "data.max_length": 64,
    "steps": 8,
    "eval_every": 4,
    "sweep": {
        "alg": tune.grid_search(["gpipe", "stale"]),
        "batch": tune.grid_search([4]),
        "agg": tune.grid_search([2]),
        "seed": tune.grid_search([0, 1]),
    },
    "out": "runs/sweep-language_model-small",
}

if __name__ == "__main__":
    main(__doc__, FULL, SMALL)
