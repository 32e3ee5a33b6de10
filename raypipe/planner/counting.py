"""Counting each unit's arithmetic and memory, by watching every operation that it runs."""

import weakref
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raypipe.data.batching import BatchShape
from raypipe.engine.job import Job
from raypipe.partition.output_specs import leaves
from raypipe.partition.shape_only import ShapeOnlyMode, count_flops
from raypipe.planner.costs import Effort, UnitCount
from raypipe.planner.walk import Trial, Walk

aten = torch.ops.aten

_SPARSE = {aten.embedding, aten.index_add_, aten.index_put_}  # these touch a few rows of their first argument


def count(job: Job, shape: BatchShape, device: torch.device) -> list[UnitCount]:
    """On a CPU nothing large is computed or held, so any model can be counted, and for a GPU too."""
    with ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(ShapeOnlyMode())
            if job.config.device == "cuda":
                stack.enter_context(_AsOnGpu())
        counts = Walk(job, shape, device, _count, hollow=device.type == "cpu").run()
    # A loss on whole logits holds them in float32, with their softmax and its gradient.
    last = counts[-1]
    return [*counts[:-1], last._replace(scratch=last.scratch + 3 * sum(last.outputs[:1]))]


def _count(trial: Trial, output: Any) -> UnitCount:
    list(trial(False))  # the gradients come to exist
    with _Ledger() as whole:
        _, kept, _, _ = (whole.mark() for _ in trial(False))
    with _Ledger() as split:
        _, kept_split, deferred, _ = (split.mark() for _ in trial(True))
    sizes = [leaf.nbytes if type(leaf) is Tensor else 0 for leaf in leaves(output)]
    return UnitCount(split.efforts[1:], kept, kept_split, deferred, whole.peak - kept, sizes)


class _Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.efforts: list[Effort] = []
        self.peak = self._live = self._flops = self._traffic = self._operations = 0
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def mark(self) -> int:
        """End a phase. Return the bytes that were allocated under this ledger and are still held."""
        self.efforts.append(Effort(self._flops, self._traffic, self._operations))
        self._flops = self._traffic = self._operations = 0
        return self._live

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs, outputs = (
            [x for x in tree_leaves(each) if type(x) in (Tensor, torch.nn.Parameter)]
            for each in ((args, kwargs), result)
        )
        if not op.is_view and op is not aten._unsafe_view.default:
            sparse = op.overloadpacket in _SPARSE
            touched = [each for each in inputs + outputs if not (sparse and each.shape == args[0].shape)]
            self._flops += count_flops(op, args, kwargs or {}, result)
            self._traffic += sum(each.nbytes for each in touched)
            self._operations += 1
        self._known.update(each.untyped_storage() for each in inputs)
        for storage in (each.untyped_storage() for each in outputs):
            if storage not in self._known:
                self._known.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)


class _AsOnGpu(TorchFunctionMode):
    """A GPU's dropout keeps a byte for each element, and its attention keeps no scores."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs.get("training") and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is F.scaled_dot_product_attention and len(args) == 3:
            mask = kwargs.get("attn_mask")
            kwargs = kwargs | {"dropout_p": 0.0, "attn_mask": None if mask is None else mask.detach()}
        return func(*args, **kwargs)
