"""Tiny models that read images, of any architecture, each with a processor of its real class."""

import copy
import functools
import inspect
import re
from collections import Counter
from contextlib import suppress
from itertools import product

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tests import shrink, zoo

MODEL_CLASSES = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
VOCABULARY = 512
NEEDS_TORCHVISION = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "mistral3", "gemma4")
"""Those of the architectures in the tests whose processors need it."""
STOP = "<stop>"
# As in many real templates, a turn's header depends on what its content begins with.
TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}{{ ':' if message.content[0].type == 'image' else ':\n' }}"
    "{% for part in message.content %}{{ 'IMAGE\n' if part.type == 'image' else part.text }}{% endfor %}<stop>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant{{ ':\n' }}{% endif %}"
)

_SIDE = 32
"""The side of a shrunk tower's images. Its patches have 8 pixels."""
_SQUARE = {"height": _SIDE, "width": _SIDE}
_SMALL_IMAGES = (
    {"size": {"longest_edge": 2 * _SIDE}},
    {"size": _SQUARE, "crop_size": _SQUARE},
    {"size": {"shortest_edge": _SIDE}, "crop_size": _SQUARE},
    {"size": {"shortest_edge": 256, "longest_edge": 4096}},  # these count pixels
)
_TILES = {
    "image_grid_pinpoints": [[_SIDE, 2 * _SIDE], [2 * _SIDE, _SIDE], [2 * _SIDE, 2 * _SIDE]],
    "max_image_size": {"longest_edge": _SIDE},
    "max_patches": 4,
    "max_soft_tokens": 70,
    "img_size": _SIDE,
    "tile_size": _SIDE,
}
_TOKENS_PER_IMAGE = ("image_seq_len", "image_seq_length", "num_image_tokens")
_MROPE_SECTIONS = ([2, 3, 3], [1, 1, 2], [2, 2, 2, 2], [1, 1, 0])
"""The ways in which a shrunk head may share its rotary dimensions among time, height and width."""
# Sizes of towers that `shrink` leaves large, by a pattern for their keys.
_TOWER_SIZES = {
    r"out_hidden_size|projection_dim|(vision|text|projector)_\w*dim|output_dim|mm_embed_dim|adapter_in_dim": 32,
    r"vocab_size(_per_layer_input)?|unpadded_vocab_size": VOCABULARY,
    r"depth": 2,
    r"mm_tokens_per_image": 4,
    r"indexer_kv_heads": 1,
    r"deepstack_visual_indexes|vision_feature_layers": [0, 1],
    r"fullatt_block_indexes|intermediate_layers_indices|cross_attention_layers": [1],
    r"image_grid_pinpoints": _TILES["image_grid_pinpoints"],
}
# What no pattern can say, as changes to a shrunk config.
_CHANGES = {
    "gemma4": {
        "vision_config": {"position_embedding_size": 256},
        "text_config": {"use_bidirectional_attention": "vision"},
    },
    "gemma3": {"vision_config": {"vision_use_head": False}},
    "llama4": {"vision_config": {"projector_input_dim": 32, "intermediate_size": 128}},
    "mistral3": {"vision_config": {"image_size": 2 * _SIDE}},
    "mistral_large4": {"vision_config": {"image_size": 2 * _SIDE}},
    "lighton_ocr": {"vision_config": {"image_size": 2 * _SIDE}},
    "mllama": {
        "vision_config": {"vision_output_dim": 64, "num_global_layers": 1},
        "text_config": {"num_hidden_layers": 3},
    },
    "internvl": {"vision_config": {"image_size": [_SIDE, _SIDE], "patch_size": [8, 8]}},
    "qwen2_5_vl": {"vision_config": {"window_size": _SIDE}},
}
_PROCESSOR_OF = {
    "glm_ocr": "glm46v",
    "glmga": "glm46v",
    "cosmos3_omni": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "glm4v_moe": "glm4v",
}
"""The architecture whose processor another one takes, where transformers does not say."""


def tiny_models(model_type):
    """Yield several attempts at a small model and its processor. The caller has to find out which of them runs."""
    model_class = MODEL_CLASSES[transformers.CONFIG_MAPPING[model_type]]
    for config, has_small_images in _make_configs(model_type, model_class):
        for processor in _make_processors(_PROCESSOR_OF.get(model_type, model_type), config, has_small_images):
            with suppress(Exception):
                _set_token_ids(config, processor)
                yield shrink.build_with_noise(model_class, copy.deepcopy(config)), processor


def save(model, processor, folder):
    """Save a model with its processor, and return the folder as text."""
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=processor.tokenizer.eos_token_id, pad_token_id=0
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def _make_configs(model_type, model_class):
    """Yield shrunk configs that can be built, each with whether its images are shrunk too."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    source = inspect.getsource(inspect.getmodule(model_class))
    has_sections = "mrope_section" in source or "get_rope_index" in source
    for kept_keys, section in product(
        ("", "image|patch", "layer"), [*_MROPE_SECTIONS, None] if has_sections else [None]
    ):
        with suppress(Exception):
            default = config_class()
            if getattr(default, "vision_config", True) is None:
                default = config_class(vision_config={})
            settings = _shrink_tower(shrink.shrink_settings(default, kept_keys), default, section)
            for part, changes in _CHANGES.get(model_type, {}).items():
                settings[part] |= changes
            config = config_class(**settings)
            with torch.device("meta"):
                is_small = model_class._from_config(config).num_parameters() < 30e6
            if is_small:
                yield config, "image" not in kept_keys


def _shrink_tower(settings, default, section):
    """Return shrunk settings with `_TOWER_SIZES`, and with the rotary `section` in those of the language model."""
    settings = dict(settings)
    for key, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = _shrink_tower(settings[key], value, section)
        elif key == "rope_parameters" and section and "vocab_size" in vars(default):
            settings[key] = value | {"mrope_section": section}
        elif value is not None:
            for pattern, size in _TOWER_SIZES.items():
                if re.fullmatch(pattern, key):
                    settings[key] = size
    return settings


def _make_processors(model_type, config, has_small_images):
    """Yield guesses at a processor that gives as many tokens as the model has features."""
    known = vars(getattr(config, "vision_config", config)) | vars(config)
    known = {key: value for key, value in known.items() if type(value) in (int, str) and "token" not in key}
    known |= {"merge_size": known["spatial_merge_size"]} if "spatial_merge_size" in known else {}
    counts = [dict.fromkeys(_TOKENS_PER_IMAGE, count) for count in (4, 16, 1)] if has_small_images else [{}]
    for sizes in _SMALL_IMAGES if has_small_images else [{}]:
        seen = set()
        for count, extra_tokens in product(counts, (1, 0)):
            with suppress(Exception):
                image_settings = {key: known[key] for key in ("patch_size", "merge_size") if key in known}
                image_settings |= sizes | (_TILES if sizes else {})
                settings = known | count | {"img_size": _SIDE} | {"num_additional_image_tokens": extra_tokens}
                processor = _make_processor(model_type, settings, image_settings)
                if processor.to_json_string() not in seen:
                    seen.add(processor.to_json_string())
                    yield processor


def _make_processor(model_type, settings, image_settings):
    processor_class = getattr(transformers, PROCESSOR_MAPPING_NAMES[model_type])
    image_class = _choose_class(IMAGE_PROCESSOR_MAPPING_NAMES[model_type])
    image_settings = {key: value for key, value in image_settings.items() if hasattr(image_class, key)}
    parts = {"tokenizer": _make_tokenizer(processor_class), "image_processor": image_class(**image_settings)}
    parts["image_processor"](Image.new("RGB", (50, 70)))  # which fails if it takes its size in another form
    for attribute in set(processor_class.get_attributes()) - parts.keys():
        if attribute == "video_processor":
            names = VIDEO_PROCESSOR_MAPPING_NAMES.get(model_type) or VIDEO_PROCESSOR_MAPPING_NAMES["qwen2_vl"]
            parts[attribute] = _choose_class(names)()
        else:
            parts[attribute] = getattr(transformers, FEATURE_EXTRACTOR_MAPPING_NAMES[model_type])()
    parameters = inspect.signature(processor_class.__init__).parameters
    processor = processor_class(**parts, **{key: value for key, value in settings.items() if key in parameters})

    image = str(processor.image_token)
    for kind in ("vision", "image"):  # the template has to write these, unless the processor does
        start, end = (getattr(processor, f"{kind}_{edge}_token", None) for edge in ("start", "end"))
        if start and end and f"{kind}_start_token" not in inspect.getsource(processor.replace_image_token):
            image = f"{start}{processor.image_token}{end}"
    processor.chat_template = TEMPLATE.replace("IMAGE", image)
    return processor


def _choose_class(names):
    """Return the class that transformers would, given its name for each backend."""
    if isinstance(names, str):
        return getattr(transformers, names)
    backends = ["torchvision"] * transformers.utils.is_torchvision_available() + ["pil"]
    return getattr(transformers, next(names[backend] for backend in backends if backend in names))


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
            if match[1] == "image_token":  # the one that an image is expanded into
                chat = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}], tokenize=False)
                ids = processor(text=[chat], images=[[Image.new("RGB", (99, 99))]])["input_ids"][0]
                commonest, count = Counter(
                    token for token in tokenizer.convert_ids_to_tokens(list(ids)) if len(token) > 2
                ).most_common(1)[0]
                token = commonest if count > 2 else token
            setattr(
                part, key, VOCABULARY - 1 - number if token is None else tokenizer.convert_tokens_to_ids(str(token))
            )
