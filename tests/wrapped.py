"""Tiny checkpoints that wrap a language model and towers, laid out on disk as the hub's are."""

import copy
import json
import re
from contextlib import suppress

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import shrink

MODEL_CLASSES = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
PROCESSOR_FILES = {
    "preprocessor_config.json": {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}},
    "processor_config.json": {"image_seq_length": 4},
}

# Where a default config has no towers, or ones that `shrink` leaves large.
_TOWER_SETTINGS = {
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "llama4": {"vision_config": {"vision_output_dim": 32, "projector_input_dim": 48, "projector_output_dim": 32}},
}
# The hub's checkpoints of these were saved while CLIP and SigLIP had one more level of modules.
_NESTED_VISION_MODELS = ("gemma3", "llava")
# Qwen3.5 ships layers for speculative decoding, which transformers does not load.
_EXTRA_KEYS = {"qwen3_5": "mtp.fc.weight", "qwen3_5_moe": "mtp.fc.weight"}
_MROPE_SECTION = [2, 3, 3]
"""How the Qwen-VL family shares the rotary dimensions of a shrunk head among time, height and width."""


def is_wrapped(model_type):
    """Return whether a model type has a decoder-only language model as one of several parts."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    if config_class not in MODEL_CLASSES or "text_config" not in config_class.sub_configs:
        return False
    with suppress(Exception):
        return not config_class().is_encoder_decoder
    return True


def tiny_models(model_class, model_type, **text_changes):
    """Yield several attempts at a small model, whose weights are all bfloat16 numbers."""
    for model in shrink.tiny_models(model_class, model_type, start=_TOWER_SETTINGS.get(model_type)):
        for rope_changes in ({}, {"mrope_section": _MROPE_SECTION}):
            with suppress(Exception):
                config = copy.deepcopy(model.config)
                if rope_changes:
                    config.text_config.rope_parameters.update(rope_changes)
                for key, value in text_changes.items():
                    setattr(config.text_config, key, value)
                attempt = shrink.build_with_noise(model_class, config)
                for parameter in attempt.parameters():
                    parameter.data = parameter.data.bfloat16().to(parameter.dtype)
                yield attempt


def save_like_hub(model, folder):
    """Save `model` in bfloat16, under the hub's keys, with a processor's files."""
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    model_type = model.config.model_type
    tensors = load_file(folder / "model.safetensors")
    if model_type in _NESTED_VISION_MODELS:
        tensors = {re.sub(r"^vision_tower\.", "vision_tower.vision_model.", key): tensors[key] for key in tensors}
    if model_type in _EXTRA_KEYS:
        tensors[_EXTRA_KEYS[model_type]] = torch.randn(4, 4).bfloat16()
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    for name, settings in PROCESSOR_FILES.items():
        (folder / name).write_text(json.dumps(settings))
    _, report = type(model).from_pretrained(folder, output_loading_info=True, use_kernels=False)
    assert not report["missing_keys"], "transformers itself does not load what it has saved"


def tensors_on_disk(folder):
    """Return every tensor in a folder's safetensors files, by its key there."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    return tensors
