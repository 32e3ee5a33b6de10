"""Reduce what raypipe writes to JSON values that are equal if the results are. Times and memory are left out."""

import hashlib
import json
import re

import pyarrow.parquet as pq
import torch
import yaml
from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

MEASURED_COLUMNS = {"seconds", "total_time", "forward", "backward", "update", "idle", "peak_memory"}
MEASURED_PLAN_KEYS = {"work", "memory", "idle", "step_seconds", "chart"}
MEASURED_SCALARS = re.compile("|".join([*MEASURED_COLUMNS, "per_second"]))

NUMBER = r"(?<![\w.])\d[\d,]*(?:[.:]\d+)*(?:e-?\d+)?(?:%| [KMGT]iB)?(?!\w)"
MODULE = r"\b(?:(?:transformer|model|encoder|decoder|bert)(?:\.\w+)+|lm_head|shared)(?:#\d+)?"
SCHEDULE = r"\b(?:seq|gpipe|1f1b|interleaved|zero_bubble)\b"
CHART = r"[FfBbWwRrUu.]{40,}"


def of_folder(folder, workspace):
    """A digest of each file under `folder`. Wherever a file names `workspace`, a placeholder is put."""
    digests = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not path.name.endswith(".backup.json"):
            name = path.relative_to(folder).as_posix()
            name = re.sub(r"tensorboard/checkpoints-[^/]+", "tensorboard/checkpoints-DATE", name)
            if "tfevents" in path.name:
                digests[name.removesuffix(path.name) + "EVENTS"] = of_events(path.parent)
            else:
                digests[name] = of_file(path, workspace)
    return digests


def of_file(path, workspace):
    if path.parent.name == "logs" or path.suffix == ".md":
        return "exists"
    if path.suffix == ".safetensors":
        return of_tensor_file(path)
    if path.suffix == ".parquet":
        return of_table(pq.read_table(path))
    content = path.read_bytes().replace(bytes(workspace), b"WORKSPACE")
    if path.name == "config.yaml":
        return yaml.safe_load(content)
    if path.name == "run.json":
        return masked(json.loads(content), {"format"})
    if path.name in ("config.json", "generation_config.json", "model.safetensors.index.json"):
        return json.loads(content)
    if path.name == "plan.json":
        return masked(json.loads(content), MEASURED_PLAN_KEYS)
    if path.name == "manifest.json":  # the order of a safetensors file's metadata, and so its checksum, is arbitrary
        return masked(json.loads(content), {"sha256"})
    if path.name == "trace.json":
        trace = json.loads(content)
        events = sorted(json.dumps(masked(event, {"ts", "dur"}), sort_keys=True) for event in trace["traceEvents"])
        return trace | {"traceEvents": of_bytes("".join(events).encode())}
    if path.name == "adapter_config.json":  # peft writes its sets in an arbitrary order
        config = json.loads(content)
        return {key: sorted(value) if isinstance(value, list) else value for key, value in config.items()}
    return of_bytes(content)


def of_bytes(content):
    return hashlib.sha256(content).hexdigest()[:24]


def of_tensor(tensor):
    content = tensor.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return f"{tensor.dtype} {list(tensor.shape)} {of_bytes(content)}"


def of_tensor_file(path):
    with safe_open(path, "pt") as file:
        tensors = {name: of_tensor(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        return {"metadata": file.metadata(), "tensors": tensors}


def of_table(table):
    """The type and the values of each column. JSON keeps every bit of a finite float."""
    table = table.select([name for name in table.column_names if name != "step_seconds"])  # a copy of `seconds`
    digest = {"order": table.column_names, "format": (table.schema.metadata or {}).get(b"raypipe.format", b"").decode()}
    for field in table.schema:
        digest[field.name] = {"type": str(field.type)}
        if field.name not in MEASURED_COLUMNS:
            digest[field.name]["values"] = table[field.name].to_pylist()
    return digest


def of_events(folder):
    """The scalars in the TensorBoard files of one folder, as pairs of a step and a value."""
    events = EventAccumulator(str(folder)).Reload()
    scalars = {}
    for tag in events.Tags()["scalars"]:
        if MEASURED_SCALARS.search(tag):
            scalars[tag] = [event.step for event in events.Scalars(tag)]
        else:
            scalars[tag] = [[event.step, event.value] for event in events.Scalars(tag)]
    return scalars


def of_result(result):
    """What a `raypipe.Result` holds besides its path."""
    return {
        "metrics": masked(result.metrics, MEASURED_COLUMNS),
        "steps": {"rows": len(result.steps), "types": result.steps.dtypes.astype(str).to_dict()},
        "evals": {"rows": len(result.evals), "types": result.evals.dtypes.astype(str).to_dict()},
    }


def of_printed(text):
    """The numbers and the names of modules and schedules in what a command printed, without the words around them."""
    facts = re.compile("|".join([CHART, MODULE, SCHEDULE, NUMBER]))
    rows, others = [], set()
    for line in text.splitlines():
        found = [fact.rstrip(",") for fact in facts.findall(line)]
        if re.match(r" *\d+ ", line):  # a row of a table or a chart, where the order matters
            rows.append(" ".join(found))
        else:
            others.update(found)
    lists = {" ".join(facts.findall(inside.replace(",", " "))) for inside in re.findall(r"\[(.*?)\]", text)}
    return {"rows": {str(at): row for at, row in enumerate(rows)}, "lists": sorted(lists), "others": sorted(others)}


def masked(value, keys):
    """A copy of a JSON value in which whatever stands under one of `keys` is replaced by the name of its type."""
    if isinstance(value, list):
        return [masked(item, keys) for item in value]
    if isinstance(value, dict):
        return {key: type(item).__name__ if key in keys else masked(item, keys) for key, item in value.items()}
    return value
