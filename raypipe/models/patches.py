"""Every change that raypipe makes to a model, in order. Up to rounding, its results stay those of its own code.

While the model is loaded (loading.py):

1. The vocabulary grows, if tokens were added.
2. LoRA adapters are added, and weights are frozen. A frozen layer gains a parameter for the rows of added tokens.
3. Each parameter that this stage does not hold becomes a ghost, as do the towers for images and sound.
4. Each frozen weight that is quantized, or stays in host memory, becomes a `PackedWeight`.

Then `patch_model` applies `PATCHES`, each of which changes the `forward` of some modules for good.

One more override is temporary. While a halved block runs, `partition.units.intercept_child` wraps the child that ends
the block's first half, on top of any patch, and takes itself out again.

Every override goes through `partition.units.set_forward`.

A few functions of transformers are also replaced, during each forward pass (overrides.py).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn
from transformers.activations import NewGELUActivation

from raypipe.models import fusion, lora, token_rows
from raypipe.models.narrow_activations import narrow_outputs
from raypipe.models.narrow_experts import keep_experts_packed
from raypipe.models.overrides import get_on_host
from raypipe.models.weight_specs import has_narrow_weights
from raypipe.ops.layers import embedding_forward, is_linear, linear_forward
from raypipe.ops.lazy_logits import lazy_head_forward
from raypipe.ops.weight_grads import WeightGradQueue
from raypipe.partition.graph import ModelGraph
from raypipe.partition.units import UnitDispatcher, set_forward


class PatchedModel(NamedTuple):
    """The two objects through which a stage controls a patched model."""

    dispatcher: UnitDispatcher
    """Hands the model's unit calls to a segment."""
    grad_queue: WeightGradQueue
    """Holds the weight gradients of the linear and embedding layers until they are added."""


@dataclass
class PatchContext:
    """What the patches of one model share."""

    graph: ModelGraph
    lazy_logits: bool
    """Whether the task's loss accepts `LazyLogits`."""
    grad_queue: WeightGradQueue
    dispatcher: UnitDispatcher | None = None
    """The dispatcher, once `dispatch_units` has made it."""


def look_up_trained_rows(model: nn.Module, context: PatchContext) -> None:
    """Make each frozen embedding take the added tokens from its trained rows."""
    token_rows.use_rows_in_embeddings(model)


def accumulate_grads_in_place(model: nn.Module, context: PatchContext) -> None:
    """Make every plain linear and embedding layer add its weight gradient to `.grad` through the gradient queue."""
    for module in model.modules():
        if is_linear(module):
            set_forward(module, partial(linear_forward, context.grad_queue, module, module.forward))
        elif isinstance(module, nn.Embedding):
            set_forward(module, partial(embedding_forward, context.grad_queue, get_on_host, module.forward))
    for weight in model.parameters():
        context.grad_queue.keep_order(weight)


def make_logits_lazy(model: Any, context: PatchContext) -> None:
    """Make the vocabulary projection return `LazyLogits`, if it is a plain linear layer in the last unit alone."""
    if not context.lazy_logits:
        return
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return
    units = context.graph.units
    units_with_head = [unit for unit in units if head in model.get_submodule(unit.module).modules()]
    if units_with_head == [units[-1]]:
        set_forward(head, partial(lazy_head_forward, context.grad_queue, head))


def project_on_trained_rows(model: nn.Module, context: PatchContext) -> None:
    """Make a frozen vocabulary projection take the added tokens' logits from its trained rows."""
    token_rows.use_rows_in_heads(model)


def fuse_layers(model: nn.Module, context: PatchContext) -> None:
    """Compute adapted layers, RMSNorm, rotary embeddings and GPT-2's GELU with fewer kernels."""
    fusion.fuse_adapters(model, context.grad_queue)
    fusion.fuse_norms(model, has_narrow_weights(context.graph.weights))
    fusion.fuse_rotary_embeddings(model)
    for module in model.modules():
        if type(module) is NewGELUActivation:
            set_forward(module, partial(F.gelu, approximate="tanh"))


def lighten_adapters(model: nn.Module, context: PatchContext) -> None:
    """Keep peft from copying each adapter's input to float32, and from building packed experts in full."""
    lora.skip_input_casts(model)
    if has_narrow_weights(context.graph.weights):
        keep_experts_packed(model)


def keep_activations_narrow(model: nn.Module, context: PatchContext) -> None:
    """If some weights have 16 bits or fewer, make what passes between blocks have the dtype of the arithmetic."""
    if has_narrow_weights(context.graph.weights):
        narrow_outputs(model, context.graph)


def dispatch_units(model: nn.Module, context: PatchContext) -> None:
    """Wrap the `forward` of every unit, so that a segment can skip it, run it or stop after it."""
    context.dispatcher = UnitDispatcher(model)


PATCHES: tuple[Callable[[nn.Module, PatchContext], None], ...] = (
    look_up_trained_rows,
    accumulate_grads_in_place,
    make_logits_lazy,
    project_on_trained_rows,
    fuse_layers,
    lighten_adapters,
    keep_activations_narrow,
    dispatch_units,
)
"""The patches, in the order in which they are applied. Where two override the same module, the later one runs first.

- `look_up_trained_rows` is first, so that both of its lookups pass through `accumulate_grads_in_place`.
- `make_logits_lazy` follows `accumulate_grads_in_place`, because the vocabulary projection is a linear layer too. In
  the other order it would compute all its logits at once.
- `project_on_trained_rows` follows both, since neither calls the `forward` that it replaces.
- `fuse_layers` follows the patches of linear layers, so that it can leave out one that has trained rows.
- `lighten_adapters` touches no module that another patch does.
- `keep_activations_narrow` follows the patches of norms, and of embeddings, whose trained rows are in float32.
- `dispatch_units` is last, because the other patches don't always call the `forward` that they replace. A unit that
  is a linear layer would otherwise run without its segment ever seeing the call.
"""


def patch_model(model: nn.Module, graph: ModelGraph, lazy_logits: bool) -> PatchedModel:
    """Apply `PATCHES` to a loaded model, in place. `lazy_logits` says whether the task's loss accepts `LazyLogits`."""
    context = PatchContext(graph, lazy_logits, WeightGradQueue())
    for patch in PATCHES:
        patch(model, context)
    assert context.dispatcher is not None
    return PatchedModel(context.dispatcher, context.grad_queue)
