"""Deciding whether a run may pack its examples without being asked to.

It may where that changes nothing but the rounding, and where attention then does no work between examples.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.config import Config
from raypipe.data.batching import BatchShape
from raypipe.data.examples import ExampleTable
from raypipe.engine.job import Workload
from raypipe.engine.passes import forward_context
from raypipe.io.cache import cached_json
from raypipe.messages import first_line
from raypipe.models.hub import HubSource
from raypipe.models.loading import CPU, load_skeleton
from raypipe.models.packed_attention import MAX_SHARED_LENGTH, PackedMask
from raypipe.ops.randomness import isolated_rng, python_rng_state
from raypipe.partition.graph import ModelGraph
from raypipe.partition.output_specs import leaves
from raypipe.partition.units import UnitCall, UnitDispatcher, is_block_name
from raypipe.preflight.dummy_weights import is_close, load_dummy_model, make_dummy_weight_pool
from raypipe.tasks.base import CollateOptions, MicroBatch
from raypipe.tasks.builtin.causal_lm import CausalLMTask
from raypipe.version import VERSION

MIN_MEAN_LENGTH = MAX_SHARED_LENGTH // 2
"""Shorter examples would share the pieces of a row, and so need masks, which padded rows do without."""
_NEARLY_FULL = 0.99
"""Examples whose mean length is this share of the longest, such as blocks of running text, have next to no padding."""
TOLERANCE = 2e-5
_NARROWED_SIZES = ("intermediate_size", "moe_intermediate_size", "vocab_size")
_NARROW_SIZE = 256
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
_GROUPING_KEYS = ("output_router_logits", "capacity", "attn_temperature_tuning")
"""Parts of the config keys for a router loss, for experts that drop tokens, and for a scale by the place in a row."""
_DROPOUT = "packing would change what dropout draws; data.pack=true asks for it all the same"


def choose_packed_width(workload: Workload, skeleton: Any, say: Callable[[str], None]) -> int | None:
    """Return the most tokens in a row if the training examples are to be packed unasked, or else None.

    `say` is told why not, if they would have gained from it.
    """
    config = workload.config
    source = workload.model
    examples = workload.train
    if type(workload.task) is not CausalLMTask or not isinstance(source, HubSource):
        return None
    if config.data.pack or not config.data.auto_pack or config.batch == 1:
        return None
    if not examples.is_ragged or examples.lengths.mean() < MIN_MEAN_LENGTH:
        return None
    obstacle = _find_obstacle(workload, skeleton)
    if obstacle:
        if examples.lengths.mean() < _NEARLY_FULL * examples.max_length:
            say(f"The examples are padded and not packed, since {obstacle}.")
        return None
    return max(source.usable_positions(skeleton) or examples.max_length * config.batch, examples.max_length)


def _find_obstacle(workload: Any, skeleton: Any) -> str | None:
    """Return why packing could change the result of a `causal_lm` run, or None."""
    config = workload.config
    source = workload.model
    if (workload.train.token_counts < workload.train.lengths).any():
        return "they have padding of their own"
    if workload.task.why_unpackable() or depends_on_grouping(source.config.get_text_config(), skeleton):
        return "the model's results depend on which of them share a row or a micro-batch"
    try:
        key = ("packing trial", VERSION, source.identity)
        obstacle: str = cached_json(key, partial(_try_packing, workload, skeleton))
    except Exception as error:
        return f"a trial of packing them failed ({first_line(error):.100})"
    if not obstacle and config.lora is not None and config.lora.dropout:
        return _DROPOUT
    return obstacle or None


def depends_on_grouping(text_config: Any, skeleton: nn.Module) -> bool:
    """Return whether results depend on which examples share a micro-batch, in a way that short ones would not show."""
    if any(part in key and value for key, value in text_config.to_dict().items() for part in _GROUPING_KEYS):
        return True
    rope_types = leaves([getattr(module, "rope_type", "") for module in skeleton.modules()])
    return any(kind in str(rope_type) for rope_type in rope_types for kind in _LENGTH_DEPENDENT_ROPE)


@torch.no_grad()
def _try_packing(workload: Workload, skeleton: nn.Module) -> str:
    """Return "" if packed examples get the logits that each gets alone, with no mask built and nothing drawn.

    Otherwise return the obstacle. The model is first made small, so this takes about a second for any size.
    """
    masks: list[PackedMask] = []

    def watch_masks(call: UnitCall) -> Any:
        masks.extend(leaf for leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, PackedMask))
        return call.run()

    def compute_logits(micro_batch: MicroBatch) -> Tensor:
        with forward_context(micro_batch, CPU, torch.float32) as copied, dispatcher.handled_by(watch_masks):
            logits: Tensor = dispatcher.call_model(copied.inputs)["logits"][0]
        return logits

    with isolated_rng():
        small = shrink(workload.config, workload.task, workload.graph, skeleton)
        task: Any = small.task
        dispatcher = UnitDispatcher(load_dummy_model(small, make_dummy_weight_pool(small), set(small.graph.weights)))
        long = task.dummy_sequences(BatchShape(1, MAX_SHARED_LENGTH, 1), padded=False)[-1]
        short = task.dummy_sequences(BatchShape(2, 9, 1), padded=False)[-1]
        torch_state, python_state = torch.get_rng_state(), python_rng_state()
        alone = [compute_logits(task.collate_padded([sequence], labelled=False)) for sequence in (long, short)]
        if not torch.equal(torch_state, torch.get_rng_state()) or python_state != python_rng_state():
            return _DROPOUT
        packed = compute_logits(task.collate_packed([[long, short]], CollateOptions()))

    if not all(map(partial(is_close, tolerance=TOLERANCE), packed.split([len(alone[0]), len(alone[1])]), alone)):
        return "this model would let them affect each other"
    if not masks or any(mask.whole is not None for mask in masks):
        return "this model's attention would need a mask of all pairs of tokens"
    return ""


def shrink(config: Config, task: Any, graph: ModelGraph, skeleton: nn.Module) -> Workload:
    """Return a workload with no examples, no adapters, a small vocabulary, narrow MLPs, and each kind of block."""
    source = task.model
    model_config = copy.deepcopy(source.config)
    text_config = model_config.get_text_config()
    for key in _NARROWED_SIZES:
        if isinstance(vars(text_config).get(key), int):
            setattr(text_config, key, min(getattr(text_config, key), _NARROW_SIZE))
    text_config.pad_token_id = None

    kinds = list(_describe_blocks(graph, skeleton, getattr(text_config, "layer_types", None)))
    if len(kinds) == getattr(text_config, "num_hidden_layers", None):
        count = max(map(kinds.index, kinds)) + 1
        for key, value in vars(text_config).items():
            if isinstance(value, list) and len(value) == len(kinds):
                vars(text_config)[key] = value[:count]
        text_config.num_hidden_layers = count

    source = replace(
        source, config=model_config, weightless=True, quantization=None, growth=None, trained_tokens={}, adapter=None
    )
    config = config.with_changes(lora=None, freeze=[], frozen_precision="fp32", weight_precision="fp32")
    task = copy.copy(task)
    task.model = source
    graph = replace(graph, weights=load_skeleton(source, config)[1])
    return Workload(config, source, graph, task, ExampleTable.empty(), evals={})


def _describe_blocks(graph: ModelGraph, skeleton: nn.Module, layer_types: list[str] | None) -> Iterator[Any]:
    """Yield a value for each block that is the same for blocks of one kind."""
    names = dict.fromkeys(unit.module for unit in graph.units if is_block_name(unit.module))
    for index, name in enumerate(names):
        classes = [type(module) for module in skeleton.get_submodule(name).modules()]
        yield classes, layer_types[index] if layer_types else None
