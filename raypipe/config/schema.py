"""Every config key, with its type, default and meaning. Names that live in tables are checked in `run.checks`."""

import os
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator

from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS

UNNAMED_SET = "eval"


class Digits(int):
    """A number that remembers how it was written: as a label, 007 is not 7."""

    text: str

    def __new__(cls, text: str) -> "Digits":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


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


def _switch(on: Any, off: Any) -> BeforeValidator:
    """For a setting that may also be true or false."""

    def convert(value: Any) -> Any:
        word = str(value).lower() if isinstance(value, bool | str) else ""
        return on if word in ("true", "yes", "on") else off if word in ("false", "no", "off") else value

    return BeforeValidator(convert)


def _as_name(value: Any) -> Any:
    value = value.text if isinstance(value, Digits) else value
    return value.strip() if isinstance(value, str) else str(value) if isinstance(value, int | float) else value


Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
Number = Annotated[Real, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(lt=1)]
Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Count = Annotated[Whole, Field(ge=1)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Auto = BeforeValidator(_auto_as_none)
Bytes = Annotated[ByteSize, Field(gt=0), BeforeValidator(_not_boolean)]
Names = Annotated[list[Text], BeforeValidator(_one_or_more)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_as_name)]
SetName = Annotated[str, Field(pattern=r"^\w[\w-]*$"), BeforeValidator(_as_name)]
Length = Annotated[Annotated[Whole, Field(ge=2)] | None, Auto]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Options(Section):
    """A mapping that is one setting, as `lora` is."""

    key: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _known(cls, settings: Any) -> Any:
        for name in settings if isinstance(settings, dict) else ():
            if name not in cls.model_fields:
                raise ConfigError(
                    f"{cls.key}.{name} is not a setting.{did_you_mean(str(name), cls.model_fields)} "
                    f"The keys of {cls.key} are: {', '.join(cls.model_fields)}."
                )
        return settings


class DataConfig(Section):
    train: Text | None = None
    """A file, a glob, a folder, an archive, a URI, or a hub id with an optional `:split`."""
    eval: Text | Annotated[dict[SetName, Text], Field(min_length=1)] | None = None
    """The same, for evaluation; or several by name, each scored apart, as `data.eval.test=test.csv`."""
    subset: Text | None = None
    """Of a data set on the hub that has several. Default: the preset's."""
    preset: Text | None = None
    """A benchmark whose columns, labels and metrics are known, as `glue/mrpc` or `squad`."""
    columns: dict[str, Name] = {}
    """Role to column, where it can't be inferred, as `data.columns.text=body`."""
    header: Annotated[list[Name], Field(min_length=1)] | None = None
    """The names of the columns, for a CSV or TSV file that has no header."""
    encoding: Annotated[Text | None, Auto] = None
    """The encoding of text files, as `cp1251`. Default: UTF-8, UTF-16, UTF-32 or Windows-1252, as detected."""
    delimiter: Annotated[Text | None, Auto] = None
    """The character between the cells of a CSV or TSV file, as `;` or `tab`. Default: found from the header."""
    labels: Annotated[list[Name], Field(min_length=2)] | None = None
    """The classes, in order. Default: the model's if they fit the data, else the data's."""
    prefix: str | None = None
    """For `seq2seq`: put before each source, as `"summarize: "`."""
    max_length: Length = None
    """Tokens per row. Default: the model's positions; at most 384 for answering, and 512 or 1024 for blocks of text."""
    eval_max_length: Length = None
    """The same, for evaluation. Default: `data.max_length`."""
    max_target_length: Annotated[Count | None, Auto] = None
    """For `seq2seq`: tokens per target. Default: the decoder's positions."""
    join: bool = False
    """For the language models: join the rows' text and cut it into blocks, as plain text is."""
    pack: bool = False
    """Let several examples share a row, none attending to another. The loss stays the same."""
    image_size: Annotated[Annotated[Count, Field(le=8192)] | None, Auto] = None
    """The side of each picture, in pixels. Default: the model's."""
    augment: bool = True
    """Crop and flip training pictures at random."""
    shuffle: bool = True
    """False keeps the file's order."""
    workers: Annotated[Annotated[Count, Field(le=256)] | None, Auto] = None
    """Processes that prepare the rows. Default: one for under 16 MiB of data, else one per core, up to 8."""

    @property
    def evaluation_sets(self) -> dict[str, str]:
        return {UNNAMED_SET: self.eval} if isinstance(self.eval, str) else dict(self.eval or {})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, names in (("labels", self.labels or []), ("header", self.header or [])):
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                raise ConfigError(f"data.{key} lists {twice[0]} twice. List each name once.")
        return self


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
    every_epochs: Count | None = None
    """Epochs between checkpoints, in the place of that default or beside `checkpoint.every`."""
    minutes: Positive | None = 30
    """A synchronous run also saves when this long has passed since its last checkpoint; null for never."""
    keep: Count | Literal["all"] = 2
    """How many of the newest to keep, or `all`."""


class LoraConfig(Options):
    key = "lora"
    r: Count = 8
    alpha: Positive = 16
    dropout: Fraction = 0.0
    targets: Literal["all-linear"] | Annotated[Names, Field(min_length=1)] = "all-linear"
    train: Names = []
    merge: bool = True


class GenerateConfig(Options):
    """As in `transformers.GenerationConfig`. Where one is None, the model's own value holds."""

    key = "generate"
    max_new_tokens: Count | None = None
    min_new_tokens: Whole | None = None
    max_length: Length = None
    min_length: Whole | None = None
    num_beams: Count | None = None
    length_penalty: Real | None = None
    early_stopping: bool | Literal["never"] | None = None
    no_repeat_ngram_size: Whole | None = None
    repetition_penalty: Positive | None = None
    forced_bos_token_id: Whole | None = None
    do_sample: Literal[False] = False


class HardwareConfig(Section):
    tflops: Positive | Annotated[list[Positive], Field(min_length=1)] | None = None
    """For `raypipe plan`: the speed of each device that is not at hand, or a list by stage. Default: 13."""
    link: Bytes | None = None
    """For `raypipe plan`: the bytes a second between such devices, as `10GB`, which is the default."""


class Config(Section):
    model: Text
    """A hub id, a folder or a URI."""
    task: str
    """`causal_lm`, `masked_lm`, `span_corruption`, `denoising`, `classification`, `regression`, `question_answering`,
    `seq2seq` or `image_classification`. Default: that of `data.preset`.
    """
    num_labels: Annotated[Whole, Field(ge=2)] | None = None
    """For the classifying tasks. Default: those of the model's head, or for a new head those of the data."""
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
    """`cpu` or `cuda`. Default: `cuda` if the cluster has or can launch a GPU."""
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
    label_smoothing: Fraction = 0.0
    """The share of each label that is spread over all classes, in training. `eval_loss` is never smoothed."""
    precision: Annotated[Literal["fp32", "bf16", "fp16"] | None, Auto] = None
    """Of the arithmetic; trained weights stay fp32. Default: `bf16` on GPUs that have it, else `fp32`."""
    loss_scale: Annotated[Positive, Field(ge=1, le=2**100)] = 65536.0
    """For `fp16`: the first loss scale."""
    lora: Annotated[LoraConfig | None, _switch({}, None)] = None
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
    eval_batch: Annotated[Count | None, Auto] = None
    """As `batch`, for evaluation: it is divided into as many micro-batches. Default: `batch`."""
    generate: Annotated[GenerateConfig | Literal[False] | None, _switch({}, False), Auto] = None
    """Score by generating: true, false, or `{num_beams: 4, max_new_tokens: 64}`. Default: for `seq2seq` on text."""
    doc_stride: Annotated[Whole | None, Auto] = None
    """For answering: the tokens by which windows overlap. Default: 128, at most a third of `data.max_length`."""
    max_query_length: Annotated[Count | None, Auto] = None
    """For answering: tokens per question. Default: 64, at most a third of `data.max_length`."""
    n_best: Count = 20
    """For answering: the starts and ends that are tried in each window, and the answers that are listed."""
    max_answer_length: Count = 30
    """For answering: tokens per answer."""
    null_threshold: Real = 0.0
    """For answering: by how much "no answer" must outscore the best span, where some questions have none."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    trace: Annotated[Whole, _switch(100, 0)] = 0
    """Write trace.json, a Chrome trace of this many steps; true for 100."""
    hardware: HardwareConfig = HardwareConfig()
    retries: Whole = 3
    """Restarts from the last checkpoint after a stage dies, freezes, runs out of memory or loses its node."""
    freeze_timeout: Annotated[Positive, Field(ge=1)] = 20
    """Seconds for which a stage may neither answer nor compute, before it counts as frozen."""
    step_timeout: Positive | None = None
    """Seconds after which a step that has not ended counts as hung. Default: a step may take any time."""
    out: Text | None = None
    """The run folder, or an `s3://` or `gs://` URI. Default: a new one under `runs/`."""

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
        return self.alg in ASYNC_ALGORITHMS

    def with_changes(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
