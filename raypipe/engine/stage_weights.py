"""The part of the model that one stage holds. Training, checkpoints and export all start from it."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from raypipe.engine.job import Workload
from raypipe.models import lora
from raypipe.models.loading import load_stage_weights
from raypipe.models.token_rows import is_token_rows
from raypipe.models.weight_specs import with_host_weights
from raypipe.partition.graph import ModelGraph
from raypipe.schedules.plan import Segment

FrozenWeights = dict[Hashable, Tensor]
"""The weights that several trials' stages on one device have in common, by their key from `find_sharable_weights`."""


def find_sharable_weights(graph: ModelGraph, host_weights: Collection[str]) -> dict[str, Hashable]:
    """Return a key for each pretrained weight that never changes. Adapters rename weights, but don't change the key."""
    keys: dict[str, Any] = {}
    for name, weight in with_host_weights(graph.weights, host_weights).items():
        is_added = lora.is_adapter(name) or is_token_rows(name)
        if not weight.trained and not is_added and name not in graph.written_weights:
            keys[name] = (lora.base_name(name), weight.shape, weight.dtype, weight.packing)
    return keys


class StageWeights:
    """The model, with the weights of one stage's segments on its device and ghosts for all others.

    Several stages may hold a copy of a tied weight or of a buffer. Exactly one of them owns it, and saves it.
    """

    def __init__(
        self,
        workload: Workload,
        segments: Sequence[Segment],
        stage: int,
        device: torch.device,
        host_weights: Collection[str] = (),
        frozen_weights: FrozenWeights | None = None,
    ) -> None:
        """Load the weights of `stage`. `segments` are those of all stages, and `host_weights` stay in host memory.

        What `frozen_weights` has is not loaded again, and what it lacks is added to it.
        """
        self.stage = stage
        self._graph = workload.graph
        self._segments = segments

        names = self._graph.parameter_names(segment for segment in segments if segment.stage == stage)
        weights = with_host_weights(self._graph.weights, host_weights)
        shared = {} if frozen_weights is None else frozen_weights
        keys = {name: key for name, key in find_sharable_weights(self._graph, host_weights).items() if name in names}
        loaded = {name: shared[key] for name, key in keys.items() if key in shared}
        model, missing = load_stage_weights(workload.model, workload.config, weights, names, device, loaded)
        for name, key in keys.items():
            if lora.base_name(name) not in missing:  # those are drawn from each run's own seed
                shared[key] = model.get_parameter(name)
        self.model = model
        self.newly_initialized = missing
        """The names of the weights that the pretrained model lacks, and that were drawn from the seed."""
        self.parameters: dict[str, Tensor] = {}
        """Every parameter that the stage holds, in the model's order. A tied one appears under its first name."""
        for name in self._graph.weights:
            if name in names:
                self.parameters[name] = model.get_parameter(name)
        self.trained = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}

    def owned_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that this stage saves. A tied weight belongs to the first stage that holds it."""
        owned = dict(self.parameters)
        for tie in self._graph.find_ties(self._segments):
            if self.stage in tie.other_stages:
                for name in tie.parameters:
                    del owned[name]
        return owned

    def buffers(self) -> dict[str, Tensor]:
        """Return the model's persistent buffers. Every stage has all of them."""
        persistent = self.model.state_dict(keep_vars=True).keys()
        return {name: buffer for name, buffer in self.model.named_buffers(remove_duplicate=False) if name in persistent}

    def owned_buffers(self) -> dict[str, Tensor]:
        """Return the buffers that this stage saves: those of its units, and on stage 0 those of no unit."""
        stage_of_module = {}
        for segment in self._segments:
            for unit in self._graph.units[segment.first : segment.end]:
                stage_of_module[unit.module] = segment.stage

        def owner(buffer_name: str) -> int:
            for module, stage in stage_of_module.items():
                if buffer_name.startswith(f"{module}."):
                    return stage
            return 0

        return {name: buffer for name, buffer in self.buffers().items() if owner(name) == self.stage}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the parameters and buffers that this stage owns. A tied weight appears under each of its names."""
        tensors = {}
        for name, parameter in self.owned_parameters().items():
            for alias in self._graph.weights[name].names:
                tensors[alias] = parameter
        return tensors | self.owned_buffers()

    def is_finite(self) -> bool:
        """Return whether the trained weights are all finite, and the buffers hold no NaN."""
        for parameter in self.trained.values():
            if not parameter.detach().sum().isfinite():  # bf16 has the range of float32
                return False
        return not any(buffer.isnan().any() for buffer in self.owned_buffers().values())  # masks may hold -inf
