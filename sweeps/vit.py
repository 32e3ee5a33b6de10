"""ViT large on CIFAR-100, with SGD at 0.03 and cosine decay.

python sweeps/vit.py [--small] [key=value ...]
"""

from common import main
from ray import tune

FULL = {
    "model": "google/vit-large-patch16-224-in21k",
    "data.preset": "cifar100",
    "data.train": "uoft-cs/cifar100",
    "data.eval": "uoft-cs/cifar100",
    "data.image_size": 384,
    "optimizer": {"name": "sgd", "lr": 0.03, "momentum": 0.9, "schedule": "cosine", "warmup": 0.05},
    "epochs": 10,
    "sweep": {
        "alg": tune.grid_search(["gpipe", "zero_bubble", "stale", "pipedream", "msnag", "aggmsnag"]),
        "batch": tune.grid_search([256, 512]),
        "agg": tune.grid_search([4, 8]),
        "seed": tune.grid_search([0, 1, 2]),
    },
    "out": "runs/sweep-vit",
}
SMALL = {
    "model": "google/vit-base-patch16-224",
    "data.preset": "cifar10",
    "data.train": "uoft-cs/cifar10:train[:1000]",
    "data.eval": "uoft-cs/cifar10:test[:200]",
    "data.image_size": 64,
    "steps": 10,
    "sweep": {
        "alg": tune.grid_search(["gpipe", "stale"]),
        "batch": tune.grid_search([16]),
        "agg": tune.grid_search([2]),
        "seed": tune.grid_search([0, 1]),
    },
    "out": "runs/sweep-vit-small",
}

if __name__ == "__main__":
    main(__doc__, FULL, SMALL)
