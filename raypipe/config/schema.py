"""Every config key, with its type, default and meaning. Names that live in tables are checked in `run.checks`."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator

from raypipe.algorithms import ALGORITHMS
from raypipe.errors import ConfigError, suggestion


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _auto_as_none(value: Any) -> Any:
    return None if value == "auto" else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) and value != "auto" else _auto_as_none(value)


def _one_or_more(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _switch(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


Number = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(lt=1)]
Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Count = Annotated[Whole, Field(ge=1)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Auto = BeforeValidator(_auto_as_none)
Bytes = Annotated[ByteSize, Field(gt=0), BeforeValidator(_not_boolean)]
Names = Annotated[list[Text], BeforeValidator(_one_or_more)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class DataConfig(Section):
    train: Text | None = None
    """A file, a glob or a folder. `raypipe plan` can do without."""
    eval: Text | None = None
    """The same, for evaluation."""
    max_length: Annotated[Annotated[Whole, Field(ge=2)] | None, Auto] = None
    """Tokens per row. Default: the model's positions, and at most 1024 for plain text."""
    max_target_length: Annotated[Count | None, Auto] = None
    """For `seq2seq`: tokens per target. Default: the decoder's positions."""
    shuffle: bool = True
    """False keeps the file's order."""
    columns: dict[str, str] = {}
    """Role to column, where the names differ: `{text: body}`."""
    pack: bool = False
    """Only false is supported."""


class OptimizerConfig(Section):
    name: str = "adamw"
    """`sgd`, `adam`, `adamw`, `nadamw` or `adafactor`."""
    lr: Number = 5e-5
    """The peak learning rate."""
    momentum: Fraction = 0.0
    """For `sgd`."""
    nesterov: bool = False
    """For `sgd` with momentum."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """For `adam`, `adamw` and `nadamw`."""
    eps: Positive = 1e-8
    """For the same three."""
    weight_decay: Number = 0.0
    """Applied to every parameter."""
    clip: Positive | None = 1.0
    """The largest gradient norm, over all stages; null for none. An asynchronous `alg` clips by segment."""
    schedule: str = "linear"
    """`constant`, `linear` or `cosine`."""
    warmup: Number = 0
    """Steps, or below 1 a fraction of the run."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.warmup > 1 and self.warmup % 1:
            raise ConfigError(f"optimizer.warmup={self.warmup} should be a whole number of steps, or below 1.")
        if self.nesterov and not self.momentum:
            raise ConfigError("optimizer.nesterov=true needs momentum. Set optimizer.momentum, to 0.9 say.")
        return self


class CheckpointConfig(Section):
    every: Count | None = None
    """Steps between checkpoints. Default: each epoch and every 500 steps. The last step always has one."""
    keep: Count | Literal["all"] = 2
    """How many of the newest to keep, or `all`."""


class LoraConfig(Section):
    r: Count = 8
    alpha: Positive = 16
    dropout: Fraction = 0.0
    targets: Literal["all-linear"] | Annotated[Names, Field(min_length=1)] = "all-linear"
    train: Names = []
    merge: bool = True

    @model_validator(mode="before")
    @classmethod
    def _known(cls, settings: Any) -> Any:
        for key in settings if isinstance(settings, dict) else ():
            if key not in cls.model_fields:
                raise ConfigError(
                    f"lora.{key} is not a setting.{suggestion(str(key), cls.model_fields)} "
                    f"The keys of lora are: {', '.join(cls.model_fields)}."
                )
        return settings


class HardwareConfig(Section):
    tflops: Positive | Annotated[list[Positive], Field(min_length=1)] | None = None
    """For `raypipe plan`: the speed of each device that is not at hand, or a list by stage. Default: 13."""
    link: Bytes | None = None
    """For `raypipe plan`: the bytes a second between such devices, as `10GB`, which is the default."""


class Config(Section):
    model: Text
    """A hub id or a folder."""
    task: str
    """`causal_lm`, `masked_lm`, `seq2seq` or `classification`."""
    num_labels: Annotated[Whole, Field(ge=2)] | None = None
    """For `classification`. Default: those of the model's head, or for a new head those of the data."""
    data: DataConfig = DataConfig()
    alg: str = "sync"
    """`seq`, `gpipe`, `1f1b`, `interleaved`, `zero_bubble`, `ddp`, or `sync` for the fastest pipeline that fits.

    Asynchronous: `2bw`, `pipedream`, or `stale`, `msnag` or `aggmsnag` with an optional `_ws` and `_ga`.
    """
    log_gap: bool = False
    """Log the gap of an asynchronous `alg` that has no stash. That holds as many copies as a stash would."""
    schedule: Annotated[str | None, Auto] = None
    """Fixes the choice that `alg: sync` makes. Any other `alg` overrides it."""
    device: Annotated[Literal["cpu", "cuda"] | None, Auto] = None
    """`cpu` or `cuda`. Default: `cuda` if the cluster has a GPU."""
    stages: Annotated[Count | None, Auto] = None
    """Ray actors in each replica. Default: one per GPU, or 2 on CPUs."""
    gpus_per_stage: Annotated[Positive, Field(le=1)] = 1
    """Below 1, stages share a GPU and talk through host memory."""
    cpus_per_stage: Annotated[Positive | None, Auto] = None
    """Default: an equal share of the cluster's cores, and at most one beside a GPU."""
    replicas: Count = 1
    """Copies of the pipeline, which share each batch."""
    cuts: Annotated[list[str] | None, BeforeValidator(_listed)] = None
    """The modules at which segments 1, 2, ... begin. Default: balanced by measured cost."""
    placement: Annotated[list[Whole] | None, Auto] = None
    """The stage of each segment. Default with `cuts`: segment i goes to stage i mod `stages`."""
    segments: Annotated[Count | None, Auto] = None
    """How many pieces the planner cuts. Equal to `stages`, it forbids mixed-pipe. Default: whatever is fastest."""
    recompute: Annotated[bool | list[Whole] | None, Auto] = None
    """The segments that keep only their inputs and run forward twice: true, false or a list. Default: as needed."""
    batch: Count = 8
    """Rows per optimizer step, over all replicas."""
    agg: Annotated[Count | None, Auto] = None
    """Micro-batches per step and replica. Default: twice `stages`, at least 4, and more if memory is short."""
    epochs: Count | None = 1
    """Passes over the data. The last, smaller batch of each is trained on."""
    steps: Whole | None = None
    """Optimizer steps; overrides `epochs`. With 0 the run only evaluates."""
    seed: Whole = 0
    """Fixes the row order, dropout and any new weights."""
    deterministic: bool = False
    """On GPUs, use only kernels that repeat bit for bit. They are slower."""
    optimizer: OptimizerConfig = OptimizerConfig()
    precision: Annotated[Literal["fp32", "bf16", "fp16"] | None, Auto] = None
    """Of the arithmetic; trained weights stay fp32. Default: `bf16` on GPUs that have it, else `fp32`."""
    loss_scale: Annotated[Positive, Field(ge=1, le=2**100)] = 65536.0
    """For `fp16`: the first loss scale."""
    lora: Annotated[LoraConfig | None, BeforeValidator(_switch)] = None
    """Train adapters: true, or `{r: 8, alpha: 16, dropout: 0, targets: all-linear, train: [], merge: true}`."""
    freeze: Names = []
    """Modules or parameters that are not trained, by name or glob: `[transformer.wte, transformer.h.0]`."""
    frozen_precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """How the frozen weights of linear and embedding layers are held."""
    memory: Bytes | Annotated[list[Bytes], Field(min_length=1)] | None = None
    """A cap on each stage's predicted memory, as `12GiB`, or a list by stage. Default: what the device has."""
    transport: Annotated[str | None, Auto] = None
    """`nccl`, `gloo` or `ray`. Default: `nccl` if each stage has a GPU to itself, else `gloo`."""
    eval_every: Count | None = None
    """Steps between evaluations. Default: each epoch. The last step always has one."""
    eval_at_start: bool = False
    """Also evaluate the untrained model, as step 0."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    trace: Annotated[Whole, BeforeValidator(lambda value: 100 * value if isinstance(value, bool) else value)] = 0
    """Write trace.json, a Chrome trace of this many steps; true for 100."""
    hardware: HardwareConfig = HardwareConfig()
    retries: Whole = 3
    """Restarts from the last checkpoint after a stage's process dies."""
    out: Text | None = None
    """The run folder. Default: a new one under `runs/`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.agg is not None and self.agg > self.batch:
            raise ConfigError(
                f"agg={self.agg} is more than batch={self.batch}, so some micro-batches would be empty. "
                f"Set agg to {self.batch} or less."
            )
        if self.steps is None and self.epochs is None:
            raise ConfigError("Neither steps nor epochs is set. Set one of them.")
        if self.data.eval is None and (self.eval_every or self.eval_at_start):
            key = "eval_every" if self.eval_every else "eval_at_start"
            raise ConfigError(f"{key} is set, but there is nothing to evaluate on. Set data.eval.")
        return self

    @property
    def workers(self) -> int:
        """The actors in all. `stages` must have been decided."""
        assert self.stages is not None
        return self.stages * self.replicas

    @property
    def pipeline_stages(self) -> int:
        """The stages that one copy of the model is spread over."""
        return 1 if self.alg == "ddp" else self.workers // self.replicas

    @property
    def is_asynchronous(self) -> bool:
        return self.alg in ALGORITHMS

    def updated(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
