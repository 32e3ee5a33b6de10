"""Writing the trained model as a Hugging Face folder, and its LoRA adapter as a peft folder.

Each stage writes its own file of the model, a tensor at a time, so no process ever holds all the weights, or a second
copy of its own. The driver adds a file for any towers.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raypipe.checkpoint.exported_tensors import ExportedStage, adapter_tensors, find_trained_tokens, tower_tensors
from raypipe.checkpoint.model_card import ModelCard
from raypipe.checkpoint.shards import load_weights
from raypipe.console.display import Display
from raypipe.engine.job import Workload
from raypipe.engine.memory import release_memory
from raypipe.engine.pipeline import Pipeline
from raypipe.engine.stage import Stage
from raypipe.engine.stage_weights import StageWeights
from raypipe.io.atomic import atomic_folder, write_json, write_text
from raypipe.io.storage import Location
from raypipe.io.tensor_files import ComputeParts, write_tensors
from raypipe.models import lora
from raypipe.models.hub import HubSource, write_generation_config
from raypipe.models.loading import CPU, ModelSource
from raypipe.models.saved_adapter import LABELS_FILE, WEIGHTS_FILE
from raypipe.models.trainable import modules_to_save
from raypipe.models.weight_specs import DTYPES
from raypipe.results.run_folder import RunFolder
from raypipe.schedules.plan import Plan, Segment

_SINGLE_FILE = "model.safetensors"


@dataclass(frozen=True)
class _RunningStages:
    """The weights that a pipeline holds now."""

    pipeline: Pipeline
    count: int

    def map(self, function: Callable[[StageWeights], Any], needs_room: bool = False) -> list[Any]:
        """Call `function` on the weights of every stage of the first replica.

        One that `needs_room`, as merging does, gets the memory that activations take in training.
        """
        run = self.pipeline.run_on_idle_stages if needs_room else self.pipeline.run_on_stages
        return run(partial(_call_on_first_replica, function=function, needs_room=needs_room))[: self.count]


def _call_on_first_replica(stage: Stage, function: Callable[[StageWeights], Any], needs_room: bool) -> Any:
    if stage.replica != 0:
        return None
    if needs_room:
        release_memory(stage.device)
    return function(stage.weights)


@dataclass(frozen=True)
class _SavedStages:
    """The weights in a checkpoint. One stage at a time is loaded, into this process and on the CPU."""

    workload: Workload
    segments: Sequence[Segment]
    checkpoint: Location
    display: Display

    @property
    def count(self) -> int:
        return 1 + max(segment.stage for segment in self.segments)

    def map(self, function: Callable[[StageWeights], Any], needs_room: bool = False) -> list[Any]:
        """Call `function` on the weights of every stage. There are no activations here, so it always has room."""
        results = []
        for stage in range(self.count):
            self.display.start_phase(f"Exporting stage {stage}")
            weights = StageWeights(self.workload, self.segments, stage, CPU)
            load_weights(weights, self.checkpoint)
            results.append(function(weights))
            del weights
            gc.collect()  # to make room for the next stage
        return results


@dataclass(frozen=True)
class Exporter:
    """Writes a workload's trained weights, with the files that `from_pretrained` needs beside them."""

    workload: Workload
    skeleton: Any
    """The model without its weights, from which the configs are written."""
    processor: Any | None
    """The tokenizer or the image processor."""
    class_names: list[str] | None
    """The names of the classes, if the task has any."""
    card: ModelCard | None = None

    def export_pipeline(self, pipeline: Pipeline, plan: Plan, folder: RunFolder) -> None:
        """Write model/ of a run folder, and with LoRA adapter/ too, from the weights that the stages hold."""
        stages = _RunningStages(pipeline, plan.stages)
        if self.workload.config.lora is not None:
            self._write_adapter(stages, folder.adapter)
        self._write_model_or_adapter(stages, folder.model)

    def export_checkpoint(self, checkpoint: Location, destination: Location, display: Display) -> None:
        """Write what model/ would hold at a checkpoint. This needs no GPU, and memory for one stage's weights."""
        config = self.workload.config
        graph = self.workload.graph
        segments = graph.build_segments(graph.find_cuts(config.cuts or []), config.placement or [0])
        self._write_model_or_adapter(_SavedStages(self.workload, segments, checkpoint, display), destination)

    def _write_model_or_adapter(self, stages: _RunningStages | _SavedStages, folder: Location) -> None:
        lora_config = self.workload.config.lora
        if lora_config is None or lora_config.merge:
            self._write_model(stages, folder)
        else:
            self._write_adapter(stages, folder)

    def _write_model(self, stages: _RunningStages | _SavedStages, folder: Location) -> None:
        source = self.workload.model
        dtype = self._find_model_dtype()
        unloaded: dict[str, Tensor] = {}
        if isinstance(source, HubSource) and (source.towers or source.image_towers):
            unloaded = tower_tensors(source, self.skeleton, dtype)
        file_count = stages.count + 1 if source.towers or unloaded else stages.count
        with atomic_folder(folder) as (shared_folder, local_folder):
            write = partial(_write_stage_file, source=source, dtype=dtype, folder=shared_folder, file_count=file_count)
            files = stages.map(write, needs_room=True)
            if unloaded:
                files.append(_write_model_file(unloaded, local_folder, stages.count, file_count))
            if file_count > 1:
                _write_index(local_folder, files)
            source.write_configs(self.skeleton, local_folder, dtype or torch.float32)
            self._write_card(local_folder, is_adapter=False)
            self.write_processor(local_folder)

    def _find_model_dtype(self) -> torch.dtype | None:
        """Return the dtype of the exported model, or None if each weight keeps its own."""
        config = self.workload.config
        if config.export_precision is not None:
            return DTYPES[config.export_precision]
        is_quantized = any(weight.is_quantized for weight in self.workload.graph.weights.values())
        return torch.bfloat16 if is_quantized or config.weight_precision == "bf16" else None

    def _write_adapter(self, stages: _RunningStages | _SavedStages, folder: Location) -> None:
        """An adapter is one small file, so the driver puts it together."""
        config = self.workload.config
        source = self.workload.model
        full_modules = modules_to_save(self.skeleton, config, source.find_head_modules(self.skeleton), source)
        trained_tokens = find_trained_tokens(self.skeleton)
        gather = partial(adapter_tensors, source=source, full_modules=full_modules, token_layers=set(trained_tokens))
        tensors: dict[str, Tensor] = {}
        for stage_tensors in stages.map(gather):
            tensors |= stage_tensors
        with atomic_folder(folder) as (_, local_folder):
            write_tensors(tensors, local_folder / WEIGHTS_FILE)
            lora.write_adapter_config(
                self.skeleton,
                local_folder,
                self._base_model,
                self.workload.task.peft_type,
                full_modules,
                trained_tokens,
            )
            if isinstance(source, HubSource):
                write_generation_config(self.skeleton, local_folder)
            if self.class_names:  # an adapter's own config has no place for them
                write_json(local_folder / LABELS_FILE, self.class_names)
            self._write_card(local_folder, is_adapter=True)
            self.write_processor(local_folder)

    @property
    def _base_model(self) -> str:
        adapter = self.workload.model.adapter
        return self.workload.config.model if adapter is None else adapter.base_model

    def _write_card(self, folder: Path, is_adapter: bool) -> None:
        if self.card is not None:
            write_text(folder / "README.md", self.card.render(self._base_model, is_adapter))

    def write_processor(self, folder: Path) -> None:
        """Write the tokenizer or the image processor as the run has left it, and the files of any other processor."""
        if self.processor is not None:
            self.processor.save_pretrained(folder)
        if isinstance(self.workload.model, HubSource):
            self.workload.model.write_processor_files(self.processor, folder)


class _ModelFile(NamedTuple):
    """One file of the exported model's weights."""

    name: str
    tensor_bytes: dict[str, int]


def _write_stage_file(
    weights: StageWeights, source: ModelSource, dtype: torch.dtype | None, folder: Location, file_count: int
) -> _ModelFile:
    stage = ExportedStage(weights, source, dtype)
    return _write_model_file(stage.layout, folder, weights.stage, file_count, stage.compute_parts)


def _write_model_file(
    tensors: dict[str, Tensor],
    folder: Location,
    index: int,
    file_count: int,
    compute: ComputeParts | None = None,
) -> _ModelFile:
    name = _SINGLE_FILE
    if file_count > 1:
        name = f"model-{index + 1:05d}-of-{file_count:05d}.safetensors"
    if tensors:  # a stage that holds only a copy of a tied weight has nothing to write
        write_tensors(tensors, folder / name, compute)
    return _ModelFile(name, {key: tensor.nbytes for key, tensor in tensors.items()})


def _write_index(folder: Path, files: list[_ModelFile]) -> None:
    weight_map = {}
    total_size = 0
    for file in files:
        for key, size in file.tensor_bytes.items():
            weight_map[key] = file.name
            total_size += size
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(folder / f"{_SINGLE_FILE}.index.json", index)
