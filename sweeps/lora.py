"""QLoRA on Llama 3.1 8B and GSM8K: learning rates and ranks, all on one pipeline that holds the model once.

python sweeps/lora.py [--small] [key=value ...]
"""

from common import main
from ray import tune

FULL = {
    "model": "meta-llama/Llama-3.1-8B-Instruct",
    "task": "causal_lm",
    "data.train": "openai/gsm8k:train",
    "data.eval_split": 0.05,
    "data.subset": "main",
    "data.columns": {"prompt": "question", "completion": "answer"},
    "data.as_chat": True,
    "lora": {"merge": False},
    "frozen_precision": "nf4",
    "batch": 8,
    "eval_every": 100,
    "sweep": {
        "optimizer.lr": tune.grid_search([3e-4, 1e-4, 1e-3, 3e-5]),
        "lora.r": tune.grid_search([8, 16, 64]),
    },
    "search": {"share": True, "scheduler": "asha", "grace": 2},
    "out": "runs/sweep-lora",
}
SMALL = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.eval_split": 0.01,
    "frozen_precision": "fp32",
    "batch": 2,
    "steps": 24,
    "eval_every": 12,
    "sweep": {
        "optimizer.lr": tune.grid_search([1e-4, 3e-4, 1e-3]),
        "lora.r": tune.grid_search([8, 16]),
    },
    "search": {"share": True},
    "out": "runs/sweep-lora-small",
}

if __name__ == "__main__":
    main(__doc__, FULL, SMALL)
