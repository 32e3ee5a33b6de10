"""Settings with which a run that does not fit in memory would. Each is planned before it is offered."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from raypipe.config import Config, ResolvedConfig
from raypipe.engine.job import Job
from raypipe.errors import ConfigError
from raypipe.messages import format_setting
from raypipe.models.hub import HubSource
from raypipe.models.loading import load_skeleton
from raypipe.models.weight_specs import widen_unusual_weights
from raypipe.planner.choose import can_fit
from raypipe.planner.costs import count_weight_bytes
from raypipe.planner.hardware import DescribedHardware, Hardware
from raypipe.trainer.preparation import trace_and_check_model

Settings = dict[str, Any]
"""Overrides by their dotted keys, as a user would type them."""

_MIN_LENGTH = 128
_MAX_STAGES = 256
_FROZEN_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "int8": 8, "nf4": 4}
_LEAN_ALGORITHMS = ("sync", "1f1b", "seq")
_LAYOUT_KEYS = ("cuts", "placement", "segments", "recompute", "schedule", "agg", "offload_embedding")
_STAGE_COUNT_KEYS = ("cuts", "placement", "segments")


class Remedy(NamedTuple):
    """One way to make a run fit."""

    settings: Settings
    summary: str
    """What it does, in a few words."""

    @property
    def overrides(self) -> str:
        """The settings as they are typed after a command."""
        return " ".join(f"{key}={format_setting(value)}" for key, value in self.settings.items())


class RemedySearch:
    """Tries changes to a job that does not fit on `hardware`. Any further stage is taken to be like the smallest."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        self._job = job
        self._hardware = hardware
        self._is_training = bool(job.graph.units_needing_grad)
        self._variants = {_make_weights_key(job.config): job}
        """The job with its weights as other settings have them held, by those settings."""

    def find_remedies(self) -> list[Remedy]:
        """Return the mildest change of each kind that fits, or if there is none, a combination of them."""
        base = self._free_the_planner()
        if base and self.fits(base):
            return [Remedy(base, "leaves the plan to the planner")]

        remedies = []
        stages = self.find_fewest_stages(base)
        if stages is not None:
            remedies.append(Remedy(stages, "more devices like these"))
        candidates = list(self._list_methods())
        for group in candidates:
            remedy = next((remedy for remedy in group if self.fits(base | remedy.settings)), None)
            if remedy is not None:
                remedies.append(remedy._replace(settings=base | remedy.settings))
        length = self._find_longest_rows(base)
        if length is not None:
            remedies.append(Remedy(length, "cuts longer rows short"))
        if len(remedies) > int(stages is not None):
            return remedies

        # Nothing else helps by itself, so the smallest weights are tried on more devices, and with shorter rows.
        leanest = candidates[-1][-1] if candidates else Remedy({}, "")
        combined = self.find_fewest_stages(base | leanest.settings) if leanest.settings else None
        if combined is not None and (stages is None or combined["stages"] < stages["stages"]):
            remedies.append(Remedy(combined, f"{leanest.summary}, on more devices"))
        combined = self._find_longest_rows(base | leanest.settings) if leanest.settings else None
        if combined is not None:
            remedies.append(Remedy(combined, f"{leanest.summary}, on shorter rows"))
        return remedies

    def fits(self, settings: Settings) -> bool:
        """Return whether the job is predicted to fit with these changes."""
        try:
            job = self._change_job(settings)
            hardware = DescribedHardware.like(job, self._hardware)
            return can_fit(job, hardware, settings.get("data.max_length"))
        except ConfigError:  # such as a model that can't take adapters, or be cut that often
            return False

    def find_fewest_stages(self, settings: Settings, max_stages: int = _MAX_STAGES) -> Settings | None:
        """Return `settings` with the smallest larger number of stages on which the job fits, or None."""
        config = self._job.config
        if config.device == "cpu" and config.memory is None:  # the stages share one machine's memory
            return None
        settings = settings | {key: "auto" for key in _STAGE_COUNT_KEYS if config.get(key) is not None}
        if isinstance(config.memory, list):
            settings["memory"] = min(config.memory)
        if isinstance(config.hardware.tflops, list):
            settings["hardware.tflops"] = min(config.hardware.tflops)

        try:
            job = self._change_job(settings)
        except ConfigError:
            return None
        weight_bytes = sum(sum(count_weight_bytes(job, weight)) for weight in job.graph.weights.values())
        max_stages = min(max_stages, len(job.graph.cut_points) + 1)
        too_few = max(config.stages, weight_bytes // min(self._hardware.memory) - 1)
        step = 1
        while not self.fits(settings | {"stages": min(too_few + step, max_stages)}):
            too_few += step
            step *= 2
            if too_few >= max_stages:
                return None
        enough = min(too_few + step, max_stages)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if self.fits(settings | {"stages": middle}):
                enough = middle
            else:
                too_few = middle
        return settings | {"stages": enough}

    def _free_the_planner(self) -> Settings:
        """Return the settings that take back each choice of the user's that may cost memory, and not the result."""
        config = self._job.config
        if not self._is_training:  # an evaluation makes these choices itself
            return {}
        settings: Settings = {key: "auto" for key in _LAYOUT_KEYS if config.get(key) is not None}
        if not config.is_asynchronous and config.alg not in _LEAN_ALGORITHMS:
            settings["alg"] = "sync"
        return settings

    def _list_methods(self) -> Iterator[list[Remedy]]:
        """Yield groups of ways to train in less memory, each from the mildest to the smallest."""
        config = self._job.config
        if config.is_asynchronous:
            yield [Remedy({"alg": "sync"}, "trains synchronously, with no copies of the weights")]
        arithmetic: Settings = {}
        if config.precision == "fp32":
            arithmetic = {"precision": "bf16"}
            yield [Remedy(arithmetic, "computes in 16 bits")]
        if not self._is_training:
            return

        fewer_bytes: Settings = {}
        if config.weight_precision == "fp32":
            fewer_bytes["weight_precision"] = "bf16"
        if config.optimizer.name in ("adam", "adamw", "nadamw"):
            fewer_bytes["optimizer.name"] = "adamw8bit"
        if config.lora is None and fewer_bytes:
            yield [Remedy(arithmetic | fewer_bytes, "trains the same weights, in fewer bytes")]

        adapters: Settings = {"lora": True} if config.lora is None else {}
        current_bits = _FROZEN_BITS[config.frozen_precision]
        group = []
        for name in ("bf16", "int8", "nf4"):
            bits = _FROZEN_BITS[name]
            if bits < current_bits or (adapters and bits == current_bits):
                settings = arithmetic | adapters | {"frozen_precision": name}
                group.append(Remedy(settings, f"trains adapters on {bits}-bit weights"))
        is_saved_quantized = isinstance(self._job.model, HubSource) and self._job.model.stays_quantized
        if group and not is_saved_quantized:
            yield group

    def _find_longest_rows(self, settings: Settings) -> Settings | None:
        """Return `settings` with a round `data.max_length` near the largest with which the job fits, or None."""
        longest = self._job.train.max_length
        if not self._is_training or self._job.config.data.max_length is None or longest <= _MIN_LENGTH:
            return None
        if not self.fits(settings | {"data.max_length": _MIN_LENGTH}):
            return None
        length = 1 << ((longest - 1).bit_length() - 1)
        while length > _MIN_LENGTH and not self.fits(settings | {"data.max_length": length}):
            length //= 2
        for step in (length // 2, length // 4):
            if length + step < longest and self.fits(settings | {"data.max_length": length + step}):
                length += step
        return settings | {"data.max_length": length}

    def _change_job(self, settings: Settings) -> Job:
        config = _with_settings(self._job.config, settings)
        key = _make_weights_key(config)
        if key not in self._variants:
            self._variants[key] = self._change_weights(config)
        return self._variants[key].to_job(config)

    def _change_weights(self, config: ResolvedConfig) -> Job:
        """Return the job with the graph that it has under `config`. Only adapters make it another graph."""
        job = self._job
        known = next((other for other in self._variants.values() if other.config.lora == config.lora), None)
        if known is None:
            _, graph = trace_and_check_model(job.model, job.task, config)
        else:
            _, weights = load_skeleton(job.model, config)
            graph = widen_unusual_weights(replace(known.graph, weights=weights))
        return replace(job, config=config, graph=graph)


def _make_weights_key(config: Config) -> str:
    return repr((config.lora, config.frozen_precision, config.weight_precision))


def _with_settings(config: Any, settings: Mapping[str, Any]) -> Any:
    changes: Settings = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        if name:
            value = changes.get(section, config.get(section)).with_changes(**{name: value})
        changes[section] = value
    return config.with_changes(**changes)


def describe_remedies(remedies: list[Remedy]) -> str:
    """Return the lines that follow a statement of the shortage."""
    if not remedies:
        return "No setting that raypipe tried makes it fit. Use devices with more memory, or a smaller model."
    width = max(len(remedy.overrides) for remedy in remedies)
    lines = [f"  {remedy.overrides:<{width}}  # {remedy.summary}" for remedy in remedies]
    return "\n".join(["It is predicted to fit with any one of these lines:", *lines])
