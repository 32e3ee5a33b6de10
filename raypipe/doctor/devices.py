"""Checking each stage's device and software."""

import platform
import socket
import subprocess
from importlib.metadata import version
from typing import NamedTuple

import psutil
import torch

from raypipe.doctor.bug_report import list_variables
from raypipe.doctor.findings import Findings, Verdict
from raypipe.engine.devices import describe_device
from raypipe.engine.pipeline import Pipeline
from raypipe.messages import first_line, plural
from raypipe.planner.describe import format_bytes
from raypipe.version import VERSION

_NVIDIA_SMI_SECONDS = 20
_MIN_DRIVER_BY_CUDA = {12: 525, 13: 580}
_LOW_FREE_SHARE = 0.8
_PRODUCT_SIZE = 64


class DeviceFacts(NamedTuple):
    """What a stage finds out about its device and its node."""

    host: str
    name: str
    libraries: dict[str, str]
    """The versions of the libraries that must be the same on all nodes."""
    cuda: str | None
    """The version of CUDA that torch was built with."""
    gpu_drivers: list[str]
    """The driver's version, once for each GPU that nvidia-smi finds on the node."""
    free_bytes: int
    total_bytes: int
    has_bf16: bool
    product_problem: str | None
    """What went wrong with a matrix product on the device, if anything did."""
    variables: dict[str, str]


def list_libraries() -> dict[str, str]:
    """Return the versions of Python, of raypipe and of the libraries that it rests on."""
    libraries = {"raypipe": VERSION, "Python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("transformers", "peft", "ray"):
        libraries[name] = version(name)
    return libraries


def check_devices(pipeline: Pipeline, device_type: str, expects_gpus: bool, findings: Findings) -> None:
    """Add a finding for each stage's device. With `expects_gpus`, a GPU that Ray does not offer is a failure."""
    node_numbers: dict[str, int] = {}
    has_several_nodes = len({info.node for info in pipeline.devices}) > 1
    for worker, info in enumerate(pipeline.devices):
        facts = pipeline.on_device(worker, _gather_facts)
        is_new_node = info.node not in node_numbers
        node_number = node_numbers.setdefault(info.node, len(node_numbers))
        if has_several_nodes:  # containers may all have one host name
            facts = facts._replace(host=f"node {node_number} ({facts.host})")
        findings.details.append(f"Stage {worker}: {facts.libraries}, environment {facts.variables}")
        _check_device(f"Stage {worker} on {facts.host}", facts, device_type, findings)
        if not is_new_node:
            continue
        _check_libraries(facts, findings)
        if device_type == "cuda" and not facts.gpu_drivers:
            findings.add(Verdict.NOT_CHECKED, f"The driver's version on {facts.host}: nvidia-smi does not run there.")
        if device_type == "cpu" and expects_gpus and facts.gpu_drivers:
            problem = f"{facts.host} has {plural(len(facts.gpu_drivers), 'GPU')}, which a run would not use."
            findings.add(Verdict.FAILED, problem, _explain_unusable_gpus(facts.cuda, facts.gpu_drivers[0]))


def explain_missing_gpus() -> str:
    """Return why torch finds no GPU on this machine."""
    drivers = _find_gpu_drivers()
    if not drivers:
        return "nvidia-smi finds none on this machine, or there is no driver."
    return _explain_unusable_gpus(torch.version.cuda, drivers[0])


def _check_device(subject: str, facts: DeviceFacts, device_type: str, findings: Findings) -> None:
    parts = [facts.name]
    if device_type == "cuda":
        parts.append(f"CUDA {facts.cuda or 'unknown'}")
        parts.append(f"driver {facts.gpu_drivers[0] if facts.gpu_drivers else 'unknown'}")
    parts.append("bf16" if facts.has_bf16 else "no bf16 instructions")
    parts.append(f"{format_bytes(facts.free_bytes)} of {format_bytes(facts.total_bytes)} free")
    text = f"{subject}: {', '.join(parts)}."

    if facts.product_problem is not None:
        problem = f"{text} A matrix product {facts.product_problem}."
        findings.add(Verdict.FAILED, problem, advise_on_device_error(facts.product_problem))
    elif device_type == "cuda" and facts.free_bytes < _LOW_FREE_SHARE * facts.total_bytes:
        advice = "Other programs hold part of this GPU, and a plan gets only the rest. nvidia-smi lists them."
        findings.add(Verdict.WARNING, text, advice)
    else:
        findings.add(Verdict.OK, text)


def advise_on_device_error(message: str) -> str:
    """Return the likely cause of an error of a device, and what to try."""
    if "no kernel image" in message:
        return "This build of torch has no kernels for this GPU. Install a build for an older or a newer CUDA."
    if "out of memory" in message or "out of GPU memory" in message:
        return "Other programs fill the device. End them, or choose other GPUs with CUDA_VISIBLE_DEVICES."
    return (
        "The device, its driver or this build of torch may be at fault. Look for Xid errors in dmesg, and try the "
        "other GPUs with CUDA_VISIBLE_DEVICES, or device=cpu."
    )


def _check_libraries(facts: DeviceFacts, findings: Findings) -> None:
    for name, own_version in list_libraries().items():
        node_version = facts.libraries[name]
        if node_version.partition("+")[0] != own_version.partition("+")[0]:  # the head may have torch's CPU build
            problem = f"{facts.host} has {name} {node_version}, but this command runs on {own_version}."
            findings.add(Verdict.WARNING, problem, "Install the same version on every node.")


def _explain_unusable_gpus(cuda: str | None, driver: str) -> str:
    if cuda is None:
        return "Its torch is a CPU build. Install a CUDA build, or set device=cpu."
    min_driver = _MIN_DRIVER_BY_CUDA.get(int(cuda.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) < min_driver:
        return (
            f"Its torch is built for CUDA {cuda}, which needs driver {min_driver} or newer, and it has {driver}. "
            "Update the driver, or install torch for an older CUDA."
        )
    return "CUDA_VISIBLE_DEVICES may hide them, or Ray was started with --num-gpus=0. Undo that, or set device=cpu."


def _gather_facts(device: torch.device) -> DeviceFacts:
    """This runs on a stage."""
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        memory = psutil.virtual_memory()
        free_bytes, total_bytes = memory.available, memory.total
        has_bf16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return DeviceFacts(
        host=socket.gethostname(),
        name=describe_device(device),
        libraries=list_libraries(),
        cuda=torch.version.cuda,
        gpu_drivers=_find_gpu_drivers(),
        free_bytes=free_bytes,
        total_bytes=total_bytes,
        has_bf16=has_bf16,
        product_problem=_find_product_problem(device),
        variables=list_variables(),
    )


def _find_gpu_drivers() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=_NVIDIA_SMI_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [line for line in output.splitlines() if line[:1].isdigit()]


def _find_product_problem(device: torch.device) -> str | None:
    """Multiply small whole numbers, whose product is exact in floating point."""
    factor = torch.arange(_PRODUCT_SIZE**2).remainder(7).view(_PRODUCT_SIZE, _PRODUCT_SIZE)
    try:
        on_device = factor.to(device, torch.float32)
        product = (on_device @ on_device).cpu()
    except RuntimeError as error:
        return f"failed: {first_line(error)}"
    if not product.equal((factor @ factor).float()):
        return "gave a wrong result"
    return None
