"""`task=image_text_to_text`: the answers of chats with images, which the model's own processor prepares."""

import copy
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import transformers

from raypipe.config import Config
from raypipe.console.marked_text import TextSpan
from raypipe.data.batching import BatchShape, RowImages
from raypipe.data.examples import Array, Example, ExampleTable
from raypipe.data.files import DataKind
from raypipe.data.images import fingerprint_image_files, read_image_bytes
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.notes import Note, NoteCounts
from raypipe.data.roles import Row, RowFormat
from raypipe.data.sources import DataSource
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.models.hub import HubSource
from raypipe.models.processors import describe_processor, load_image_text_processor, load_processor_tokenizer
from raypipe.partition.image_paths import OtherInputs
from raypipe.tasks.base import CollateOptions, MicroBatch
from raypipe.tasks.builtin.causal_lm import CUT_ANSWER, CausalLMTask, find_prompt
from raypipe.tasks.chat.dialogues import DialogueEncoder
from raypipe.tasks.chat.encoding import EncodedDialogue
from raypipe.tasks.chat.layouts import is_marked_bad, read_dialogue
from raypipe.tasks.chat.template import ChatTemplate, find_dialect
from raypipe.tasks.chat.template_files import set_chat_template
from raypipe.tasks.common.token_task import find_labelled_positions, pad_and_stack, parse_token_ids
from raypipe.tasks.hub_task import EncodeOptions, TaskInputs
from raypipe.tasks.images.dummies import PROBE_SIZES, DummyRows, Size, make_chat
from raypipe.tasks.images.examples import IMAGE_COLUMNS, read_row, read_row_images, to_columns, to_rgb
from raypipe.tasks.images.inputs import InputBuilder, ProcessedRow
from raypipe.tasks.images.labels import count_placeholders, transfer_labels
from raypipe.tasks.images.rows import TRAINING_FORMATS, ImageChat, separate_images

_REPEATED_TOKEN = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])\1{3,}")
_NO_ROOM = Note(
    "Dropped {count} in which the images and the prompt leave no room for an answer, first {where}. Raise "
    "data.max_length if the model allows it, or make the images smaller with data.processor.",
    "row",
    is_warning=True,
)
_TEXT_ONLY = Note("Reading {count} with no image as text alone, first {where}.", "row")
_NO_IMAGES = Note(
    "Found no image in {count}. If a column has them, set data.columns.image=NAME.", "row", is_warning=True
)


class _LabelledRow(NamedTuple):
    """What an example keeps of a row."""

    row: ProcessedRow
    files: list[bytes]
    labels: Array


class ImageTextTask(CausalLMTask):
    """Learns the answers of chats in which images stand among the text."""

    model_classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    row_formats: ClassVar[Sequence[RowFormat]] = TRAINING_FORMATS
    columns = {"input_ids": np.int32, "labels": np.int32} | IMAGE_COLUMNS
    data_kinds: ClassVar[Sequence[DataKind]] = (DataKind.ROWS,)
    task_settings = (
        "label_smoothing",
        "generate",
        "data.chat_template",
        "data.processor",
        "data.image_folder",
        "train_towers",
    )
    preparation_cost = 200

    def __init__(self, config: Config, inputs: TaskInputs) -> None:
        super().__init__(config, inputs)
        tokenizer: Any = copy.deepcopy(inputs.processor)  # padding changes its state, and the original is exported
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        processor = load_image_text_processor(self.model, config.data.processor, tokenizer)
        self.model = replace(self.model, processor_files=describe_processor(processor))
        self.image_token = str(processor.image_token)
        self._placeholder = tokenizer(self.image_token, add_special_tokens=False)["input_ids"]
        inner_id = getattr(self.model.config, "image_token_id", None)
        has_inner_token = inner_id is not None and inner_id not in self._placeholder
        self._inner_token = tokenizer.convert_ids_to_tokens(inner_id) if has_inner_token else None
        """The token that an image is expanded into, if that is not the placeholder itself."""

        template = ChatTemplate(tokenizer, find_dialect(tokenizer, self.image_token))
        try:
            probes = [make_chat(template, sizes) for sizes in (PROBE_SIZES[:1], (), PROBE_SIZES[::-1])]
            self.builder = InputBuilder.probe(processor, probes)
            self.dummies = DummyRows.probe(self.builder, template, self.model.vocab_size)
        except Exception as error:
            fix = "Check data.processor" if config.data.processor else "Check its processor and its chat template"
            raise ConfigError(
                f"The processor of model={self.model.name} fails on a question about an image: "
                f"{' '.join(str(error).split()):.300}. {fix}."
            ) from None
        if "labels" in self.builder.kinds:
            raise ConfigError(
                f"model={self.model.name} is trained on a prefix and a suffix, and not on chats. Choose another model."
            )
        self.large_inputs = self.builder.large_inputs

    @staticmethod
    def load_processor(model: HubSource, config: Config) -> Any:
        """Load the tokenizer of the model's processor, with that one's chat template or `data.chat_template`."""
        tokenizer = load_processor_tokenizer(model, config.data.processor)
        if config.data.chat_template is not None:
            set_chat_template(tokenizer, config.data.chat_template)
        if not tokenizer.chat_template:
            raise ConfigError(
                f"model={model.name} has no chat template. Set data.chat_template to a Jinja file or to a model that "
                "has one, or use a model that is made for chat."
            )
        return tokenizer

    def inspect_model(self, skeleton: Any, processor: Any | None) -> None:
        """Find out how the template ends an answer, and make the model's generation stop there."""
        self._dialogues = DialogueEncoder.probe(self.config, skeleton.generation_config, processor, self.image_token)

    def cache_key(self) -> Any:
        """Add the processor's settings."""
        kinds = {name: kind.name for name, kind in self.builder.kinds.items()}
        return [super().cache_key(), dict(self.model.processor_files), kinds]

    def fingerprint_linked_files(self, source: DataSource) -> Any:
        """Fingerprint the image files that the rows name."""
        chats = (separate_images(row, self.image_token) for row in self.read_rows(source, []))
        return fingerprint_image_files((cell, chat.row.values["folder"]) for chat in chats for cell in chat.images)

    # From a row to an example.

    def encode_row(self, row: Row, options: EncodeOptions) -> Iterator[Example]:
        """Yield the example of a chat. One that is too long ends at the last label that fits, outside any image."""
        if is_marked_bad(row, options.notes):
            return
        chat = separate_images(row, self.image_token)
        conversation = read_dialogue(chat.row, as_chat=True, notes=options.notes)
        dialogue = self.get_dialogues(options).encode(conversation, row.where, options)
        if dialogue is None:
            return
        files = self.read_files(chat, options.notes)
        whole = self.process(dialogue.text, files, row.where)
        ids = dialogue.input_ids[: options.max_length]
        parse_token_ids(ids[ids != self._placeholder[0]], row.where, "the text", self.model.vocab_size)
        fitted = self._truncate(dialogue, len(ids), whole, files, options.max_length, row.where)
        if fitted is None:
            options.notes.drop(_NO_ROOM, row.where)
            return

        length = len(fitted.labels)
        label_count = int((fitted.labels != IGNORE_INDEX).sum())
        all_labels = int((dialogue.labels != IGNORE_INDEX).sum()) + dialogue.omitted[1]
        options.notes.add(CUT_ANSWER, row.where, label_count < all_labels)
        yield Example(
            columns=to_columns(fitted.row, fitted.files) | {"labels": fitted.labels},
            length=length,
            target_count=label_count,
            token_count=length,
            label_count=label_count,
            truncated=len(whole.input_ids) > (options.max_length or math.inf),
            untruncated=(len(whole.input_ids), all_labels),
            metadata=None if options.is_training else _generation_metadata(dialogue, label_count),
        )

    def _truncate(
        self,
        dialogue: EncodedDialogue,
        plain_length: int,
        row: ProcessedRow,
        files: list[bytes],
        max_length: int | None,
        where: str,
    ) -> _LabelledRow | None:
        """Return as much of a row as fits, or None if that has no label. Images after its last label are left out.

        Only the first `plain_length` tokens of the `dialogue` count.
        """
        ids, plain_labels = dialogue.input_ids[:plain_length], dialogue.labels[:plain_length]
        labels = transfer_labels(ids, plain_labels, self._placeholder, row.input_ids)
        if labels is None:
            raise ConfigError(
                f"{where}: the model's processor changes the text of an answer, so its tokens can't be labelled. "
                "Remove the row, or choose another model."
            )
        labelled = np.flatnonzero(labels[:max_length] != IGNORE_INDEX)
        if not len(labelled):
            return None
        plain_length = np.flatnonzero(plain_labels != IGNORE_INDEX)[len(labelled) - 1] + 1
        image_count = count_placeholders(ids[:plain_length], self._placeholder)
        if image_count < len(files):  # some processors give an image other tokens once there are fewer
            text = self.image_token.join(row.text.split(self.image_token)[: image_count + 1])
            row = self.process(text, files[:image_count], where)
            return self._truncate(dialogue, plain_length, row, files[:image_count], max_length, where)
        is_whole = row.text == dialogue.text and len(labels) <= (max_length or math.inf)
        length = len(labels) if is_whole else labelled[-1] + 1
        return _LabelledRow(row._replace(input_ids=row.input_ids[:length]), files, labels[:length])

    def read_files(self, chat: ImageChat, notes: NoteCounts) -> list[bytes]:
        """Return the file of each of a row's images."""
        notes.add(_TEXT_ONLY, chat.row.where, not chat.images)
        return [read_image_bytes(cell, chat.row.values["folder"], chat.row.where) for cell in chat.images]

    def process(self, text: str, files: Sequence[bytes], where: str) -> ProcessedRow:
        """Return what the processor makes of a rendered chat and its images, or refuse the row."""
        if text.count(self.image_token) != len(files):
            raise ConfigError(
                f"{where} has the token {self.image_token} where no image can stand, such as in an answer. Move it to "
                "a user's message, or remove it."
            )
        if self._inner_token and self._inner_token in text:
            raise ConfigError(
                f"{where} has the token {self._inner_token}, which the model takes for a part of an image. Remove it, "
                "or write <image> for a whole image."
            )
        if not files and not self.builder.takes_text:
            raise ConfigError(f"{where} has no image, but this model's processor needs one in every row. Remove it.")
        try:
            return self.builder.process_row(text, [to_rgb(content) for content in files])
        except Exception as error:  # a processor can raise anything
            raise ConfigError(
                f"{where}: the model's processor refuses it: {first_line(error):.200}. Correct the row, or remove it."
            ) from None

    def combine_examples(self, examples: Iterator[Example], options: EncodeOptions) -> Iterator[Example]:
        """Warn of a source without a single image, whose column of images may have an unknown name."""
        count = 0
        has_images = False
        for example in examples:
            count += 1
            has_images |= bool(example.columns.get("image_tokens"))
            yield example
        options.notes.add(_NO_IMAGES, "", 0 if has_images else count)

    def show_example(self, examples: ExampleTable, index: int, tokenizer: Any | None) -> list[TextSpan]:
        """Return the text, with a count in the place of each run of an image's tokens."""

        def count(run: re.Match[str]) -> str:
            return f"{run[1]}\N{MULTIPLICATION SIGN}{len(run[0]) // len(run[1])}"

        spans = super().show_example(examples, index, tokenizer)
        return [span if span.is_learnt else TextSpan(_REPEATED_TOKEN.sub(count, span.text)) for span in spans]

    # From examples to a micro-batch.

    def collate(self, examples: ExampleTable, indices: Array, options: CollateOptions) -> MicroBatch:
        """Pad the examples at `indices`. Only a stage that reads their pixels decodes their images."""
        rows = [read_row(examples, index) for index in indices]
        labels = examples.take("labels", indices) if options.labelled else None
        return self._collate_rows(rows, labels, options.unused_inputs)

    def _collate_rows(
        self, rows: Sequence[ProcessedRow], labels: Sequence[Any] | None, unused: Collection[str]
    ) -> MicroBatch:
        inputs = self.builder.build(rows, self.pad_id, unused) | self.model_kwargs
        label_tensors = {}
        if labels is not None:
            shifted = [np.append(row_labels[1:], IGNORE_INDEX) for row_labels in labels]
            label_tensors = find_labelled_positions(pad_and_stack(shifted, IGNORE_INDEX))
        return MicroBatch(inputs, label_tensors, padding_is_unread=True)

    def load_prompt_inputs(self, examples: ExampleTable, indices: Array, unused: Collection[str]) -> dict[str, Any]:
        """Return the model's inputs for the prompts of `load_prompts` and their images, padded on the left."""
        prompts = self.load_prompts(examples, indices)
        rows = [read_row(examples, index)._replace(input_ids=ids) for index, ids in zip(indices, prompts, strict=True)]
        inputs = self.builder.build(rows, self.pad_id, unused)
        for name in inputs.keys() & set(self.builder.token_inputs):
            rolled = [values.roll(-len(ids), 0) for values, ids in zip(inputs[name], prompts, strict=True)]
            inputs[name] = torch.stack(rolled)
        return inputs

    # For the dry run and the planner.

    def list_images(self, examples: ExampleTable, indices: Array) -> tuple[RowImages, ...]:
        """Return `BatchShape.images` for these examples. With no data to plan for, each row has a small image."""
        if "image_sizes" not in examples.table.column_names:
            return self.dummies.probe_images[:1] * len(indices)
        return tuple(sorted(filter(None, (read_row_images(examples, index) for index in indices)), reverse=True))

    def dummy_batch(self, shape: BatchShape, padded: bool) -> MicroBatch:
        """Return a micro-batch of the shape that `DummyRows.complete_shape` makes of `shape`."""
        shape = self.dummies.complete_shape(shape)
        sizes = [row.sizes for row in shape.images[: shape.rows]]
        return self._make_dummy(sizes + [()] * (shape.rows - len(sizes)), shape.length, shape.targets, padded)

    def make_other_inputs(self) -> OtherInputs:
        """Return the inputs of further dry runs."""
        fewer_images = self._make_dummy([PROBE_SIZES[:1]]).inputs
        return OtherInputs(fewer_images, self._make_dummy([(), ()]).inputs if self.builder.takes_text else None)

    def _make_dummy(
        self, sizes_by_row: Sequence[Sequence[Size]], length: int = 0, targets: int = 1, padded: bool = True
    ) -> MicroBatch:
        rows, filler_length = self.dummies.make_rows(sizes_by_row, length)
        first_label = len(rows[0].input_ids) - min(targets, filler_length)
        labels = [np.where(np.arange(len(row.input_ids)) >= first_label, row.input_ids, IGNORE_INDEX) for row in rows]
        micro_batch = self._collate_rows(rows, labels, unused=())
        if padded:
            micro_batch.inputs["attention_mask"][-1, -1] = 0
        return micro_batch


def _generation_metadata(dialogue: EncodedDialogue, label_count: int) -> dict[str, Any] | None:
    """Return the texts against which a generated answer is scored, or None if truncation removes the last answer."""
    prompt = find_prompt({"input_ids": dialogue.input_ids, "labels": dialogue.labels})
    if label_count <= (dialogue.labels[: len(prompt)] != IGNORE_INDEX).sum() or dialogue.omitted[1]:
        return None
    return {"input": dialogue.prompt, "references": [dialogue.answer.strip()]}
