"""The base classes of the tasks that give one output for a text or a pair of texts."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape
from raypipe.data.cells import as_text, is_missing
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError
from raypipe.models.hub import HubSource
from raypipe.tasks.base import MicroBatch
from raypipe.tasks.common.class_labels import configure_head
from raypipe.tasks.common.decoding import decode_spans
from raypipe.tasks.common.token_task import OPTIONAL_INPUTS, TokenTask, trim_sequence
from raypipe.tasks.hub_task import Columns, EncodeOptions, TaskInputs

_SINGLE_TEXT_ROLE = "text|sentence|review|content|document|tweet|message|comment|utterance|question"
_TEXT_PAIR_COLUMNS = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("sentence_1", "sentence_2"),
    ("text_1", "text_2"),
    ("premise", "hypothesis"),
    ("text_a", "text_b"),
    ("#1 string", "#2 string"),
    ("question", "sentence"),
    ("question", "passage"),
)


def sequence_row_formats(label_role: str) -> tuple[RowFormat, ...]:
    """Return the formats of a labelled row: token ids, a pair of texts, or a single text."""
    formats = [RowFormat.parse("input_ids", label_role, optional=OPTIONAL_INPUTS)]
    for first, second in _TEXT_PAIR_COLUMNS:
        formats.append(RowFormat.parse(f"text={first}", f"text_pair={second}", label_role))
    formats.append(RowFormat.parse(_SINGLE_TEXT_ROLE, label_role, optional=["text_pair"], by_elimination=True))
    return tuple(formats)


class SequenceHeadTask(TokenTask):
    """A task for a `...ForSequenceClassification` model."""

    model_classes = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    peft_type = "SEQ_CLS"

    def set_model(self, model: HubSource, tokenizer: Any | None) -> None:
        """Switch to `model`, which has the task's head. Its config is changed in place, so it must not be shared."""
        self.model = model
        text_config = model.config.get_text_config()
        if getattr(text_config, "pad_token_id", None) != self.pad_id:  # it has none, or one such as -1
            # A decoder finds the last token of each row by looking for the padding.
            text_config.pad_token_id = self._eos_id or 0
        is_decoder = not model.config.is_encoder_decoder and type(model.config) not in MODEL_FOR_MASKED_LM_MAPPING
        if is_decoder and tokenizer is not None:
            self._pad_alike(text_config, tokenizer)

    def set_scoring_head(self, inputs: TaskInputs, problem_type: str | None) -> None:
        """Switch to the model with a head of one output. Unless it is to be trained, it must have that already."""
        if not inputs.will_train and self.model.pretrained_has_head and self.model.config.num_labels != 1:
            raise ConfigError(
                f"model={self.config.model} has {self.model.config.num_labels} classes, and gives no number. "
                "Use task=classification, or train it on this data first."
            )
        self.set_model(configure_head(self.model, ["LABEL_0"], problem_type), inputs.processor)

    def _pad_alike(self, text_config: Any, tokenizer: Any) -> None:
        """Make the tokenizer pad as training does, so that the exported model's scores don't depend on the batch."""
        if text_config.pad_token_id in tokenizer.all_special_ids:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(text_config.pad_token_id)
        elif tokenizer.pad_token_id is not None and tokenizer.pad_token_id < self.model.vocab_size:
            # To pad with an ordinary token would change how the tokenizer splits the words that hold it.
            text_config.pad_token_id = tokenizer.pad_token_id
        if tokenizer.padding_side != "right":
            tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"

    def dummy_ids(self, num_rows: int, length: int) -> Array:
        """Return random ids, with an end token in each row if the model needs one."""
        ids = super().dummy_ids(num_rows, length)
        if self._needs_eos:
            ids[:, -2] = self._eos_id
        return ids

    @property
    def _eos_id(self) -> int | None:
        eos_id = getattr(self.model.config.get_text_config(), "eos_token_id", None)
        return eos_id[0] if isinstance(eos_id, list) else eos_id

    @property
    def _needs_eos(self) -> bool:
        """Whether the model classifies at the end token, as encoder-decoders do."""
        return bool(self.model.config.is_encoder_decoder) and self._eos_id is not None

    def _restore_eos(self, trimmed_ids: Array, all_ids: Array, where: str) -> None:
        """If truncation removed the end token, write it over the last of `trimmed_ids`."""
        if self._eos_id in trimmed_ids:
            return
        if self._eos_id not in all_ids:
            raise ConfigError(
                f"{where} has no end token ({self._eos_id}), at which this model classifies. Tokenize "
                "with the special tokens."
            )
        trimmed_ids[-1] = self._eos_id


class SequenceTask(SequenceHeadTask):
    """A task whose labels are for the whole example."""

    @abstractmethod
    def encode_label(self, row: Row) -> Array:
        """Return the row's label as an array of one element, or its labels if it may have several."""

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the row's tokens and label, unless it has no label or only blank text."""
        texts: dict[str, str] = {}
        for role in ("text", "text_pair"):
            if role in row.values:
                texts[role] = as_text(row.values[role], row.where, role)
        is_blank = bool(texts) and not "".join(texts.values()).strip()
        if is_missing(row.values["label"]) or is_blank:
            return
        label = self.encode_label(row)
        is_ignored = label.dtype.kind != "f" and IGNORE_INDEX in label

        if texts:
            columns, text_length = self.tokenize(row.where, options.tokenizer, options.max_length, *texts.values())
        else:
            columns = self.parse_token_columns(row)
            text_length = 0
        sequence = trim_sequence(columns, options.max_length)
        full_length = max(text_length, sequence.full_length)
        if self._needs_eos:
            self._restore_eos(sequence.columns["input_ids"], columns["input_ids"], row.where)

        yield Example(
            columns=sequence.columns | {"labels": label},
            length=sequence.length,
            target_count=1,
            token_count=sequence.num_real_tokens,
            label_count=0 if is_ignored else 1,
            truncated=full_length > sequence.length,
            untruncated=(full_length, 1),
            metadata=None if options.is_training else _scoring_metadata(row, texts),
        )

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return the text, and on a new line its label."""
        columns = examples.read_example(index, self.columns)
        (label,) = columns["labels"]
        name = self.model.config.id2label.get(label, "") if self.classifies else f"{label:g}"
        return [*decode_spans(columns["input_ids"], None, tokenizer), TextSpan("\n"), TextSpan(name, is_learnt=True)]

    def dummy_labels(self, input_ids: Array, shape: BatchShape) -> Columns:
        """Return labels that alternate between 0 and 1."""
        labels = np.arange(shape.rows)[:, None] % 2
        return {"labels": labels.astype(self.columns["labels"])}

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        """Return the label of each row."""
        return batch.labels["targets"]


def _scoring_metadata(row: Row, texts: dict[str, str]) -> dict[str, Any]:
    """Return the texts for the predictions file, and what a preset adds for scoring rows in groups."""
    metadata: dict[str, Any] = dict(texts)
    for key in ("group", "candidate", "references"):
        if key in row.values:
            metadata[key] = row.values[key]
    return metadata
