"""A stage's side of a checkpoint: writing its file, and reading its tensors back. These functions run on the stages.

A weight is stored as `NAME`, and its optimizer state as `NAME:KEY`. Nothing is keyed by stage, so any plan can read
what any other wrote. Frozen weights are left out: a resumed run reads them from the pretrained model again.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from raypipe.checkpoint.store import CheckpointStore, list_shards, shard_name
from raypipe.checkpoint.writer import available_host_memory, start_writing
from raypipe.engine.stage import Stage
from raypipe.engine.stage_weights import StageWeights
from raypipe.errors import RunError
from raypipe.io.storage import Location
from raypipe.io.tensor_files import TensorFile, WrittenFile


def start_shard_write(stage: Stage, folder: Location, in_background: bool) -> None:
    """Start to write the stage's file. Once this returns, training may go on. Only the first replica writes."""
    if stage.replica != 0:
        return
    tensors = stage.weights.owned_buffers()
    if stage.index == 0 and stage.loss_scaler is not None:
        tensors |= stage.loss_scaler.state_dict()
    optimizer_state = stage.updater.get_parameter_states()
    for name, parameter in stage.weights.owned_parameters().items():
        if name in stage.weights.trained:
            tensors[name] = parameter
            for key, state in optimizer_state[name].items():
                tensors[f"{name}:{key}"] = state

    max_copy_bytes = _memory_for_copy(stage) if in_background else 0
    stage.pending_write = start_writing(tensors, folder / shard_name(stage.index), max_copy_bytes)


def poll_shard(stage: Stage) -> list[WrittenFile] | None:
    """Return the files that the stage has written, or None while it is still writing. Raise what the write raised."""
    if stage.pending_write is None:
        return []
    if not stage.pending_write.done():
        return None
    return [stage.pending_write.result()]


def find_corrupt_shards(stage: Stage, store: CheckpointStore, step: int) -> list[str]:
    """Verify this worker's share of a checkpoint's files, and return those that fail their checksums."""
    return store.corrupt_files(step, stage.worker, stage.plan.workers)


def restore_stage(stage: Stage, folder: Location) -> None:
    """Load the trained weights, the buffers and the optimizer state from a checkpoint, one tensor at a time."""
    tensors = stage.weights.trained | stage.weights.buffers()
    if stage.loss_scaler is not None:
        tensors |= stage.loss_scaler.state_dict()

    missing = set(tensors)
    for file in _open_shards(folder):
        state_keys = _state_keys_by_weight(file)
        for name in sorted(missing & state_keys.keys()):
            tensors[name].detach().copy_(file.read(name))
            state: dict[str, Tensor] = {key: file.read(f"{name}:{key}") for key in state_keys[name]}
            if state:
                stage.updater.load_parameter_state(name, state)
            missing.remove(name)
    if missing:
        raise RunError(f"{folder} has no weight {min(missing)}, so it belongs to another model. Choose another out.")


def load_weights(weights: StageWeights, folder: Location) -> None:
    """Load only the weights and buffers of a checkpoint. Those that it lacks were frozen, and are loaded already."""
    tensors = weights.parameters | weights.buffers()
    for file in _open_shards(folder):
        for name in file.names:
            if name in tensors:
                tensors[name].detach().copy_(file.read(name))


def load_stage_for_evaluation(stage: Stage, folder: Location) -> None:
    """Give a running stage the weights of a checkpoint, without its optimizer state."""
    load_weights(stage.weights, folder)


def _open_shards(folder: Location) -> Iterator[TensorFile]:
    for name in list_shards(folder):
        with (folder / name).open("rb") as file:
            yield TensorFile(file)


def _state_keys_by_weight(file: TensorFile) -> dict[str, list[str]]:
    """Return, for every weight in the file, the keys of its optimizer state."""
    state_keys: dict[str, list[str]] = defaultdict(list)
    for stored_name in file.names:
        name, _, key = stored_name.partition(":")
        keys = state_keys[name]
        if key:
            keys.append(key)
    return state_keys


def _memory_for_copy(stage: Stage) -> float:
    """Return the bytes of host memory that a copy of the stage's tensors may take."""
    # All stages may share one host, and half of what is available stays free.
    available = available_host_memory() / 2 / stage.plan.stages
    memory = stage.job.config.memory
    if memory is None or stage.device.type != "cpu" or not stage.plan.forecast:
        return available
    cap = memory[stage.index] if isinstance(memory, list) else memory
    return min(available, cap - stage.plan.forecast[stage.index].memory)
