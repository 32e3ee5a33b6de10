"""Every setting, with its type, its traits, its default and its help text.

To add a setting, add a field with a docstring, give it the traits that apply (see `Trait`), and run
`python -m tests.config.page` to update docs/settings.md. Its default must do what earlier releases did, so that stored
runs still resume. Checks that need the disk are in trainer/validation.py, and those that need torch or the model
in trainer/preparation.py.
"""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raypipe.config.fields import (
    AtLeastTwo,
    Auto,
    Bytes,
    BytesByStage,
    ClassNameList,
    Count,
    Cuts,
    Delimiter,
    Encoding,
    EvalSetName,
    Fraction,
    ModuleNames,
    Name,
    NonNegative,
    NonNegativeInt,
    Options,
    Positive,
    ProcessorSettings,
    Real,
    Section,
    Sources,
    StoredLabels,
    Text,
    TokenList,
    TrackerNames,
    Trait,
    switch,
)
from raypipe.errors import ConfigError
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS

UNNAMED_SET = "eval"
"""The name of the evaluation set when `data.eval` is one location."""

PREFERENCE_TASKS = ("dpo", "orpo", "kto", "reward")
SAMPLING_OPTIONS = ("temperature", "top_p", "top_k")
"""The keys of `generate` that only sampling reads."""
WITHOUT_EVALUATION: dict[str, Any] = {"eval_every": None, "eval_at_start": False, "best": None, "patience": None}
"""The settings that need something to evaluate on, with the values that turn them off."""

DeviceType = Literal["cpu", "cuda"]
Precision = Literal["fp32", "bf16", "fp16"]
Recompute = bool | Literal["nested"] | list[NonNegativeInt | Text]


class DataConfig(Section):
    """The `data.*` settings: where the rows are, and how they become examples."""

    train: Annotated[Sources | None, Trait.VERBATIM] = None
    """A file, a glob, a folder, an archive, a URI, or a hub id with an optional `:split`.

    Or several: `[a.jsonl, b.csv]`, or `{a.jsonl: 2, b.csv: 0.5}` with the passes over each in an epoch.
    """
    eval: Annotated[Text | Annotated[dict[EvalSetName, Text], Field(min_length=1)] | None, Trait.VERBATIM] = None
    """One such source, for evaluation; or several by name, each scored apart, as `data.eval.test=test.csv`."""
    predict: Annotated[Text | None, Trait.OPERATIONAL, Trait.VERBATIM, Trait.POOLED_IN_REPORTS] = None
    """For `raypipe predict`: one such source, whose rows need no labels."""
    eval_split: Annotated[Positive, Field(lt=1)] | None = None
    """In the place of `data.eval`: the share of the rows of `data.train` to hold out, by `seed`, as 0.05."""
    subset: Annotated[Text | None, Trait.CHANGES_SCORES, Trait.VERBATIM] = None
    """The subset of a hub data set that has several. Default: the preset's."""
    preset: Annotated[Text | None, Trait.CHANGES_EXAMPLES] = None
    """A benchmark whose columns, labels and metrics are known, as `glue/mrpc` or `squad`."""
    columns: Annotated[dict[str, Name | None], Trait.CHANGES_EXAMPLES, Trait.CHANGES_SCORES] = {}
    """The column for a role, where it can't be inferred, as `data.columns.text=body`; null for no column."""
    header: Annotated[
        Annotated[list[Name], Field(min_length=1)] | None, Trait.CHANGES_EXAMPLES, Trait.CHANGES_SCORES
    ] = None
    """The names of the columns, for a CSV or TSV file that has no header."""
    encoding: Annotated[Encoding | None, Auto, Trait.CHANGES_EXAMPLES, Trait.CHANGES_SCORES] = None
    """The encoding of text files, as `cp1251`. Default: UTF-8, UTF-16, UTF-32 or Windows-1252, as detected."""
    delimiter: Annotated[Delimiter | None, Auto, Trait.CHANGES_EXAMPLES, Trait.CHANGES_SCORES, Trait.VERBATIM] = None
    """The character between the cells of a CSV or TSV file, as `;` or `tab`. Default: found from the header."""
    labels: ClassNameList | Text | None = None
    """The classes in order, or a file with one on each line. Default: the model's if they fit, else the data's."""
    prefix: Annotated[str | None, Trait.CHANGES_EXAMPLES, Trait.VERBATIM] = None
    """For `seq2seq`: put before each source, as `"summarize: "`."""
    source_lang: Annotated[Text | None, Trait.CHANGES_EXAMPLES, Trait.CHANGES_SCORES, Trait.VERBATIM] = None
    """For NLLB, mBART and M2M100: the sources' language, as `eng_Latn`. Default: the one saved with the tokenizer."""
    target_lang: Annotated[Text | None, Trait.CHANGES_EXAMPLES, Trait.CHANGES_SCORES, Trait.VERBATIM] = None
    """Like `data.source_lang`, for the targets of `seq2seq`. Generation is forced to this language."""
    chat_template: Annotated[Text | None, Trait.VERBATIM] = None
    """For chats: a Jinja file, or a model whose chat template to take. Default: the model's own."""
    as_chat: Annotated[bool | None, Auto, Trait.CHANGES_EXAMPLES] = None
    """Whether a prompt and its completion become a chat. Default: rows with an `instruction`, given a template."""
    add_tokens: TokenList = []
    """Tokens to add to the vocabulary, as `["<|note|>"]`. Their embeddings are trained, with `lora` too."""
    max_length: Annotated[AtLeastTwo | None, Auto, Trait.KEPT_ON_RESUME] = None
    """Tokens per row. Default: the model's positions; at most 384 for questions, and 512 or 1024 for blocks of text."""
    eval_max_length: Annotated[AtLeastTwo | None, Auto, Trait.CHANGES_SCORES] = None
    """Tokens per row in evaluation. Default: `data.max_length`."""
    max_target_length: Annotated[Count | None, Auto, Trait.CHANGES_EXAMPLES] = None
    """For `seq2seq`: tokens per target. Default: the decoder's positions."""
    join: Annotated[bool, Trait.CHANGES_EXAMPLES] = False
    """For the language models: join the rows' text and cut it into blocks, as plain text is."""
    pack: bool = False
    """For language modelling and `seq2seq`: let several examples share a row, none attending to another.

    The loss stays the same.
    """
    auto_pack: Annotated[bool, Trait.OPERATIONAL] = True
    """Pack the examples of `causal_lm`, `dpo`, `orpo` and `kto` wherever that changes nothing but the rounding."""
    image_size: Annotated[Annotated[Count, Field(le=8192)] | None, Auto] = None
    """For `image_classification`: the side of each image, in pixels. Default: the model's."""
    image_folder: Annotated[Text | None, Trait.CHANGES_EXAMPLES, Trait.CHANGES_SCORES, Trait.VERBATIM] = None
    """The folder to which the paths of images in rows are relative. Default: that of each data file."""
    processor: Annotated[ProcessorSettings, Trait.CHANGES_EXAMPLES] = {}
    """For `image_text_to_text`: settings of the model's processor, as `{do_image_splitting: false}`."""
    augment: bool = True
    """For `image_classification`: crop and flip training images at random."""
    shuffle: bool = True
    """False keeps the file's order."""
    workers: Annotated[
        Annotated[Count, Field(le=256)] | None, Auto, Trait.OPERATIONAL, Trait.EVAL_MAY_CHANGE, Trait.POOLED_IN_REPORTS
    ] = None
    """Processes that prepare the rows. Default: one for under 16 MiB of data, else one per core, up to 8."""

    @property
    def train_weights(self) -> dict[str, float]:
        """The passes over each training source in an epoch, by its location."""
        if isinstance(self.train, dict):
            return dict(self.train)
        locations = [self.train] if isinstance(self.train, str) else self.train
        return dict.fromkeys(locations or (), 1.0)

    @property
    def has_evaluation(self) -> bool:
        """Whether there is anything to evaluate on."""
        return self.eval is not None or self.eval_split is not None

    @property
    def evaluation_sets(self) -> dict[str, str]:
        """The location of each set that `data.eval` names, by its name."""
        if isinstance(self.eval, str):
            return {UNNAMED_SET: self.eval}
        return dict(self.eval or {})

    @property
    def evaluation_names(self) -> list[str]:
        """The names of the evaluation sets, with that of any rows that are held out."""
        return [UNNAMED_SET] if self.eval_split is not None else list(self.evaluation_sets)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.eval_split is not None and self.eval is not None:
            raise ConfigError(
                "data.eval and data.eval_split are both set, and each gives the rows to evaluate on. "
                "Leave one out, or set it to null."
            )
        if self.eval_split is not None and self.train is None:
            raise ConfigError("data.eval_split holds rows out of data.train, which is not set. Set data.train.")
        for key, names in (("labels", self.labels), ("header", self.header)):
            if names is None or isinstance(names, StoredLabels | str):
                continue
            for name, count in Counter(names).items():
                if count > 1:
                    raise ConfigError(f"data.{key} lists {name} twice. List each name once.")
        return self


class OptimizerConfig(Section):
    """The `optimizer.*` settings."""

    name: str = "adamw"
    """`sgd`, `adam`, `adamw`, `adamw8bit`, `nadamw` or `adafactor`."""
    lr: NonNegative = 5e-5
    """The peak learning rate."""
    momentum: Fraction = 0.0
    """For `sgd`."""
    nesterov: bool = False
    """For `sgd` with momentum."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """For `adam`, `adamw`, `adamw8bit` and `nadamw`."""
    eps: Positive = 1e-8
    """For `adam`, `adamw`, `adamw8bit` and `nadamw`."""
    weight_decay: NonNegative = 0.0
    """Applied to every parameter, unless `optimizer.no_decay` is set."""
    no_decay: bool = False
    """Spare biases and the weights of norms from weight decay, as the `Trainer` of transformers does."""
    clip: Positive | None = 1.0
    """The largest gradient norm, over all stages; null for none. An asynchronous `alg` clips by segment."""
    schedule: str = "linear"
    """The learning rate schedule: `constant`, `linear` or `cosine`."""
    warmup: NonNegative = 0
    """Warm-up steps, or below 1 a fraction of the run."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.warmup > 1 and self.warmup % 1:
            raise ConfigError(f"optimizer.warmup={self.warmup} should be a whole number of steps, or below 1.")
        if self.nesterov and not self.momentum:
            raise ConfigError("optimizer.nesterov=true needs momentum. Set optimizer.momentum, to 0.9 say.")
        return self


class CheckpointConfig(Section):
    """The `checkpoint.*` settings."""

    every: Count | None = None
    """Steps between checkpoints. Default: each epoch and every 500 steps. The last step always has one."""
    every_epochs: Count | None = None
    """Epochs between checkpoints, in the place of that default or beside `checkpoint.every`."""
    minutes: Annotated[Positive | None, Trait.OPERATIONAL] = 30
    """A synchronous run also saves when this long has passed since its last checkpoint; null for never."""
    keep: Annotated[Count | Literal["all"], Trait.POOLED_IN_REPORTS] = 2
    """How many of the newest to keep, or `all`."""


class LoraConfig(Options):
    """The value of `lora`. docs/memory.md explains its keys."""

    key = "lora"
    r: Count = 8
    alpha: Positive = 16
    dropout: Fraction = 0.0
    targets: Literal["all-linear"] | Annotated[ModuleNames, Field(min_length=1)] = "all-linear"
    train: ModuleNames = []
    merge: bool = True
    rslora: bool = False
    dora: bool = False


class GenerateConfig(Options):
    """The value of `generate`, with keys of `transformers.GenerationConfig`. Where one is None, the model's holds.

    The exception is `do_sample`: decoding is greedy, or a beam search, unless it is set.
    """

    key = "generate"
    max_new_tokens: Count | None = None
    min_new_tokens: NonNegativeInt | None = None
    max_length: Annotated[AtLeastTwo | None, Auto] = None
    min_length: NonNegativeInt | None = None
    num_beams: Count | None = None
    length_penalty: Real | None = None
    early_stopping: bool | Literal["never"] | None = None
    no_repeat_ngram_size: NonNegativeInt | None = None
    repetition_penalty: Positive | None = None
    forced_bos_token_id: NonNegativeInt | None = None
    do_sample: bool = False
    temperature: Positive | None = None
    top_p: Annotated[Positive, Field(le=1)] | None = None
    top_k: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for name in SAMPLING_OPTIONS:
            if getattr(self, name) is not None and not self.do_sample:
                raise ConfigError(f"generate.{name} is for sampling. Set generate.do_sample=true, or leave it out.")
        if self.do_sample and (self.num_beams or 1) > 1:
            raise ConfigError("generate.do_sample=true can't be used with beams. Leave it or generate.num_beams out.")
        return self


OPTION_CLASSES: tuple[type[Options], ...] = (LoraConfig, GenerateConfig)
"""The values of the settings that are either a switch or a mapping of options."""


class PreferenceConfig(Section):
    """The `preference.*` settings, for `dpo`, `orpo` and `kto`."""

    beta: Positive = 0.1
    """For `dpo` and `kto`: how strongly the model is held to its reference. For `orpo`: the odds ratio's weight."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """For `dpo`: `sigmoid` or `ipo`."""
    desirable_weight: Positive = 1.0
    """For `kto`: the weight of a row whose label is true."""
    undesirable_weight: Positive = 1.0
    """For `kto`: the weight of a row whose label is false."""


class HardwareConfig(Section):
    """The `hardware.*` settings, which describe simulated devices."""

    tflops: Positive | Annotated[list[Positive], Field(min_length=1)] | None = None
    """For `raypipe plan`: the TFLOP/s of each simulated device, or a list by stage. Default: 13."""
    link: Bytes | None = None
    """For `raypipe plan`: the bytes a second between simulated devices, as `10GB`, which is the default."""


class Config(Section):
    """The settings of a run as the user asked for them. Where one is None, raypipe chooses."""

    model: Annotated[Text, Trait.VERBATIM]
    """A hub id, a folder or a URI, of a model or of a peft LoRA adapter to train on."""
    task: str
    """`causal_lm`, `dpo`, `orpo`, `kto`, `reward`, `masked_lm`, `span_corruption`, `denoising`, `classification`,
    `multi_label`, `token_classification`, `regression`, `question_answering`, `seq2seq`, `image_classification` or
    `image_text_to_text`. Default: that of `data.preset`.
    """
    num_labels: AtLeastTwo | None = None
    """For the classifying tasks. Default: those of the model's head, or for a new head those of the data."""
    data: DataConfig = DataConfig()
    alg: Annotated[str, Trait.TRAINING_ONLY] = "sync"
    """`seq`, `gpipe`, `1f1b`, `interleaved`, `zero_bubble`, `ddp`, or `sync` for the fastest pipeline that fits.

    Asynchronous: `2bw`, `pipedream`, or `stale`, `msnag` or `aggmsnag` with an optional `_ws` and `_ga`.
    """
    log_gap: Annotated[bool, Trait.OPERATIONAL] = False
    """Log the weight gap of an asynchronous `alg` that stashes no weights. That takes the memory of a stash."""
    schedule: Annotated[str | None, Auto, Trait.OPERATIONAL, Trait.LAYOUT] = None
    """Fixes the choice that `alg: sync` makes. Any other `alg` overrides it."""
    device: Annotated[DeviceType | None, Auto, Trait.DEVICES, Trait.KEPT_ON_RESUME] = None
    """`cpu` or `cuda`. Default: `cuda` if the cluster has or can launch a GPU."""
    stages: Annotated[Count | None, Auto, Trait.OPERATIONAL, Trait.DEVICES] = None
    """Ray actors in each replica. Default: one per GPU, or 2 on CPUs."""
    gpus_per_stage: Annotated[Positive, Field(le=1), Trait.OPERATIONAL, Trait.DEVICES] = 1
    """Below 1, stages share a GPU and talk through host memory."""
    cpus_per_stage: Annotated[Positive | None, Auto, Trait.OPERATIONAL, Trait.DEVICES] = None
    """Default: an equal share of the cluster's cores, and at most one beside a GPU."""
    replicas: Annotated[Count, Trait.OPERATIONAL, Trait.DEVICES] = 1
    """Copies of the pipeline, which share each batch."""
    cuts: Annotated[Cuts | None, Auto, Trait.OPERATIONAL, Trait.LAYOUT] = None
    """The modules at which segments 1, 2, ... begin. Default: balanced by measured cost."""
    placement: Annotated[list[NonNegativeInt] | None, Auto, Trait.OPERATIONAL, Trait.LAYOUT] = None
    """The stage of each segment. Default with `cuts`: segment i goes to stage i mod `stages`."""
    segments: Annotated[Count | None, Auto, Trait.OPERATIONAL, Trait.LAYOUT] = None
    """How many segments the planner cuts. Equal to `stages`, each stage holds one. Default: the fastest."""
    recompute: Annotated[Recompute | None, Auto, Trait.OPERATIONAL, Trait.LAYOUT] = None
    """The blocks that keep only their inputs and run forward twice. Default: as few as memory allows.

    true, false, a list of blocks by name or of segments by number, or `nested` to keep only each segment's input.
    """
    batch: Annotated[Count, Trait.TRAINING_ONLY] = 8
    """Rows, pairs or windows per optimizer step, over all replicas."""
    agg: Annotated[Count | None, Auto, Trait.TRAINING_ONLY, Trait.KEPT_ON_RESUME, Trait.EVAL_MAY_CHANGE] = None
    """Micro-batches per step and replica. Default: twice `stages`, at least 4, and more if memory is short."""
    epochs: Annotated[Count | None, Trait.TRAINING_ONLY, Trait.RUN_LENGTH] = 1
    """Passes over the data. The last, smaller batch of each is trained on."""
    steps: Annotated[NonNegativeInt | None, Trait.TRAINING_ONLY, Trait.RUN_LENGTH] = None
    """Optimizer steps; overrides `epochs`. With 0 the run only evaluates."""
    seed: Annotated[NonNegativeInt, Trait.TRAINING_ONLY, Trait.POOLED_IN_REPORTS] = 0
    """Fixes the row order, the held-out rows, dropout and any new weights."""
    deterministic: bool = False
    """On GPUs, use only kernels that repeat bit for bit. They are slower."""
    optimizer: Annotated[OptimizerConfig, Trait.TRAINING_ONLY] = OptimizerConfig()
    label_smoothing: Fraction = 0.0
    """The share of each label that is spread over all classes, in training. `eval_loss` is never smoothed.

    For `dpo`: the share of the pairs that are taken to be the wrong way round.
    """
    preference: PreferenceConfig = PreferenceConfig()
    precision: Annotated[Precision | None, Auto, Trait.KEPT_ON_RESUME, Trait.CHANGES_SCORES] = None
    """The type of the arithmetic. Default: `bf16` on GPUs that have it, else `fp32`."""
    loss_scale: Annotated[Positive, Field(ge=1, le=2**100)] = 65536.0
    """For `fp16`: the first loss scale."""
    lora: Annotated[LoraConfig | None, switch({}, None)] = None
    """Train adapters: true, or a mapping with any of r, alpha, dropout, targets, train, merge, rslora and dora."""
    freeze: ModuleNames = []
    """Modules or parameters that are not trained, by name or glob: `[transformer.wte, transformer.h.0]`."""
    train_towers: bool | ModuleNames = False
    """For `image_text_to_text`: also train the vision tower and its projector. True, or the modules to train."""
    frozen_precision: Literal["fp32", "bf16", "fp16", "nf4", "int8"] = "fp32"
    """How frozen matrices are held: `fp32`, `bf16` or `fp16`, or quantized as `int8` or as `nf4`, which is QLoRA."""
    weight_precision: Literal["fp32", "bf16"] = "fp32"
    """The type of trained matrices and their gradients. With `bf16`, updates are rounded stochastically."""
    offload_embedding: Annotated[bool | None, Auto, Trait.OPERATIONAL, Trait.LAYOUT] = None
    """On GPUs, keep a frozen embedding in host memory. Default: if memory is short."""
    export_precision: Annotated[Precision | None, Auto, Trait.OPERATIONAL, Trait.POOLED_IN_REPORTS] = None
    """The type of the exported model's weights. Default: `fp32`, or `bf16` with `nf4`, `int8` or `weight_precision`."""
    memory: Annotated[BytesByStage | None, Trait.OPERATIONAL, Trait.LAYOUT] = None
    """A cap on each stage's predicted memory, as `12GiB`, or a list by stage. Default: what the device has."""
    transport: Annotated[str | None, Auto, Trait.OPERATIONAL, Trait.LAYOUT] = None
    """`nccl`, `gloo` or `ray`. Default: `nccl` if each stage has a GPU to itself and NCCL works, else `gloo`."""
    eval_every: Annotated[Count | None, Trait.TRAINING_ONLY] = None
    """Steps between evaluations. Default: each epoch. The last step always has one."""
    eval_at_start: bool = False
    """Also evaluate the untrained model, as step 0."""
    eval_batch: Annotated[Count | None, Auto, Trait.TRAINING_ONLY, Trait.EVAL_MAY_CHANGE] = None
    """As `batch`, for evaluation: it is divided into as many micro-batches. Default: `batch`."""
    best: Annotated[Text | None, Trait.TRAINING_ONLY, Trait.STOPPING] = None
    """A metric, as `eval_loss`. The evaluated step with its best value is kept and exported. Default: the last step."""
    patience: Annotated[Count | None, Trait.TRAINING_ONLY, Trait.STOPPING] = None
    """Stop after this many evaluations without a better value of `best`, which is then `eval_loss` by default."""
    generate: Annotated[GenerateConfig | Literal[False] | None, switch({}, False), Auto, Trait.CHANGES_SCORES] = None
    """Score by generating: true, false, or `{num_beams: 4, max_new_tokens: 64}`. Default: for `seq2seq` on text.

    It also says how `raypipe predict` decodes, as `{do_sample: true, temperature: 0.7, top_p: 0.9, top_k: 50}`.
    """
    doc_stride: Annotated[NonNegativeInt | None, Auto, Trait.CHANGES_SCORES] = None
    """For `question_answering` and `token_classification`: the overlap of windows, in tokens.

    Default: 128, up to a third of `data.max_length`.
    """
    max_query_length: Annotated[Count | None, Auto, Trait.CHANGES_SCORES] = None
    """For `question_answering`: tokens per question. Default: 64, up to a third of `data.max_length`."""
    n_best: Annotated[Count, Trait.CHANGES_SCORES] = 20
    """For `question_answering`: the starts and ends that are tried in each window, and the answers that are listed."""
    max_answer_length: Annotated[Count, Trait.CHANGES_SCORES] = 30
    """For `question_answering`: tokens per answer."""
    null_threshold: Annotated[Real, Trait.CHANGES_SCORES] = 0.0
    """For `question_answering`: by how much "no answer" must outscore the best span, where some questions have none."""
    label_threshold: Annotated[Fraction, Trait.CHANGES_SCORES] = 0.5
    """For `multi_label`: the probability above which a label is predicted."""
    checkpoint: Annotated[CheckpointConfig, Trait.TRAINING_ONLY] = CheckpointConfig()
    trace: Annotated[NonNegativeInt, switch(100, 0), Trait.OPERATIONAL, Trait.POOLED_IN_REPORTS] = 0
    """Write trace.json, a Chrome trace of this many steps; true for 100."""
    report_to: Annotated[TrackerNames, Trait.OPERATIONAL, Trait.EVAL_MAY_CHANGE, Trait.POOLED_IN_REPORTS] = [
        "tensorboard"
    ]
    """Where the metrics go beside the run's tables: any of `tensorboard`, `wandb` and `mlflow`, or `[]`."""
    hardware: Annotated[HardwareConfig, Trait.OPERATIONAL] = HardwareConfig()
    retries: Annotated[NonNegativeInt, Trait.OPERATIONAL, Trait.POOLED_IN_REPORTS] = 3
    """Restarts from the last checkpoint after a stage dies, freezes, runs out of memory or loses its node."""
    freeze_timeout: Annotated[Positive, Field(ge=1), Trait.OPERATIONAL, Trait.POOLED_IN_REPORTS] = 20
    """Seconds for which a stage may neither answer nor compute, before it counts as frozen."""
    connect_timeout: Annotated[Positive, Field(ge=1), Trait.OPERATIONAL, Trait.POOLED_IN_REPORTS] = 60
    """Seconds after which the first transfer between two stages counts as hung."""
    min_stages: Annotated[Count | None, Trait.OPERATIONAL, Trait.POOLED_IN_REPORTS] = None
    """When lost nodes are not replaced, go on with as few stages as this. Default: wait for the nodes."""
    node_timeout: Annotated[NonNegative, Trait.OPERATIONAL, Trait.POOLED_IN_REPORTS] = 60
    """With `min_stages`: seconds to wait for a lost node to be replaced. `raypipe doctor` waits as long for devices."""
    step_timeout: Annotated[Positive | None, Trait.OPERATIONAL, Trait.POOLED_IN_REPORTS] = None
    """Seconds after which a step that has not ended counts as hung. Default: a step may take any time."""
    out: Annotated[Text | None, Trait.OPERATIONAL, Trait.EVAL_MAY_CHANGE, Trait.VERBATIM, Trait.POOLED_IN_REPORTS] = (
        None
    )
    """The run folder, or an `s3://` or `gs://` URI. Default: a new one under `runs/`."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.agg is not None and self.agg > self.batch:
            raise ConfigError(
                f"agg={self.agg} is more than batch={self.batch}, so some micro-batches would be empty. "
                f"Set agg to {self.batch} or less."
            )
        if self.steps is None and self.epochs is None:
            raise ConfigError("Neither steps nor epochs is set. Set one of them.")
        for key in WITHOUT_EVALUATION:
            if getattr(self, key) and not self.data.has_evaluation:
                raise ConfigError(
                    f"{key} is set, but there is nothing to evaluate on. Set data.eval or data.eval_split."
                )
        return self

    @property
    def best_metric(self) -> str | None:
        """The metric that chooses the step to export, or None for the last step."""
        return self.best or ("eval_loss" if self.patience else None)

    @property
    def reads_images_with_text(self) -> bool:
        """Whether the task runs a language model's vision tower."""
        return self.task == "image_text_to_text"

    @property
    def is_asynchronous(self) -> bool:
        """Whether `alg` trains without flushing the pipeline between steps."""
        return self.alg in ASYNC_ALGORITHMS
