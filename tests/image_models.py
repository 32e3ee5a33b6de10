"""Tiny models that read images, of any architecture, each with a processor of its real class."""

import copy
import functools
import inspect
import re
from contextlib import suppress

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tests import shrink, zoo

MODEL_CLASSES = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
VOCABULARY = 512
NEEDS_TORCHVISION = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "mistral3", "lfm2_vl")
"""Those of the architectures in the tests whose processors need it."""
STOP = "<stop>"
# As in many real templates, a turn's header depends on what its content begins with.
TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}{{ ':' if message.content[0].type == 'image' else ': ' }}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<stop>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)

_SQUARE = {"height": 32, "width": 32}
_QWEN_VISION = {"depth": 2, "out_hidden_size": 32, "patch_size": 8}
_QWEN_IMAGES = {"patch_size": 8, "size": {"shortest_edge": 256, "longest_edge": 4096}}
_IDEFICS = {
    "image_processor": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    "processor": {"image_seq_len": 4},
}
# What makes the images small, for the architectures that the tests use. The others keep the sizes of their defaults.
_SMALL = {
    "gemma3": {
        "config": {"mm_tokens_per_image": 4},
        "image_processor": {"size": _SQUARE},
        "processor": {"image_seq_length": 4},
    },
    "llava": {"image_processor": {"size": {"shortest_edge": 32}, "crop_size": _SQUARE}},
    "idefics3": _IDEFICS,
    "qwen2_5_vl": {
        "vision_config": _QWEN_VISION | {"window_size": 32, "fullatt_block_indexes": [1]},
        "image_processor": _QWEN_IMAGES,
    },
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_5"),
        {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}, "image_processor": _QWEN_IMAGES},
    ),
    "paddleocr_vl": {"image_processor": _QWEN_IMAGES},
    "mistral3": {"vision_config": {"image_size": 64}, "image_processor": {"size": {"longest_edge": 64}}},
}
_MROPE_SECTIONS = (None, [2, 3, 3], [1, 1, 2], [2, 2, 2, 2], [1, 1, 0])
"""The ways in which a shrunk head may share its rotary dimensions among time, height and width."""
_GEOMETRY = r"(\w+_)?(image|patch)_size"
_WIDTH_KEYS = r"out_hidden_size|projection_dim|projector_dim|(vision|text)_\w*dim|output_dim|mm_embed_dim|width"


def tiny_models(model_type):
    """Yield several attempts at a small model and its processor. The caller has to find out which of them runs."""
    model_class = MODEL_CLASSES[transformers.CONFIG_MAPPING[model_type]]
    for config in _make_configs(model_type):
        for settings in _list_processor_settings(model_type, config):
            with suppress(Exception):
                processor = _make_processor(model_type, settings)
                _set_token_ids(config, processor)
                with torch.device("meta"):
                    is_small = model_class._from_config(config).num_parameters() < 30e6
                if is_small:
                    yield shrink.build_with_noise(model_class, copy.deepcopy(config)), processor


def save(model, processor, folder):
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=processor.tokenizer.eos_token_id, pad_token_id=0
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def _make_configs(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    small = _SMALL.get(model_type)
    start = {"vision_config": {}} if "vision_config" in config_class.sub_configs else {}
    for start_settings in ({}, start):
        for kept_keys in ("", "head", "layer"):
            for section in _MROPE_SECTIONS:
                with suppress(Exception):
                    default = config_class(**copy.deepcopy(start_settings))
                    kept = "|".join(filter(None, [kept_keys, "" if small else _GEOMETRY]))
                    settings = _widen(shrink.shrink_settings(default, kept), default) | (small or {}).get("config", {})
                    settings.get("vision_config", {}).update((small or {}).get("vision_config", {}))
                    config = config_class(**settings)
                    if section:
                        config.get_text_config().rope_parameters["mrope_section"] = section
                    yield config


def _widen(settings, default):
    """Return shrunk settings with room for the special tokens, and with the further sizes that towers have."""
    settings = dict(settings)
    for key, value in (vars(default) | settings).items():
        if isinstance(getattr(default, key, None), transformers.PreTrainedConfig):
            settings[key] = _widen(value, getattr(default, key))
        elif key in ("vocab_size", "vocab_size_per_layer_input"):
            settings[key] = VOCABULARY
        elif key == "depth":
            settings[key] = 2
        elif re.fullmatch(_WIDTH_KEYS, key) and type(value) is int:
            settings[key] = 32
        elif key in ("deepstack_visual_indexes", "fullatt_block_indexes"):
            settings[key] = [1]
    return settings


def _list_processor_settings(model_type, config):
    """Yield guesses at the settings with which a processor gives as many tokens as the model has features."""
    vision = vars(getattr(config, "vision_config", config))
    known = {key: value for key, value in (vision | vars(config)).items() if type(value) in (int, str, float)}
    known["merge_size"] = known.get("spatial_merge_size")
    small = _SMALL.get(model_type, {})
    base = {
        "known": known,
        "image_processor": small.get("image_processor", {}),
        "processor": small.get("processor", {}),
    }
    yield base | {"processor": {"num_additional_image_tokens": 1} | base["processor"]}
    if not small and type(known.get("image_size")) is int and type(known.get("patch_size")) is int:
        side = known["image_size"]
        square = {"height": side, "width": side}
        patches = (side // known["patch_size"]) ** 2
        for sizes in ({}, {"size": square}, {"size": {"shortest_edge": side}, "crop_size": square}):
            for count in (patches, patches // 4, known.get("image_seq_length", patches)):
                counts = dict.fromkeys(("image_seq_len", "image_seq_length", "num_image_tokens"), count)
                extra = {"num_additional_image_tokens": int(count == patches)}
                yield base | {"image_processor": sizes, "processor": counts | extra}


def _make_processor(model_type, settings):
    processor_class = getattr(transformers, PROCESSOR_MAPPING_NAMES[model_type])
    parts = {}
    for attribute in processor_class.get_attributes():
        if attribute == "tokenizer":
            parts[attribute] = _make_tokenizer(processor_class)
        elif attribute == "image_processor":
            parts[attribute] = _make_image_processor(model_type, settings)
        elif attribute == "video_processor":
            parts[attribute] = getattr(
                transformers, VIDEO_PROCESSOR_MAPPING_NAMES.get(model_type) or "Qwen2VLVideoProcessor"
            )()
        else:
            parts[attribute] = transformers.WhisperFeatureExtractor()
    parameters = inspect.signature(processor_class.__init__).parameters
    options = {key: value for key, value in (settings["known"] | settings["processor"]).items() if key in parameters}
    options = {key: value for key, value in options.items() if "token_id" not in key and "token_index" not in key}
    processor = processor_class(**parts, **options)
    processor.chat_template = TEMPLATE.replace("IMAGE", str(processor.image_token))
    return processor


def _make_image_processor(model_type, settings):
    names = (
        IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or IMAGE_PROCESSOR_MAPPING_NAMES[model_type.removesuffix("_moe")]
    )
    has_torchvision = transformers.utils.is_torchvision_available()
    image_class = getattr(transformers, has_torchvision and names.get("torchvision") or names["pil"])
    shared = ("patch_size", "merge_size", "temporal_patch_size")
    known = {key: settings["known"][key] for key in shared if settings["known"].get(key) and hasattr(image_class, key)}
    return image_class(**known | settings["image_processor"])


def _make_tokenizer(processor_class):
    """Return a small tokenizer that adds a start token, and has every special token that the processor's code names."""
    source = inspect.getsource(inspect.getmodule(processor_class))
    attributes = set(re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", source))
    attributes -= {"bos_token", "eos_token", "pad_token", "unk_token", "add_bos_token", "add_eos_token"}
    named = {name: f"<{name}>" for name in sorted(attributes)}
    literals = sorted(set(re.findall(r"<[^<>\s{}\"']+>|\[[A-Z_]+\]", source)))
    backend = copy.deepcopy(_train_tokenizer())
    backend.add_special_tokens(literals)
    backend.post_processor = processors.TemplateProcessing(single="<start> $A", special_tokens=[("<start>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<start>",
        eos_token=STOP,
        model_specific_special_tokens=named,
    )


@functools.cache
def _train_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<pad>", "<start>", STOP, "<turn>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([zoo.TEXT[:10_000]], trainer)
    return backend


def _set_token_ids(config, processor):
    """Give the config the ids that the processor's special tokens have."""
    tokenizer = processor.tokenizer
    for part in (config, config.get_text_config()):
        for number, key in enumerate(list(vars(part))):
            match = re.fullmatch(r"(\w+_token)_(id|index)", key)
            if match is None or match[1] in ("pad_token", "bos_token", "eos_token"):
                continue
            token = getattr(tokenizer, match[1], None) or getattr(processor, match[1], None)
            setattr(
                part, key, VOCABULARY - 1 - number if token is None else tokenizer.convert_tokens_to_ids(str(token))
            )
