"""Benchmarks: their columns, as distributed and on the hub; their labels in order; and T5's wording of them."""

from dataclasses import dataclass, field

NLI = ("entailment", "not_entailment")
TRUTH = ("False", "True")
_PAIR = ("sentence1", "sentence2")


@dataclass(frozen=True)
class Preset:
    task: str
    """The task that it is for, unless another is named."""
    subset: str | None = None
    """On the hub. It is also how T5's inputs begin."""
    fields: tuple[str, ...] = ()
    """The columns of text, as "name|synonym", in the order in which an encoder reads them."""
    labels: tuple[str, ...] = ()
    t5_order: tuple[str, ...] = ()
    """The fields in T5's order, where that differs."""
    pair: tuple[str, str] | None = None
    """For more than two fields: how they make two texts."""
    header: tuple[str, ...] = ()
    """For files that have none."""
    unquoted: bool = False
    settings: dict[str, object] = field(default_factory=dict)
    """Defaults for `data`."""


def _glue(name: str, fields: tuple[str, ...], labels: tuple[str, ...], **more: tuple[str, ...]) -> Preset:
    task = "classification" if labels else "regression"
    return Preset(task, name, fields, labels, more.get("t5_order", ()), None, more.get("header", ()), unquoted=True)


PRESETS = {
    "glue/cola": _glue(
        "cola", ("sentence",), ("unacceptable", "acceptable"), header=("source", "label", "mark", "sentence")
    ),
    "glue/sst2": _glue("sst2", ("sentence",), ("negative", "positive")),
    "glue/mrpc": _glue("mrpc", ("sentence1|#1 string", "sentence2|#2 string"), ("not_equivalent", "equivalent")),
    "glue/stsb": _glue("stsb", _PAIR, ()),
    "glue/qqp": _glue("qqp", ("question1", "question2"), ("not_duplicate", "duplicate")),
    "glue/mnli": _glue(
        "mnli",
        ("premise|sentence1", "hypothesis|sentence2"),
        ("entailment", "neutral", "contradiction"),
        t5_order=("hypothesis", "premise"),
    ),
    "glue/qnli": _glue("qnli", ("question", "sentence"), NLI),
    "glue/rte": _glue("rte", _PAIR, NLI),
    "glue/wnli": _glue("wnli", _PAIR, NLI[::-1]),
    "superglue/boolq": Preset("classification", "boolq", ("question", "passage"), TRUTH, ("passage", "question")),
    "superglue/cb": Preset(
        "classification",
        "cb",
        ("premise", "hypothesis"),
        ("entailment", "contradiction", "neutral"),
        ("hypothesis", "premise"),
    ),
    "superglue/copa": Preset(
        "classification",
        "copa",
        ("choice1", "choice2", "premise", "question"),
        ("choice1", "choice2"),
        pair=("{premise} What was the {question}?", "1: {choice1} 2: {choice2}"),
    ),
    "superglue/multirc": Preset(
        "classification",
        "multirc",
        ("question", "answer", "paragraph"),
        TRUTH,
        pair=("{paragraph}", "{question} {answer}"),
    ),
    "superglue/record": Preset("classification", "record", ("query", "entities", "passage"), TRUTH),
    "superglue/rte": Preset("classification", "rte", ("premise", "hypothesis"), NLI, ("hypothesis", "premise")),
    "superglue/wic": Preset(
        "classification", "wic", (*_PAIR, "word"), TRUTH, pair=("{word}: {sentence1}", "{word}: {sentence2}")
    ),
    "squad": Preset("question_answering"),
    "squad_v2": Preset("question_answering"),
    "wikitext2": Preset("causal_lm", "wikitext-2-raw-v1", settings={"join": True}),
    "xsum": Preset("seq2seq", settings={"prefix": "summarize: "}),
    "cifar10": Preset(
        "image_classification",
        labels=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    ),
    "cifar100": Preset("image_classification"),
    "imagenet": Preset("image_classification"),
}
_TASKS = {
    "classification": ("seq2seq",),
    "regression": ("seq2seq",),
    "question_answering": ("seq2seq",),
    "causal_lm": ("masked_lm", "span_corruption", "denoising"),
}


def tasks_of(preset: Preset) -> tuple[str, ...]:
    return preset.task, *_TASKS.get(preset.task, ())
