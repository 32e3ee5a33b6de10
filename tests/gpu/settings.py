"""Settings that the tests of this folder share."""

CUDA = {"device": "cuda", "precision": "fp32"}
TWO_SEGMENT_CUTS = ["transformer.h.2"]
LOOPED_CUTS = ["transformer.h.0", "transformer.h.2", "lm_head"]
ALGS = ["sync", "seq", "gpipe", "1f1b", "interleaved", "zero_bubble", "ddp"]
"""Every synchronous value of `alg`."""
ADAMW = {"name": "adamw", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
