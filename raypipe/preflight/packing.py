"""Checking that a model keeps examples separate when several are packed into one sequence."""

import numpy as np
import torch
from torch import Tensor

from raypipe.data.batching import BatchShape
from raypipe.engine.job import Workload
from raypipe.messages import first_line
from raypipe.ops.randomness import isolated_rng
from raypipe.partition.units import UnitDispatcher
from raypipe.preflight.dummy_weights import is_close, load_dummy_model, make_dummy_weight_pool
from raypipe.tasks.base import CollateOptions, MicroBatch
from raypipe.tasks.common.language_model import LanguageModelTask

_LOGITS_TOLERANCE = 2e-5
_LEAK_TOLERANCE = 1e-6


@torch.no_grad()
def find_packing_obstacle(workload: Workload, task: LanguageModelTask) -> str:
    """Return the reason why the model can't be trained on packed examples, or "" if it can.

    Two packed examples must get the logits that each gets alone, and a change to the first must not reach the second.
    """
    first = task.dummy_sequences(BatchShape(1, 7, 4), padded=False)[-1]
    second = task.dummy_sequences(BatchShape(2, 5, 3), padded=False)[-1]
    altered_first = dict(first)
    for name, values in first.items():
        if name.endswith("input_ids"):
            altered_first[name] = np.roll(values, 1)

    with isolated_rng():
        model = load_dummy_model(workload, make_dummy_weight_pool(workload), set(workload.graph.weights))
        dispatcher = UnitDispatcher(model.eval())

        def compute_logits(micro_batch: MicroBatch) -> Tensor:
            return dispatcher.call_model(micro_batch.inputs)["logits"][0]

        try:
            first_alone = compute_logits(task.collate_padded([first], labelled=False))
            second_alone = compute_logits(task.collate_padded([second], labelled=False))
            packed = compute_logits(task.collate_packed([[first, second]], CollateOptions()))
            packed_altered = compute_logits(task.collate_packed([[altered_first, second]], CollateOptions()))
            second_start = len(first_alone)
            matches_alone = is_close(packed, torch.cat([first_alone, second_alone]), _LOGITS_TOLERANCE)
            has_no_leak = is_close(packed_altered[second_start:], packed[second_start:], _LEAK_TOLERANCE)
            task_reason = task.why_unpackable()
        except Exception as error:
            return f"it does not take the inputs that keep examples apart ({first_line(error):.100})"

    if task_reason:
        return task_reason
    if not (matches_alone and has_no_leak):
        return "its examples would affect each other"
    return ""
