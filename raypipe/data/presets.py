"""The benchmarks that `data.preset` knows: their columns, their labels in order, and how T5 words them."""

from dataclasses import dataclass, field

TRUTH_LABELS = ("False", "True")
_ENTAILMENT_LABELS = ("entailment", "not_entailment")
_SENTENCE_PAIR = ("sentence1", "sentence2")

_OTHER_TASKS = {
    "classification": ("seq2seq",),
    "regression": ("seq2seq",),
    "question_answering": ("seq2seq",),
    "causal_lm": ("masked_lm", "span_corruption", "denoising"),
}


@dataclass(frozen=True)
class Preset:
    """What is known of one benchmark, both as it is distributed and as it is on the hub."""

    task: str
    """The task that it is for, unless the user names another."""
    subset: str | None = None
    """Its subset on the hub, which is also the first word of T5's inputs."""
    text_roles: tuple[str, ...] = ()
    """The roles of its texts, as "name|synonym", in the order in which an encoder reads them."""
    labels: tuple[str, ...] = ()
    """Its classes, in order."""
    t5_order: tuple[str, ...] = ()
    """The roles of its texts in T5's order, where that differs."""
    pair_templates: tuple[str, str] | None = None
    """For more than two texts: the format strings that join them into an encoder's pair."""
    header: tuple[str, ...] = ()
    """The column names, for files that have no header."""
    unquoted: bool = False
    """Whether a quote in its TSV files is always plain text."""
    settings: dict[str, object] = field(default_factory=dict)
    """Defaults for the `data` settings."""


def _glue_preset(
    subset: str,
    texts: tuple[str, ...],
    labels: tuple[str, ...],
    t5_order: tuple[str, ...] = (),
    header: tuple[str, ...] = (),
) -> Preset:
    """Return the preset of a GLUE task. One with no labels is a regression."""
    task = "classification" if labels else "regression"
    return Preset(task, subset, texts, labels, t5_order=t5_order, header=header, unquoted=True)


def _superglue_preset(
    subset: str,
    texts: tuple[str, ...],
    labels: tuple[str, ...],
    t5_order: tuple[str, ...] = (),
    pair_templates: tuple[str, str] | None = None,
) -> Preset:
    return Preset("classification", subset, texts, labels, t5_order=t5_order, pair_templates=pair_templates)


PRESETS = {
    "glue/cola": _glue_preset(
        "cola", ("sentence",), ("unacceptable", "acceptable"), header=("source", "label", "mark", "sentence")
    ),
    "glue/sst2": _glue_preset("sst2", ("sentence",), ("negative", "positive")),
    "glue/mrpc": _glue_preset("mrpc", ("sentence1|#1 string", "sentence2|#2 string"), ("not_equivalent", "equivalent")),
    "glue/stsb": _glue_preset("stsb", _SENTENCE_PAIR, labels=()),
    "glue/qqp": _glue_preset("qqp", ("question1", "question2"), ("not_duplicate", "duplicate")),
    "glue/mnli": _glue_preset(
        "mnli",
        ("premise|sentence1", "hypothesis|sentence2"),
        ("entailment", "neutral", "contradiction"),
        t5_order=("hypothesis", "premise"),
    ),
    "glue/qnli": _glue_preset("qnli", ("question", "sentence"), _ENTAILMENT_LABELS),
    "glue/rte": _glue_preset("rte", _SENTENCE_PAIR, _ENTAILMENT_LABELS),
    "glue/wnli": _glue_preset("wnli", _SENTENCE_PAIR, ("not_entailment", "entailment")),
    "superglue/boolq": _superglue_preset(
        "boolq", ("question", "passage"), TRUTH_LABELS, t5_order=("passage", "question")
    ),
    "superglue/cb": _superglue_preset(
        "cb", ("premise", "hypothesis"), ("entailment", "contradiction", "neutral"), t5_order=("hypothesis", "premise")
    ),
    "superglue/copa": _superglue_preset(
        "copa",
        ("choice1", "choice2", "premise", "question"),
        ("choice1", "choice2"),
        pair_templates=("{premise} What was the {question}?", "1: {choice1} 2: {choice2}"),
    ),
    "superglue/multirc": _superglue_preset(
        "multirc",
        ("question", "answer", "paragraph"),
        TRUTH_LABELS,
        pair_templates=("{paragraph}", "{question} {answer}"),
    ),
    "superglue/record": _superglue_preset("record", ("query", "entities", "passage"), TRUTH_LABELS),
    "superglue/rte": _superglue_preset(
        "rte", ("premise", "hypothesis"), _ENTAILMENT_LABELS, t5_order=("hypothesis", "premise")
    ),
    "superglue/wic": _superglue_preset(
        "wic",
        ("sentence1", "sentence2", "word"),
        TRUTH_LABELS,
        pair_templates=("{word}: {sentence1}", "{word}: {sentence2}"),
    ),
    "squad": Preset("question_answering"),
    "squad_v2": Preset("question_answering"),
    "wikitext2": Preset("causal_lm", subset="wikitext-2-raw-v1", settings={"join": True}),
    "xsum": Preset("seq2seq", settings={"prefix": "summarize: "}),
    "cifar10": Preset(
        "image_classification",
        labels=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    ),
    "cifar100": Preset("image_classification"),
    "imagenet": Preset("image_classification"),
}


def get_preset_tasks(preset: Preset) -> tuple[str, ...]:
    """Return the tasks that a preset can be used for, its own first."""
    return preset.task, *_OTHER_TASKS.get(preset.task, ())
