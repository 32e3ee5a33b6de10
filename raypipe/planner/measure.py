"""Counting the work and the memory of a model's units, which gives the same numbers every time."""

import weakref
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations.sdpa_attention import repeat_kv

from raypipe.data.batching import BatchShape
from raypipe.engine.job import Job
from raypipe.models.attention import suits_flash_attention
from raypipe.ops import cpu
from raypipe.ops.packed_weights import PackedWeight
from raypipe.partition.output_specs import leaves
from raypipe.partition.shape_only import ShapeOnlyMode, count_flops
from raypipe.planner.costs import OpCounts, UnitCounts
from raypipe.planner.profiler import IsolatedUnit, UnitProfiler

aten = torch.ops.aten

_SPARSE_OPS = {aten.embedding, aten.index_add_, aten.index_put_}  # they touch only a few rows of their first argument


def measure_counts(job: Job, shape: BatchShape, device: torch.device) -> list[UnitCounts]:
    """Count each unit's work and memory on a micro-batch of this shape, by watching every operator that it runs.

    On a CPU nothing large is computed or held, so any model can be counted there, even for a job that runs on GPUs.
    """
    shape_only = device.type == "cpu"
    with ExitStack() as stack:
        if shape_only:
            stack.enter_context(ShapeOnlyMode(computes_inputs=bool(job.model.image_towers)))
            if job.config.device == "cuda":
                stack.enter_context(_GpuMemoryMode())
                stack.enter_context(cpu.kernels_off())
        counts = UnitProfiler(job, shape, device, _count_unit, shape_only=shape_only).run()

    # A loss on whole logits holds them in float32, with their softmax and its gradient.
    head = counts[-1]
    loss_bytes = 3 * head.output_bytes_at(0)
    counts[-1] = head._replace(
        scratch_bytes=head.scratch_bytes + loss_bytes, split_scratch_bytes=head.split_scratch_bytes + loss_bytes
    )
    return counts


def _count_unit(unit: IsolatedUnit) -> UnitCounts:
    list(unit.run_passes(split=False))  # a first run allocates the weights' gradients, which are not to be counted
    whole_run = _count_passes(unit, split=False)
    split_run = _count_passes(unit, split=True)
    _, saved_bytes, _, _ = whole_run.live_bytes_by_phase
    _, split_saved_bytes, deferred_bytes, _ = split_run.live_bytes_by_phase
    return UnitCounts(
        passes=split_run.work_by_phase[1:],  # the first phase only copies the inputs
        saved_bytes=saved_bytes,
        split_saved_bytes=split_saved_bytes,
        deferred_bytes=deferred_bytes,
        scratch_bytes=whole_run.peak_bytes - saved_bytes + unit.held_bytes,
        split_scratch_bytes=split_run.peak_bytes - split_saved_bytes + unit.held_bytes,
        output_bytes=[leaf.nbytes if type(leaf) is Tensor else 0 for leaf in leaves(unit.output)],
    )


def _count_passes(unit: IsolatedUnit, split: bool) -> "_OpCounter":
    counter = _OpCounter()
    with counter:
        for _ in unit.run_passes(split=split):
            counter.end_phase()
    return counter


class _OpCounter(TorchDispatchMode):
    """Adds up the work of the operators that run under it, and tracks the memory that they allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.work_by_phase: list[OpCounts] = []
        self.live_bytes_by_phase: list[int] = []
        self.peak_bytes = 0
        self._live_bytes = 0
        self._work = OpCounts(flops=0, bytes_accessed=0, operators=0)
        self._seen_storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def end_phase(self) -> None:
        """Record the work since the last phase, and the bytes allocated under this mode that are still held."""
        self.work_by_phase.append(self._work)
        self.live_bytes_by_phase.append(self._live_bytes)
        self._work = OpCounts(flops=0, bytes_accessed=0, operators=0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if PackedWeight in types:
            return NotImplemented  # it unpacks itself, and those operations come here
        result = op(*args, **(kwargs or {}))
        inputs = _list_plain_tensors((args, kwargs))
        outputs = _list_plain_tensors(result)
        if not op.is_view and op is not aten._unsafe_view.default:
            accessed = inputs + outputs
            if op.overloadpacket in _SPARSE_OPS:
                accessed = [tensor for tensor in accessed if tensor.shape != args[0].shape]
            self._work = OpCounts(
                flops=self._work.flops + count_flops(op, args, kwargs or {}, result),
                bytes_accessed=self._work.bytes_accessed + sum(tensor.nbytes for tensor in accessed),
                operators=self._work.operators + 1,
            )
        self._track_allocations(inputs, outputs)
        return result

    def _track_allocations(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Count each storage that first appears in an output as live, until it is freed."""
        for tensor in inputs:
            self._seen_storages.add(tensor.untyped_storage())
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if storage not in self._seen_storages:
                self._seen_storages.add(storage)
                self._add_live_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_live_bytes, -storage.nbytes())

    def _add_live_bytes(self, change: int) -> None:
        self._live_bytes += change
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _list_plain_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors and parameters in `tree`, without subclasses such as ghosts."""
    return [leaf for leaf in tree_leaves(tree) if type(leaf) in (Tensor, nn.Parameter)]


class _GpuMemoryMode(TorchFunctionMode):
    """Makes a CPU save what a GPU would for the backward pass.

    That is a byte per element in dropout, no attention scores, and repeated keys where flash attention can't run.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs.get("training") and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is F.scaled_dot_product_attention and len(args) == 3:
            mask = kwargs.get("attn_mask")
            if mask is not None:
                mask = mask.detach()
            kwargs = kwargs | {"dropout_p": 0.0, "attn_mask": mask}
            query, key, value = args
            if kwargs.get("enable_gqa") and not suits_flash_attention(key):
                repeats = query.shape[1] // key.shape[1]
                args = (query, repeat_kv(key, repeats), repeat_kv(value, repeats))
        return func(*args, **kwargs)
