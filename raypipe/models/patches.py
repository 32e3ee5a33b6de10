"""Making a loaded model ready to run as segments, and fast. Its results stay those of its own code."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn
from transformers.activations import NewGELUActivation

from raypipe.ops.layers import accumulate_in_place
from raypipe.ops.lazy_logits import project_lazily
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


def defer_logits(model: Any, graph: ModelGraph, backlog: WeightGradQueue) -> None:
    """Make the vocabulary projection give lazy logits, if it is a plain linear layer and nothing but glue follows."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return
    holders = [unit for unit in graph.units if any(head is each for each in model.get_submodule(unit.module).modules())]
    if holders == [graph.units[-1]]:
        head.forward = partial(project_lazily, backlog, head)  # type: ignore[method-assign]
