"""Making a loaded model ready to run as segments, and fast. Its results stay those of its own code."""

from functools import partial

import torch.nn.functional as F
from torch import nn
from transformers.activations import NewGELUActivation

from raypipe.ops.layers import accumulate_in_place
from raypipe.ops.lazy_logits import defer_logits
from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.partition.graph import ModelGraph
from raypipe.partition.units import UnitDispatcher


def patch_model(model: nn.Module, graph: ModelGraph, lazy_logits: bool) -> tuple[UnitDispatcher, WeightGradQueue]:
    backlog = WeightGradQueue()
    accumulate_in_place(model, backlog)
    if lazy_logits:
        defer_logits(model, graph, backlog)
    for module in model.modules():
        if type(module) is NewGELUActivation:  # the same formula, in one kernel instead of eight
            module.forward = partial(F.gelu, approximate="tanh")
    return UnitDispatcher(model), backlog
