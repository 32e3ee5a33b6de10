"""Deciding whether the two answers of a preference example may share the work on their prompt."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.config import Config
from raypipe.engine.passes import forward_context
from raypipe.io.cache import cached_json
from raypipe.messages import first_line
from raypipe.models.loading import CPU
from raypipe.models.packed_attention import MAX_SHARED_LENGTH
from raypipe.ops.randomness import isolated_rng
from raypipe.partition.graph import ModelGraph
from raypipe.partition.units import UnitDispatcher
from raypipe.preflight.auto_packing import TOLERANCE, depends_on_grouping, shrink
from raypipe.preflight.dummy_weights import is_close, load_dummy_model, make_dummy_weight_pool
from raypipe.tasks.preference.policy_task import PolicyTask
from raypipe.tasks.preference.sides import Side, Sides
from raypipe.version import VERSION


def find_sharing_obstacle(config: Config, task: PolicyTask, graph: ModelGraph, skeleton: nn.Module) -> str | None:
    """Return why sharing could change more than the rounding, or None."""
    if config.lora is not None and config.lora.dropout:
        return "lora.dropout draws anew for each"
    if depends_on_grouping(task.model.config.get_text_config(), skeleton):
        return "the model's results depend on which tokens share a row or a micro-batch"
    if not any(hasattr(module, "rope_type") for module in skeleton.modules()):
        return "only a model with rotary positions is sure to take a row that is longer than its sequences"
    try:
        key = ("prompt sharing trial", VERSION, task.model.identity)
        is_same = cached_json(key, partial(_try_sharing, config, task, graph, skeleton))
    except Exception as error:
        return f"a trial of sharing it failed ({first_line(error):.100})"
    return None if is_same else "this model would let the answers affect each other"


@torch.no_grad()
def _try_sharing(config: Config, task: PolicyTask, graph: ModelGraph, skeleton: nn.Module) -> bool:
    """Return whether a small model of this kind gives the same logits in a shared row as in padded ones."""

    def compute_logits(pairs: list[Sides], shares_prompts: bool) -> Tensor:
        small_task.shares_prompts = shares_prompts
        with forward_context(small_task.collate_sides(pairs, labelled=True), CPU, torch.float32) as micro_batch:
            logits: Tensor = dispatcher.call_model(micro_batch.inputs)["logits"].flatten(0, 1)
        return torch.cat([logits[found] for name, found in micro_batch.labels.items() if name.endswith("positions")])

    with isolated_rng():
        small = shrink(config, task, graph, skeleton)
        small_task: Any = small.task
        model = load_dummy_model(small, make_dummy_weight_pool(small), set(small.graph.weights))
        dispatcher = UnitDispatcher(model.eval())
        ids = small_task.dummy_ids(3, MAX_SHARED_LENGTH)
        pairs = [
            (Side.join(ids[0], ids[1, :3]), Side.join(ids[0], ids[2, :7])),
            (Side.join(ids[1, :4], ids[0, :6]), Side.join(ids[1, :4], ids[2, :5])),
        ]
        return is_close(
            compute_logits(pairs, shares_prompts=True), compute_logits(pairs, shares_prompts=False), TOLERANCE
        )
